//! A run's temporary folders. Where they are, and the links that lead there, are the machine's affair.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shippy_unit::{Read, Recipe};

use super::Recorder;
use super::resolve::{Resolved, Resolver};
use shippy_inputs::{BuildContext, Layout};

const USUAL: [&str; 4] = ["/tmp", "/var/tmp", "/usr/tmp", "/dev/shm"];
/// Compilers try each of these.
const VARIABLES: [&str; 4] = ["TMPDIR", "TMP", "TEMP", "TEMPDIR"];

struct Folder {
    /// Its real path, with the links and the `..` by which its name leads there.
    way: Resolved,
    /// What the run has reached in it by those.
    reached: BTreeSet<PathBuf>,
}

impl Folder {
    /// A root that lies in a temporary folder is not temporary.
    fn holds(&self, path: &Path, layout: &Layout) -> bool {
        let root = |path| layout.place(path).filter(|it| !it.is_outside()).map(|it| it.root);
        path.starts_with(&self.way.path)
            && root(path).is_none_or(|it| root(&self.way.path) == Some(it))
    }
}

pub struct TemporaryFolders(Vec<Folder>);

impl TemporaryFolders {
    pub fn of(recipe: &Recipe, here: BuildContext) -> Self {
        let start = here.layout.path(&recipe.directory).unwrap_or_default();
        let chosen = VARIABLES.into_iter().filter_map(|name| here.variable(name));
        let chosen = chosen.filter(|name| !name.is_empty()).map(|name| start.join(name));
        let mut resolver = Resolver::default();
        let folders = USUAL.map(PathBuf::from).into_iter().chain(chosen).map(|name| Folder {
            way: resolver.resolve(here, &name, true, std::process::id()),
            reached: BTreeSet::new(),
        });
        Self(folders.collect())
    }

    pub fn is_one(&self, path: &Path) -> bool {
        self.0.iter().any(|folder| folder.way.path == path)
    }

    pub fn hold(&self, path: &Path, layout: &Layout) -> bool {
        self.0.iter().any(|folder| folder.holds(path, layout))
    }

    /// Whether this is a link outside the build that leads to one. `realpath` looks at each.
    pub fn is_on_the_way(&self, path: &Path, layout: &Layout) -> bool {
        self.0.iter().any(|folder| folder.way.links.iter().any(|link| link == path))
            && layout.place(path).is_none_or(|place| place.is_outside())
    }

    /// Takes from a path in a temporary folder the links and the `..` that only led to that folder.
    pub fn set_the_way_aside(&mut self, found: &mut Resolved, layout: &Layout) {
        for folder in &mut self.0 {
            let Resolved { links, left, path } = &folder.way;
            let came_that_way = !(links.is_empty() && left.is_empty())
                && found.links.starts_with(links)
                && found.left.starts_with(left);
            if came_that_way && folder.holds(&found.path, layout) {
                found.links.drain(..links.len());
                found.left.drain(..left.len());
                folder.reached.extend((found.path != *path).then(|| found.path.clone()));
            }
        }
    }

    /// The folders that exist because these do.
    pub fn implied(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(|Folder { way, .. }| {
            let around_links = way.links.iter().filter_map(|link| link.parent());
            around_links.chain([way.path.as_path()]).map(Path::to_owned)
        })
    }

    /// How many paths this keeps.
    pub fn count(&self) -> usize {
        self.0.iter().map(|folder| folder.reached.len()).sum()
    }
}

impl Recorder<'_> {
    /// The way to a temporary folder counts after all if it led to something that the run did not make.
    pub(crate) fn note_the_way_to_what_was_not_temporary(&mut self) {
        let is_an_input = |path: &PathBuf| {
            let place = self.here.layout.place(path).into_iter();
            let mut reads = place.flat_map(|it| {
                [Read::Path, Read::Status, Read::Listing].map(|kind| kind(it.clone()))
            });
            reads.any(|read| self.seen.contains_key(&read))
        };
        let was_listed = |path: &Path| {
            self.here
                .layout
                .place(path)
                .is_some_and(|it| self.seen.contains_key(&Read::Listing(it)))
        };
        let used = (self.temporary.0.iter()).filter(|folder| {
            folder.reached.iter().any(is_an_input) || was_listed(&folder.way.path)
        });
        let ways = Vec::from_iter(used.map(|it| (it.way.links.clone(), it.way.left.clone())));
        for (links, left) in ways {
            links.iter().for_each(|link| self.read(link, Read::Path));
            left.iter().for_each(|folder| self.note_climb_from(folder));
        }
    }
}
