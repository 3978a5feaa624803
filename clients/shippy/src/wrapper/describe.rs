//! Turns cargo's command into a recipe.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use shippy_inputs::{Environment, Layout, Reason};
use shippy_record::{FLAGS_VARIABLE, REMAP_OPTION};
use shippy_unit::rustc::Arguments;
use shippy_unit::{Action, Driver, FileName, Place, Recipe, RecipeFields, Root, Rooted};

use super::{
    Call, launcher,
    roots::{self, Clues},
    toolchain::Toolchain,
    user_remap,
};
use crate::store::{Folder, Store};
use crate::{history::Kind, session::Session};

pub struct Unit {
    pub recipe: Recipe,
    pub layout: Layout,
    pub environment: Environment,
    pub rustc: PathBuf,
    /// See [`shippy_record::Execution::unkeyed_arguments`]. Cargo too replays messages at their old width.
    pub unkeyed_arguments: Vec<String>,
    /// Where cargo asked for incremental state to be kept.
    pub incremental: Option<String>,
}

fn is_clippy(call: &Call) -> bool {
    Path::new(&call.command[0]).ends_with("clippy-driver")
}

/// Works for arguments that are not understood too, since those units are reported as well.
pub fn kind(call: &Call) -> Kind {
    let has = |pair: [&str; 2]| call.command.windows(2).any(|it| it == pair);
    let emits = call.command.iter().find_map(|it| it.to_str()?.strip_prefix("--emit="));
    let is_named_as_script =
        call.variable("CARGO_CRATE_NAME").is_some_and(|name| name.starts_with("build_script_"));
    match emits {
        _ if call.is_script => Kind::BuildScriptRun,
        _ if is_named_as_script && call.variable("CARGO_BIN_NAME").is_none() => Kind::BuildScript,
        Some(list) if !list.contains("link") && is_clippy(call) => Kind::Clippy,
        Some(list) if !list.contains("link") => Kind::Check,
        _ if call.command.iter().any(|it| it == "--test") || has(["--cfg", "test"]) => Kind::Test,
        _ if has(["--crate-type", "proc-macro"]) => Kind::Macro,
        _ if has(["--crate-type", "bin"]) => Kind::Binary,
        _ => Kind::Library,
    }
}

/// `what` names the text, which may be a secret.
fn rooted(layout: &Layout, text: &OsStr, what: &str) -> Result<Rooted, Reason> {
    text.to_str()
        .and_then(|text| layout.rooted(text))
        .ok_or_else(|| Reason(format!("{what} is not UTF-8, or has one of shippy's marks")))
}

pub fn compilation(call: &Call, session: &Session, store: &Store) -> Result<Unit, Reason> {
    let driver = if is_clippy(call) { Driver::Clippy } else { Driver::Rustc };
    let (rustc, given) = call.command[usize::from(driver == Driver::Clippy)..]
        .split_first()
        .ok_or("it names no compiler")?;
    if given.first().is_some_and(|second| Path::new(second).ends_with("rustc")) {
        return Err(Reason(format!("it goes through the workspace wrapper {rustc:?}")));
    }
    let toolchain = Toolchain::of(rustc, call, &store.memo)?;
    if driver == Driver::Clippy
        && call.directory.join(&call.command[0]).canonicalize()?.parent()
            != toolchain.rustc.parent()
    {
        return Err("clippy is from another toolchain than rustc".into());
    }
    let given: Vec<_> = given
        .iter()
        .map(|it| it.to_str())
        .collect::<Option<_>>()
        .ok_or("an argument is not UTF-8")?;
    let given = Arguments::parse(&given)?;
    let (directory, source) = (call.directory.clone(), Path::new(given.source()?));
    // Cargo names a source by a relative path exactly when it runs rustc from the workspace's root.
    let checkout = source.is_relative().then(|| roots::as_cargo_spells_it(call, &directory));
    let outputs = Path::new(given.only("--out-dir")?);
    let clues = Clues {
        checkout,
        directory: &directory,
        outputs,
        platform: given.values("--target").last(),
    };
    let (layout, source_name) = clues.layout(call, session, &toolchain)?;

    let kept = given.without(|item| {
        item.option == "--diagnostic-width" || item.setting("-C", "incremental").is_some()
    });
    let kept = user_remap::portable(&Vec::from_iter(kept.copied()), &layout)?;
    let arguments = kept
        .iter()
        .map(|it| rooted(&layout, it.as_ref(), "an argument"))
        .collect::<Result<_, _>>()?;
    let draft = Draft { call, store, toolchain, layout, source_name, directory: &directory };
    let inputs = given.externs().map(Path::new).chain([source]);
    Ok(Unit {
        unkeyed_arguments: given
            .without(|item| !["--diagnostic-width", REMAP_OPTION].contains(&item.option))
            .map(|it| it.to_string())
            .collect(),
        incremental: given.codegen("incremental").map(String::from),
        ..draft.finish(Action::Compile { driver, arguments }, inputs)?
    })
}

