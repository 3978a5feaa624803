//! The stable names that stand for real paths in debug info, and in dependencies' panic and log locations.
//!
//! The names are the same on every machine, so outputs are too. From the checkout each resolves to the real
//! file, some through a symlink in the target directory, so a debugger started there needs no set-up.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shippy_inputs::{Layout, replace_path};
use shippy_observe::STABLE_TARGET;
use shippy_unit::rust_src::COMPONENT;
use shippy_unit::rustc::Arguments;
use shippy_unit::{Action, Recipe, Root, Rooted, UnitKind};
use walkdir::WalkDir;

use crate::standard_library;

/// The subdirectory of the target directory that has symlinks to the sources outside the checkout.
pub const LINKS_FOLDER: &str = "shippy";
pub const REMAP_OPTION: &str = "--remap-path-prefix";
/// The variable in which a script is told the user's flags for rustc.
pub const FLAGS_VARIABLE: &str = "CARGO_ENCODED_RUSTFLAGS";
/// Must not be a prefix of [`STABLE_TARGET`]: rustc finds a dependency's source again only if exactly one
/// remapped name is a prefix of its path.
const STABLE_CHECKOUT: &str = "/proc/thread-self/cwd";

pub struct Remap<'a> {
    recipe: &'a Recipe,
    layout: &'a Layout,
    /// If false, the unit's outputs contain real paths, as under cargo.
    is_on: bool,
    standard_library: OnceCell<Option<(String, String)>>,
}

/// Whether a tool will open the paths in the outputs: a coverage report the sources, a backtrace the split
/// debug info, or a snapshot test its own source. A test in the workspace has a relative path already.
fn tool_needs_real_paths(arguments: &Arguments<Rooted>) -> bool {
    let is_on = |value: &str| !matches!(value, "0" | "false" | "n" | "no" | "none" | "off");
    let is_test = arguments.has("--test", "") || arguments.has("--cfg", "test");
    arguments.codegen("instrument-coverage").is_some_and(is_on)
        || is_test && arguments.source().is_ok_and(|it| Rooted::place_in(it).is_some())
        || arguments.codegen("split-debuginfo") == Some("unpacked")
            && (arguments.codegen("debuginfo").is_some_and(is_on) || arguments.has("-g", ""))
}

impl<'a> Remap<'a> {
    pub fn new(recipe: &'a Recipe, layout: &'a Layout) -> Self {
        Self { recipe, layout, is_on: Self::applies_to(recipe), standard_library: OnceCell::new() }
    }

    /// False if the user remaps paths, and so expects cargo's exact output, or if a tool needs real paths.
    pub fn applies_to(recipe: &Recipe) -> bool {
        match recipe.arguments() {
            Some(it) => it.values(REMAP_OPTION).next().is_none() && !tool_needs_real_paths(&it),
            // Stable rustdoc cannot remap paths.
            None if recipe.kind() == UnitKind::Doc => false,
            None => {
                !recipe.variables.get(FLAGS_VARIABLE).is_some_and(|it| it.0.contains(REMAP_OPTION))
            }
        }
    }

    pub(crate) fn turned_off(self) -> Self {
        Self { is_on: false, standard_library: OnceCell::new(), ..self }
    }

    /// The roots whose real paths an unremapped compilation may embed in compressed data or bitcode, where
    /// scanning the outputs would not find them.
    pub(crate) fn real_roots(&self) -> impl Iterator<Item = Root> {
        let arguments = self.recipe.arguments().filter(|_| !self.is_on);
        let roots = arguments.map(|arguments| {
            let names_the_target = self.recipe.variables.contains_key("OUT_DIR")
                || arguments.codegen("split-debuginfo").is_some_and(|it| it != "off");
            let is_user_remapped = |root: &Root| {
                let start = format!("{}=", Rooted::mark(*root));
                arguments.values(REMAP_OPTION).any(|pair| pair.starts_with(&start))
            };
            let named = [self.recipe.directory.root].into_iter();
            let named = named.chain(names_the_target.then_some(Root::Target));
            // With its source at hand, rustc names the standard library by the real path.
            let toolchain = self.layout.real(Root::Toolchain);
            let has_source = toolchain.is_some_and(|it| it.join(COMPONENT).exists());
            let named = named.chain(has_source.then_some(Root::Toolchain));
            Vec::from_iter(named.filter(|root| !is_user_remapped(root)))
        });
        roots.into_iter().flatten()
    }

