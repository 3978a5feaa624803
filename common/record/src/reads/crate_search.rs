//! Recognises rustc's search for libraries. The contents of the searched directories depend on which other
//! units have finished, so the search is not keyed. Each library that rustc opens is, unless
//! it only shares the start of its name with a macro that rustc was looking for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use memchr::memmem;
use shippy_inputs::BuildContext;
use shippy_observe::Access;
use shippy_unit::{Place, Recipe, Root, Rooted, Value};

pub struct CrateSearch {
    source: PathBuf,
    /// Until rustc opens the source, no macro has been loaded, and every call is rustc's own.
    starting: bool,
    /// rustdoc starts a rustc for each doc test, so a search can begin at any time.
    is_doctest: bool,
    library_folders: HashSet<Place>,
    /// rustc lists these too, but looks a native library up by name, so the listing does not matter.
    native_folders: HashSet<PathBuf>,
    /// The libraries that were loaded as code.
    loaded: HashSet<Place>,
}

impl CrateSearch {
    /// `None` for a script or a test program.
    pub fn of(recipe: &Recipe, context: BuildContext) -> Option<Self> {
        let layout = context.layout;
        let arguments = recipe.compiler_arguments()?;
        let start = layout.path(&recipe.directory)?;
        let path = |text: &str| start.join(layout.expand(&Rooted(text.into())));
        let real = |text| context.files.real_path(path(text));
        Some(Self {
            source: path(arguments.source().ok()?),
            starting: true,
            is_doctest: recipe.policy().only_passes,
            library_folders: arguments
                .search_folders("dependency")
                .filter_map(Rooted::place_in)
                .collect(),
            native_folders: arguments.search_folders("native").map(real).collect(),
            loaded: HashSet::new(),
        })
    }

    pub fn is_starting(&self) -> bool {
        self.starting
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
        if access == Access::Load && self.library(place).is_some() {
            self.loaded.insert(place.clone());
        }
        let is_searched = || self.is_searched(real, place);
        match access {
            Access::List if self.starting || self.is_doctest => {
                !is_searched() && place.root != Root::Toolchain
            }
            Access::Stat if self.is_doctest => !is_searched() && self.library(place).is_none(),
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

    /// Those of the libraries that rustc looked at which it opened in vain.
    ///
    /// To find a dependency's macro, rustc opens every library whose name starts like the macro's, such as
    /// what clippy or another version has left. A crate's metadata lists the suffix of each library that
    /// it is built from, directly or not, so one that no direct dependency lists was rejected.
    pub fn rejected<'p>(
        &self,
        recipe: &Recipe,
        context: BuildContext,
        seen: impl Iterator<Item = (&'p Place, &'p Value)> + Clone,
    ) -> Vec<Place> {
        let parts = |place: &'p Place| {
            let (name, suffix) = self.library(place)?.0.rsplit('/').next()?.rsplit_once('-')?;
            Some((name, suffix))
        };
        let opened =
            seen.clone().filter(|(_, value)| matches!(value, Value::File(_))).map(|it| it.0);
        let macros = Vec::from_iter(
            opened.clone().filter(|it| it.path.name().ends_with(".so")).filter_map(parts),
        );
        let kept = Vec::from_iter(
            recipe.inputs.keys().chain(&self.loaded).filter_map(|it| Some(self.library(it)?.0)),
        );
        let mut suffixes: HashSet<&str> = opened
            .filter(|place| self.library(place).is_some_and(|(stem, _)| !kept.contains(&stem)))
            .filter_map(parts)
            .filter(|(name, suffix)| {
                macros.iter().any(|(start, other)| name.starts_with(start) && suffix != other)
            })
            .map(|(_, suffix)| suffix)
            .collect();
        for dependency in recipe.inputs.keys().filter(|it| it.is_rust_library()) {
            if suffixes.is_empty() {
                break;
            }
            let path = context.layout.path(dependency).unwrap_or_default();
            let beside = Some(path.with_extension("rmeta")).filter(|it| context.files.is_file(it));
            let metadata = context.files.read_start(&beside.unwrap_or(path), u64::MAX);
            suffixes.retain(|it| {
                !metadata.is_empty() && memmem::find(&metadata, it.as_bytes()).is_none()
            });
        }
        let is_rejected =
            |place: &&'p Place| parts(place).is_some_and(|(_, it)| suffixes.contains(it));
        seen.map(|it| it.0).filter(is_rejected).cloned().collect()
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