pub fn script_run(call: &Call, session: &Session, store: &Store) -> Result<Unit, Reason> {
    let needed = |name| {
        call.variable(name).ok_or_else(|| Reason(format!("{name} is not set, or not UTF-8")))
    };
    let (script, directory) = (Path::new(&call.command[0]), call.directory.clone());
    let toolchain = Toolchain::of(needed("RUSTC")?.as_ref(), call, &store.memo)?;
    let checkout = launcher::checkout_of(script, roots::package_folder(call)?);
    let clues = Clues {
        checkout,
        directory: &directory,
        outputs: needed("OUT_DIR")?.as_ref(),
        platform: call.variable("TARGET"),
    };
    let (layout, source_name) = clues.layout(call, session, &toolchain)?;
    let draft = Draft { call, store, toolchain, layout, source_name, directory: &directory };
    let program = draft.place(script).ok_or("the script is not in the target directory")?;
    let mut unit = draft.finish(Action::Script { program }, [script].into_iter())?;
    // Behind rustup's proxy a probe would read the user's rustup settings, and could not be shared.
    unit.environment.insert("RUSTC".into(), OsString::from(&unit.rustc));
    Ok(unit)
}

/// What both kinds of unit have in common.
struct Draft<'a> {
    call: &'a Call,
    store: &'a Store,
    toolchain: Toolchain,
    layout: Layout,
    source_name: Option<FileName>,
    directory: &'a Path,
}

impl Draft<'_> {
    fn place(&self, path: &Path) -> Option<Place> {
        self.layout
            .rooted(self.directory.join(path).to_str()?)?
            .place()
            .filter(|place| place.root.is_supplied())
    }

    /// A variable's value as the recipe has it.
    fn keyed(&self, name: &str, value: &OsStr) -> Result<Rooted, Reason> {
        let Some(flags) = value.to_str().filter(|_| name == FLAGS_VARIABLE) else {
            return rooted(&self.layout, value, name);
        };
        let flags = user_remap::portable(&Vec::from_iter(flags.split('\x1f')), &self.layout)?;
        rooted(&self.layout, flags.join("\x1f").as_ref(), name)
    }

    fn finish<'p>(
        self,
        action: Action,
        files: impl Iterator<Item = &'p Path>,
    ) -> Result<Unit, Reason> {
        let mut inputs = BTreeMap::new();
        // A file that has no place is still keyed, when the run reads it.
        for (place, path) in files.filter_map(|path| Some((self.place(path)?, path))) {
            let path = &self.directory.join(path);
            let blob = path.metadata().and_then(|metadata| self.store.memo.blob(path, &metadata));
            inputs.insert(
                place,
                blob.map_err(|error| Reason(format!("cannot read {path:?}: {error}")))?,
            );
        }
        let names =
            self.call.environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value)));
        let variables = names.filter(|(name, _)| action.covers_variable(name));
        let variables = variables.map(|(name, value)| Ok((name.into(), self.keyed(name, value)?)));
        let fields = RecipeFields {
            toolchain: self.toolchain.digest,
            variables: variables.collect::<Result<_, Reason>>()?,
            action,
            directory: self
                .layout
                .place(self.directory)
                .ok_or("the working directory is not UTF-8")?,
            source_name: self.source_name,
            inputs,
        };
        let (environment, rustc) = (self.call.environment.clone(), self.toolchain.rustc);
        Ok(Unit {
            recipe: fields.try_into()?,
            layout: self.layout,
            environment,
            rustc,
            unkeyed_arguments: Vec::new(),
            incremental: None,
        })
    }
}

impl Unit {
    pub fn path(&self, place: &Place) -> PathBuf {
        self.layout.path(place).unwrap_or_default()
    }

    /// It exists once the target directory has held this compilation.
    pub fn dep_info(&self) -> Option<PathBuf> {
        let outputs = self.recipe.outputs();
        Some(self.path(&outputs.folder).join(outputs.dep_info()?))
    }

    pub fn target(&self) -> io::Result<Folder> {
        Folder::at(&self.path(&Root::Target.into()))
    }

    pub fn outputs_folder(&self) -> io::Result<Folder> {
        self.target()?.open(&self.recipe.outputs().folder.path)
    }
}
