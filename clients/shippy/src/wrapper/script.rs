//! What a package's build script has left for its compilations.

use std::fs;

use shippy_unit::{Place, Rooted};

use super::Work;

impl Work<'_> {
    /// A compilation's `OUT_DIR`.
    pub(super) fn scripts_folder(&self) -> Option<Place> {
        self.unit
            .recipe
            .variables
            .get("OUT_DIR")
            .and_then(Rooted::place)
            .filter(|_| !self.is_script())
    }

    /// For a compilation, what its package's script printed. Cargo keeps that.
    pub(super) fn printed_by_script(&self) -> String {
        let folder = self.scripts_folder().map(|folder| self.unit.path(&folder));
        let files = folder
            .iter()
            .flat_map(|it| ["output", "run/stdout"].map(|name| it.with_file_name(name)));
        files.filter_map(|file| fs::read_to_string(file).ok()).collect()
    }

    /// Those that the package's script set with `rustc-env`.
    pub(super) fn variables_from_script(&self) -> impl Iterator<Item = String> {
        let printed = self.printed_by_script();
        let set = shippy_record::instructions(&printed).filter(|(name, _)| *name == "rustc-env");
        let names = set.filter_map(|(_, set)| Some(set.split_once('=')?.0.to_owned()));
        let can_be_given = |name: &String| {
            shippy_unit::variables::can_be_keyed(name) && !self.unit.recipe.covers_variable(name)
        };
        Vec::from_iter(names.filter(can_be_given)).into_iter()
    }
}
