//! All that shippy knows of cargo: its arguments and configuration, read as cargo reads them, and the
//! commands that it gives to a wrapper.

mod arguments;
mod call;
mod compiler_call;
mod configuration;
mod lock_file;
mod mirror;
mod proxy;
mod runner;
mod running;
mod vendor;
mod wrapper;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use shippy_inputs::Environment;
use shippy_record::REMAP_OPTION;
use shippy_unit::{Digest, Root};

pub use arguments::Arguments;
pub use call::{Call, INCREMENTAL, RUN_SCRIPT};
use compiler_call::argument_file;
pub use compiler_call::is_compiler_call;
use configuration::normalized;
pub use configuration::{Configuration, home};
pub use lock_file::{LockFile, Locked};
pub use mirror::mirror_folder;
pub use proxy::users_proxy;
pub use runner::{Hooks, RUN_TEST, RUSTDOC};
pub use running::CargoProcess;
pub use vendor::VendorFolders;
pub use wrapper::{Wrapper, WrapperOverride, is_shippy};

/// What one cargo is asked to do.
#[derive(Clone)]
pub struct Invocation {
    /// With aliases expanded.
    pub arguments: Arguments,
    /// The folder of the project that it builds.
    pub project: PathBuf,
    /// The project's folder without expanding aliases, which a repository can define.
    pub typed_project: PathBuf,
    pub configuration: Configuration,
}

impl Invocation {
    /// For a cargo that is about to start in `directory`.
    pub fn new(words: &[OsString], environment: &Environment, directory: &Path) -> Self {
        let arguments = Arguments::parse(words);
        let changed = arguments.directory().and_then(|it| directory.join(it).canonicalize().ok());
        Self::within(changed.as_deref().unwrap_or(directory), arguments, environment)
    }

    /// A digest of what sets this cargo's flags for its units, besides the manifests and its selection.
    pub fn flags(&self, environment: &Environment) -> Digest {
        let variables =
            environment.iter().filter(|(name, _)| name.to_str().is_some_and(sets_flags));
        let settings = self.configuration.tables().map(|table| {
            let build = |key| table.get("build")?.get(key);
            let [env, patch, profile, target] =
                ["env", "patch", "profile", "target"].map(|key| table.get(key));
            [env, patch, profile, target, build("rustflags"), build("target")]
        });
        let settings = settings.filter(|picked| picked.iter().any(Option::is_some));
        let for_rustc = self.arguments.rest().iter().skip_while(|it| *it != "--");
        let for_rustc = for_rustc.filter(|_| self.arguments.is("rustc"));
        Digest::of_value(
            "flags",
            &(Vec::from_iter(variables), Vec::from_iter(settings), Vec::from_iter(for_rustc)),
        )
    }

    /// Whether the user's flags remap paths, as for a reproducible build.
    pub fn remaps_paths(&self, environment: &Environment) -> bool {
        let flags = environment.iter().filter(|(name, _)| name.to_str().is_some_and(sets_flags));
        let flags = flags.map(|(_, value)| value.to_string_lossy().into_owned());
        flags
            .chain(self.configuration.tables().map(ToString::to_string))
            .any(|it| it.contains(REMAP_OPTION))
    }

    /// For a cargo that this process would start with no arguments.
    pub fn here() -> std::io::Result<Self> {
        Ok(Self::new(&[], &std::env::vars_os().collect(), &std::env::current_dir()?))
    }

    /// `directory` is where cargo is once it has obeyed `-C`.
    fn within(directory: &Path, arguments: Arguments, environment: &Environment) -> Self {
        let read = |start: &Path, settings: &[_]| {
            Configuration::read(start, settings, environment, directory)
        };
        let typed_project = project_folder(&arguments, directory);
        // Cargo expands aliases before it looks at `--config`.
        let nearby = read(directory, &[]);
        let arguments = arguments.without_aliases(|name| nearby.alias(name));
        // A script, and a package that is installed, are built with the configuration at their own place.
        let start = match arguments.script().is_some() || arguments.is("install") {
            true => named_folder(&arguments, directory).or_else(|| home(environment, directory)),
            false => None,
        };
        let configuration = match (start, arguments.settings()) {
            (None, settings) if settings.is_empty() => nearby,
            (start, settings) => read(start.as_deref().unwrap_or(directory), &settings),
        };
        let project = project_folder(&arguments, directory);
        Self { arguments, project, typed_project, configuration }
    }

    pub fn wrapper(&self) -> Option<Wrapper> {
        Wrapper::of(&self.configuration)
    }
}

/// The folders in which cargo unpacks packages, as a layout takes them.
pub fn package_roots(cargo_home: &Path, mirror: Option<&str>) -> Vec<(Root, PathBuf)> {
    let registry = cargo_home.join("registry/src");
    let mirror = mirror.map(|name| (Root::Registry, registry.join(name)));
    [(Root::Registry, registry), (Root::Git, cargo_home.join("git/checkouts"))]
        .into_iter()
        .chain(mirror)
        .collect()
}

/// Whether a variable of this name sets flags for cargo's units.
pub fn sets_flags(name: &str) -> bool {
    name.ends_with("RUSTFLAGS")
        || name.starts_with("CARGO_PROFILE_")
        || name.starts_with("CARGO_TARGET_") && name.ends_with("_LINKER")
        || name == "CARGO_BUILD_TARGET"
}

/// The path of a compiled library or macro, without its extension. `None` for any other file.
pub fn library_stem(path: &str) -> Option<&str> {
    path.rsplit_once('.').filter(|(_, it)| matches!(*it, "rlib" | "rmeta" | "so")).map(|it| it.0)
}

/// The folder of the package or manifest that the arguments name, as cargo spells it.
fn named_folder(arguments: &Arguments, directory: &Path) -> Option<PathBuf> {
    if arguments.is("install") {
        return Some(directory.join(arguments.value("--path")?));
    }
    let option = arguments.value("--manifest-path").or(arguments.value("-m"));
    let manifest = normalized(&directory.join(arguments.script().or(option.map(Path::new))?));
    // An external subcommand may mean something else by `-m`.
    manifest.parent().filter(|_| manifest.is_file()).map(PathBuf::from)
}

fn project_folder(arguments: &Arguments, directory: &Path) -> PathBuf {
    let named = named_folder(arguments, directory).and_then(|it| it.canonicalize().ok());
    named.unwrap_or_else(|| directory.into())
}
