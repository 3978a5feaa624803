//! The names that stand for real paths in debug info and panic messages.
//!
//! They are the same on every machine, so outputs are too. They also work: from the checkout, each
//! leads to the real file, some through a link in the target directory. So a debugger started there
//! needs no set-up.

use std::collections::BTreeSet;

use shippy_unit::{Action, Recipe, Root, Rooted};

use crate::{Layout, layout::replace_path};

/// The folder, in the target directory, with a link to each root that is not the checkout.
pub const LINKS_FOLDER: &str = "shippy";
const TARGET: &str = "/proc/self/cwd/target";
/// Spelled apart from [`TARGET`]: rustc finds a dependency's source again only if exactly one
/// remapped name is a prefix of it.
const CHECKOUT: &str = "/proc/thread-self/cwd";

pub struct Remap<'a> {
    recipe: &'a Recipe,
    layout: &'a Layout,
}

impl<'a> Remap<'a> {
    pub fn new(recipe: &'a Recipe, layout: &'a Layout) -> Self {
        Self { recipe, layout }
    }

    /// The name of the root's link in [`LINKS_FOLDER`], if it has one.
    pub fn link_name(&self, root: Root) -> Option<&'a str> {
        match root {
            Root::Source => self.recipe.source_name.as_ref().map(|name| name.as_str()),
            Root::Registry | Root::Git | Root::Toolchain => Some(root.name()),
            _ => None,
        }
    }

    fn shown(&self, root: Root) -> String {
        match (self.link_name(root), root) {
            (Some(link), _) => format!("{TARGET}/{LINKS_FOLDER}/{link}"),
            (None, Root::Source) => CHECKOUT.into(),
            (None, _) => TARGET.into(),
        }
    }

    /// The folders at the top of the target directory that the recipe names. Each is remapped by
    /// itself, since the directory as a whole would be a prefix of the links' names.
    fn target_folders(&self) -> BTreeSet<&'a str> {
        let arguments = match &self.recipe.action {
            Action::Compile { arguments, .. } => arguments.as_slice(),
            Action::Script { .. } => &[],
        };
        let start = format!("{}/", Rooted::mark(Root::Target));
        let texts = arguments.iter().chain(self.recipe.variables.values());
        texts.filter_map(|text| text.0.split_once(&start)?.1.split('/').next()).collect()
    }

    /// Each `real=shown`, outermost first, as the last match wins.
    fn pairs(&self) -> Vec<String> {
        let pairs_of = |(real, root): (&str, Root)| match (root, self.shown(root)) {
            (Root::Target, shown) => self
                .target_folders()
                .iter()
                .map(|top| format!("{real}/{top}={shown}/{top}"))
                .collect(),
            (_, shown) => vec![format!("{real}={shown}")],
        };
        self.layout.spellings().into_iter().rev().flat_map(pairs_of).collect()
    }

    pub(crate) fn for_rustc(&self) -> Vec<String> {
        self.pairs().iter().map(|pair| format!("--remap-path-prefix={pair}")).collect()
    }

    /// Before version 13, gcc does not hand `-ffile-prefix-map` on to the assembler.
    pub(crate) fn for_c(&self) -> Vec<String> {
        self.pairs().iter().map(|pair| format!("-fdebug-prefix-map={pair}")).collect()
    }

    /// Puts real paths back into a compiler's message.
    pub fn undo(&self, message: &mut String) {
        if !message.contains("/cwd") {
            return;
        }
        for root in [Root::Source, Root::Registry, Root::Git, Root::Toolchain, Root::Target] {
            if let Some(real) = self.layout.given(root) {
                replace_path(message, &self.shown(root), real);
            }
        }
    }
}