    /// The name of the root's symlink in [`LINKS_FOLDER`]. The checkout and the target directory have none.
    pub fn link_name(&self, root: Root) -> Option<&'a str> {
        match root {
            Root::Source => self.recipe.source_name.as_ref().map(|name| name.as_str()),
            Root::Registry | Root::Git | Root::Toolchain => Some(root.name()),
            _ => None,
        }
    }

    fn stable_name(&self, root: Root) -> String {
        match (self.link_name(root), root) {
            (Some(link), _) => format!("{STABLE_TARGET}/{LINKS_FOLDER}/{link}"),
            (None, Root::Source) => {
                let depth = Path::new(self.recipe.workspace.as_str()).iter().count();
                STABLE_CHECKOUT.to_owned() + &"/..".repeat(depth)
            }
            (None, _) => STABLE_TARGET.into(),
        }
    }

    /// The top-level directories of the target directory that the recipe names. Each is remapped separately,
    /// because the target directory's own stable name is a prefix of those in [`LINKS_FOLDER`].
    fn target_folders(&self) -> BTreeSet<&'a str> {
        let arguments = match &self.recipe.action {
            Action::Compile { arguments, .. } => arguments.as_slice(),
            _ => &[],
        };
        let start = format!("{}/", Rooted::mark(Root::Target));
        let texts = arguments.iter().chain(self.recipe.variables.values());
        texts.filter_map(|text| text.0.split_once(&start)?.1.split('/').next()).collect()
    }

    /// Each `real=stable` mapping, outermost first, because the last match wins.
    fn pairs(&self) -> Vec<String> {
        let pairs_of = |(real, root): (&str, Root)| match (root, self.stable_name(root)) {
            (Root::Target, stable_name) => self
                .target_folders()
                .iter()
                .map(|top| format!("{real}/{top}={stable_name}/{top}"))
                .collect(),
            (Root::Registry, stable_name) => {
                let renamed = self.layout.renamed_folders();
                let renamed = renamed.map(|(from, to)| format!("{real}/{from}={stable_name}/{to}"));
                [format!("{real}={stable_name}")].into_iter().chain(renamed).collect()
            }
            (_, stable_name) => vec![format!("{real}={stable_name}")],
        };
        let roots = self.layout.spellings().into_iter().filter(|_| self.is_on);
        roots.rev().flat_map(pairs_of).collect()
    }

    /// The folder for the standard library's source, and the name that rustc gives it if it is not
    /// installed. With that mapping the outputs are the same whether it is or not.
    pub(crate) fn standard_library(&self) -> Option<&(String, String)> {
        let find = || {
            let toolchain = self.layout.real(Root::Toolchain).filter(|_| self.is_on)?;
            // With `-Zbuild-std` it is a package like any other.
            let is_built =
                self.layout.real(Root::Source).is_some_and(|it| it.starts_with(toolchain));
            standard_library::mapping(toolchain).filter(|_| !is_built)
        };
        self.standard_library.get_or_init(find).as_ref()
    }

    /// The prefixes of the stable names that this unit's files get. Empty if remapping is off.
    pub(crate) fn stable_names(&self) -> Vec<String> {
        let pairs = self.pairs();
        Vec::from_iter(
            pairs.iter().filter_map(|pair| Some(format!("{}/", pair.rsplit_once('=')?.1))),
        )
    }

    fn links_folder(&self) -> PathBuf {
        Path::new(self.layout.given(Root::Target).unwrap_or_default()).join(LINKS_FOLDER)
    }

    /// To quote a dependency's source in a diagnostic, rustc applies a mapping in reverse. These extra
    /// mappings cover the symlinks that no other does. No source is compiled by such a path, so no output
    /// changes.
    fn for_quoting(&self) -> Vec<String> {
        let is_covered = |name: &str| {
            let has_root = |root| self.layout.given(root).is_some();
            self.is_on
                && Root::BUILD
                    .into_iter()
                    .any(|it| has_root(it) && self.link_name(it) == Some(name))
        };
        let links = self.links_folder().read_dir().into_iter().flatten().flatten();
        let pairs = links.filter_map(|link| {
            let name = link.file_name().into_string().ok().filter(|it| !it.contains('='))?;
            let pair = format!("{}={STABLE_TARGET}/{LINKS_FOLDER}/{name}", link.path().to_str()?);
            (!is_covered(&name)).then(|| format!("{REMAP_OPTION}={pair}"))
        });
        pairs.collect()
    }

    /// The mapping that lets cargo's own incremental command quote dependencies, if the target directory is
    /// not `./target`. It is constant, because rustc keeps incremental state only for identical options.
    pub fn incremental_remap_option(&self) -> Option<String> {
        let usual = self.layout.path(&self.recipe.directory)?.join("target").canonicalize();
        let is_usual = usual.is_ok_and(|it| Some(&*it) == self.layout.real(Root::Target));
        (!is_usual && self.recipe.arguments().is_some())
            .then(|| format!("{REMAP_OPTION}={}/..={STABLE_TARGET}", self.links_folder().display()))
    }

    pub(crate) fn for_rustc(&self) -> Vec<String> {
        let standard = self.standard_library().map(|(real, name)| format!("{real}={name}"));
        let own =
            self.pairs().into_iter().chain(standard).map(|pair| format!("{REMAP_OPTION}={pair}"));
        own.chain(self.for_quoting()).collect()
    }

    /// The value of [`shippy_observe::stable_names_variable`]. It bypasses the links in [`LINKS_FOLDER`] where it
    /// can, since the box cannot stage those for a unit that holds a root's path.
    pub fn for_rustdoc(self) -> String {
        let target = self.layout.given(Root::Target).map(|it| format!("{it}={STABLE_TARGET}"));
        let pairs = Self { is_on: true, ..self }.pairs();
        let mut pairs =
            Vec::from_iter(pairs.iter().chain(&target).filter_map(|it| it.rsplit_once('=')));
        pairs.retain(|(_, stable)| stable.starts_with(STABLE_TARGET));
        pairs.sort_by_key(|(_, stable)| Reverse(stable.len()));
        Vec::from_iter(pairs.iter().map(|(real, stable)| format!("{stable}={real}"))).join("\n")
    }

    /// `__FILE__` is remapped only if `may_change_macros`. Before version 13, gcc does not hand
    /// `-ffile-prefix-map` on to the assembler.
    pub(crate) fn for_c(&self, may_change_macros: bool) -> Vec<String> {
        let kinds = if may_change_macros { &["debug", "macro"][..] } else { &["debug"] };
        let options = |pair| kinds.iter().map(move |kind| format!("-f{kind}-prefix-map={pair}"));
        self.pairs().iter().flat_map(options).collect()
    }

    /// Puts real paths back into a compiler's message.
    pub fn undo(&self, message: &mut String) {
        if message.contains("/rustc/")
            && let Some((real, name)) = self.standard_library()
            && Path::new(real).exists()
        {
            replace_path(message, name, real);
        }
        if !message.contains("/cwd") {
            return;
        }
        for (real, stable) in self.layout.renamed_folders() {
            let registry = self.layout.given(Root::Registry).unwrap_or_default();
            let stable = format!("{}/{stable}", self.stable_name(Root::Registry));
            replace_path(message, &stable, &format!("{registry}/{real}"));
        }
        for root in [Root::Source, Root::Registry, Root::Git, Root::Toolchain] {
            if let Some(real) = self.layout.given(root) {
                replace_path(message, &self.stable_name(root), real);
            }
        }
        let (folder, stable_name) =
            (self.links_folder(), format!("{STABLE_TARGET}/{LINKS_FOLDER}"));
        if message.contains(&stable_name) {
            let links = WalkDir::new(&folder).into_iter().flatten().filter_map(|link| {
                let name = link.path().strip_prefix(&folder).ok()?.to_str()?;
                let real = link.path().read_link().ok()?.into_os_string().into_string().ok()?;
                Some((format!("{stable_name}/{name}"), real))
            });
            links.for_each(|(stable_name, real)| replace_path(message, &stable_name, &real));
        }
        replace_path(
            message,
            STABLE_TARGET,
            self.layout.given(Root::Target).unwrap_or(STABLE_TARGET),
        );
    }
}
