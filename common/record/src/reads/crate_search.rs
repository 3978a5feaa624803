//! Recognises rustc's search for libraries. The contents of the searched directories depend on which other
//! units have finished, so the search is not keyed. Each library that rustc opens is.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_observe::Access;
use shippy_unit::{Place, Recipe, Root, Rooted};

pub struct CrateSearch {
    source: PathBuf,
    /// Until rustc opens the source, no macro has been loaded, and every call is rustc's own.
    starting: bool,
    library_folders: HashSet<Place>,
    /// rustc lists these too, but looks a native library up by name, so the listing does not matter.
    native_folders: HashSet<PathBuf>,
}

impl CrateSearch {
    /// `None` for a script.
    pub fn of(recipe: &Recipe, context: BuildContext) -> Option<Self> {
        let layout = context.layout;
        let arguments = recipe.arguments()?;
        let start = layout.path(&recipe.directory)?;
        let path = |text: &str| start.join(layout.expand(&Rooted(text.into())));
        let real = |text| context.files.real_path(path(text));
        Some(Self {
            source: path(arguments.source().ok()?),
            starting: true,
            library_folders: arguments
                .search_folders("dependency")
                .filter_map(Rooted::place_in)
                .collect(),
            native_folders: arguments.search_folders("native").map(real).collect(),
        })
    }

    fn is_searched(&self, real: &Path, place: &Place) -> bool {
        self.library_folders.contains(place) || self.native_folders.contains(real)
    }

    /// Whether listing this folder now is a step of the search.
    pub fn lists(&self, real: &Path, place: &Place) -> bool {
        self.starting && self.is_searched(real, place)
    }

    /// Whether this access must be keyed, rather than being only a step of the search.
    pub fn is_keyed(&mut self, given: &Path, real: &Path, place: &Place, access: Access) -> bool {
        self.starting &= !(access == Access::Read && given == self.source);
        let is_searched = || self.is_searched(real, place);
        match access {
            Access::List if self.starting => !is_searched() && place.root != Root::Toolchain,
            Access::Stat if self.starting => !is_searched(),
            Access::Stat => self.library(place).is_none(),
            _ => true,
        }
    }

    /// The `.so` for an `.rlib`, and vice versa. Whether it exists can decide how rustc links the library.
    pub fn other_form(&self, place: &Place, access: Access) -> Option<Place> {
        let other = match self.library(place).filter(|_| access == Access::Read)? {
            (stem, "rlib") => format!("{stem}.so"),
            (stem, "so") => format!("{stem}.rlib"),
            _ => return None,
        };
        Some(Place { root: place.root, path: other.parse().ok()? })
    }

    /// The path without its extension, and the extension, of a library in a searched directory.
    fn library<'a>(&self, place: &'a Place) -> Option<(&'a str, &'a str)> {
        let parts = place
            .path
            .as_str()
            .rsplit_once('.')
            .filter(|(_, extension)| matches!(*extension, "rlib" | "rmeta" | "so"))?;
        self.library_folders.contains(&place.parent()?).then_some(parts)
    }
}
