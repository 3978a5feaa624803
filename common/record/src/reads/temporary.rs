//! A run's temporary directories. Their locations, and the symlinks that lead to them, are not keyed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, Layout};
use shippy_unit::{Read, Recipe};

use super::Recorder;
use super::resolve::{Resolved, Resolver};

const USUAL: [&str; 4] = ["/tmp", "/var/tmp", "/usr/tmp", "/dev/shm"];
/// Compilers try each of these.
const VARIABLES: [&str; 4] = ["TMPDIR", "TMP", "TEMP", "TEMPDIR"];
/// Programs under test make their temporary files here too.
const FOR_TESTS: &str = "XDG_RUNTIME_DIR";

struct TempDir {
    /// The canonical path, with the symlinks and `..` that its configured name goes through.
    route: Resolved,
    /// The paths inside it that the run reached through those symlinks or `..`.
    reached: BTreeSet<PathBuf>,
}

impl TempDir {
    /// A root that lies inside a temporary directory is excluded.
    fn contains(&self, path: &Path, layout: &Layout) -> bool {
        let root = |path| layout.place(path).filter(|it| !it.is_outside()).map(|it| it.root);
        path.starts_with(&self.route.path)
            && root(path).is_none_or(|it| root(&self.route.path) == Some(it))
    }
}

pub struct TemporaryFolders(Vec<TempDir>);

impl TemporaryFolders {
    pub fn of(recipe: &Recipe, context: BuildContext) -> Self {
        let start = context.layout.path(&recipe.directory).unwrap_or_default();
        let names = VARIABLES.into_iter().chain(recipe.policy().only_passes.then_some(FOR_TESTS));
        let chosen = names.filter_map(|name| context.variable(name));
        let chosen = chosen.filter(|name| !name.is_empty()).map(|name| start.join(name));
        let mut resolver = Resolver::default();
        let folders = USUAL.map(PathBuf::from).into_iter().chain(chosen).map(|name| TempDir {
            route: resolver.resolve(context, &name, true, std::process::id()),
            reached: BTreeSet::new(),
        });
        Self(folders.collect())
    }

    pub fn is_temp_dir(&self, path: &Path) -> bool {
        self.0.iter().any(|folder| folder.route.path == path)
    }

    pub fn contains(&self, path: &Path, layout: &Layout) -> bool {
        self.0.iter().any(|folder| folder.contains(path, layout))
    }

    /// Whether this is a symlink outside the build that leads to a temporary directory.
    pub fn is_on_route(&self, path: &Path, layout: &Layout) -> bool {
        self.0.iter().any(|folder| folder.route.links.iter().any(|link| link == path))
            && layout.place(path).is_none_or(|place| place.is_outside())
    }

    /// Removes from `found` the symlinks and `..` that only led to the temporary directory that contains it.
    pub fn strip_route(&mut self, found: &mut Resolved, layout: &Layout) {
        for folder in &mut self.0 {
            let Resolved { links, exited, path } = &folder.route;
            let used_route = !(links.is_empty() && exited.is_empty())
                && found.links.starts_with(links)
                && found.exited.starts_with(exited);
            if used_route && folder.contains(&found.path, layout) {
                found.links.drain(..links.len());
                found.exited.drain(..exited.len());
                folder.reached.extend((found.path != *path).then(|| found.path.clone()));
            }
        }
    }

    /// The directories whose existence the temporary directories imply.
    pub fn implied(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(|TempDir { route, .. }| {
            let around_links = route.links.iter().filter_map(|link| link.parent());
            around_links.chain([route.path.as_path()]).map(Path::to_owned)
        })
    }

    /// The number of stored paths, for the recorder's memory limit.
    pub fn count(&self) -> usize {
        self.0.iter().map(|folder| folder.reached.len()).sum()
    }
}

impl Recorder<'_> {
    /// Keys the symlinks and `..` to a temporary directory after all, if the run read an input through them.
    pub(crate) fn note_routes_to_inputs(&mut self) {
        let is_input = |path: &PathBuf| {
            let place = self.place(path).into_iter();
            let mut reads = place.flat_map(|it| {
                [Read::Path, Read::Status, Read::Listing].map(|kind| kind(it.clone()))
            });
            reads.any(|read| self.reads.contains_key(&read))
        };

        let used = (self.temporary.0.iter()).filter(|folder| {
            folder.reached.iter().any(is_input) || self.was_listed(&folder.route.path)
        });
        let routes =
            Vec::from_iter(used.map(|it| (it.route.links.clone(), it.route.exited.clone())));
        for (links, exited) in routes {
            links.iter().for_each(|link| self.read(link, Read::Path));
            exited.iter().for_each(|folder| self.note_parent_of(folder));
        }
    }
}
