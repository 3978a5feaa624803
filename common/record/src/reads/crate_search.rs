//! rustc's search for libraries. What other units have put in its folders by then is a matter of
//! timing, so the search itself does not count. The libraries that it opens are keyed one by one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use shippy_observe::Access;
use shippy_unit::{Place, Recipe, Root, Rooted};

use shippy_inputs::BuildContext;

pub struct CrateSearch {
    source: PathBuf,
    /// Until rustc opens the source, no macro has been loaded, and every call is rustc's own.
    starting: bool,
    library_folders: HashSet<Place>,
    /// rustc lists these too, but finds a native library by its name.
    native_folders: HashSet<PathBuf>,
}

impl CrateSearch {
    /// `None` for a script.
    pub fn of(recipe: &Recipe, here: BuildContext) -> Option<Self> {
        let layout = here.layout;
        let arguments = recipe.arguments()?;
        let start = layout.path(&recipe.directory)?;
        let path = |text: &str| start.join(layout.expand(&Rooted(text.into())));
        let real = |text| here.files.real_path(path(text));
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

    /// Whether this access is more than a part of the search.
    pub fn counts(&mut self, given: &Path, real: &Path, place: &Place, access: Access) -> bool {
        self.starting &= !(access == Access::Read && given == self.source);
        let is_searched =
            || self.library_folders.contains(place) || self.native_folders.contains(real);
        match access {
            Access::List if self.starting => !is_searched() && place.root != Root::Toolchain,
            Access::Stat if self.starting => !is_searched(),
            Access::Stat => self.library(place).is_none(),
            _ => true,
        }
    }

    /// Whether a library also exists in its other form, static or shared, can decide how it is linked.
    pub fn other_form(&self, place: &Place, access: Access) -> Option<Place> {
        let other = match self.library(place).filter(|_| access == Access::Read)? {
            (stem, "rlib") => format!("{stem}.so"),
            (stem, "so") => format!("{stem}.rlib"),
            _ => return None,
        };
        Some(Place { root: place.root, path: other.parse().ok()? })
    }

    /// The path and the ending of a library in one of the searched folders.
    fn library<'a>(&self, place: &'a Place) -> Option<(&'a str, &'a str)> {
        let parts = place
            .path
            .as_str()
            .rsplit_once('.')
            .filter(|(_, ending)| matches!(*ending, "rlib" | "rmeta" | "so"))?;
        self.library_folders.contains(&place.parent()?).then_some(parts)
    }
}
