//! A documentation site: the pages of several crates, and the search index that rustdoc has merged from them.
//!
//! Each run of rustdoc rewrites that index, and stable rustdoc can add a crate to it in no other way. So no
//! crate has files of its own. The site is one result, under the keys of all its crates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Invalid, Key, Place, Read, Readings, Recipe, Root, Rooted, ToolchainId, UnitKind};
use crate::{Value, invalid};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    /// In an order in which cargo could run them.
    pub crates: Vec<DocumentedCrate>,
    /// Whether a crate may have run before one that it depends on, as under `--no-deps`. It then has no links
    /// to that one's pages.
    pub may_lack_links: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DocumentedCrate {
    pub recipe: Recipe,
    /// Variables beyond cargo's.
    pub variables: BTreeMap<String, Rooted>,
    pub key: Key,
}

impl Site {
    /// The one file of a site's result.
    pub const ARCHIVE: &str = "shippy-site.tar.zst";

    /// The folder that all its crates write to.
    pub(crate) fn folder(&self, toolchain: ToolchainId) -> Result<Place, Invalid> {
        let Some(first) = self.crates.first() else { return invalid!("a site has no crate") };
        let folder = &first.recipe.outputs().folder;
        let belongs = |DocumentedCrate { recipe, variables, .. }: &DocumentedCrate| {
            recipe.kind() == UnitKind::Doc
                && recipe.toolchain == toolchain
                && recipe.outputs().folder == *folder
                && variables.values().all(|it| !it.0.contains('\0'))
        };
        match self.crates.iter().all(belongs) {
            true => Ok(folder.clone()),
            false => {
                invalid!("a site's crates are not all documented in one folder by one rustdoc")
            }
        }
    }

    /// Those of a crate's readings that the site repeats, so that the box can stage the crate's inputs.
    pub fn part_of(readings: &Readings) -> impl Iterator<Item = (Read, Value)> {
        let is_staged = |read: &Read| match read {
            Read::Path(it) | Read::Status(it) | Read::Listing(it) => {
                it.root.is_supplied() || it.root == Root::Toolchain
            }
            other => matches!(other, Read::Location(_) | Read::Preloads),
        };
        let staged = readings.0.iter().filter(move |(read, _)| is_staged(read));
        staged.map(|(read, value)| (read.clone(), value.clone()))
    }
}
