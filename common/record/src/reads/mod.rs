//! Classifies a run's events as they arrive: inputs, created files, and reasons not to store the unit.

mod access;
mod crate_search;
mod exposure;
mod finish;
mod git;
mod git_discovery;
mod harmless;
mod interpreters;
mod libtest;
mod link;
mod pages;
mod paths;
mod preloads;
pub mod programs;
mod resolve;
mod searches;
mod temporary;
mod test_run;
#[cfg(test)]
mod tests;
mod variables;
mod writes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, FileStatus, Layout, Uncacheable};
use shippy_observe::{Access, Event, SystemQuery};
use shippy_system::elf;
use shippy_unit::{Place, Read, Recipe, Surrounding, Value};

use crate::cmake::CMake;
use crate_search::CrateSearch;
use exposure::Exposure;
pub use exposure::is_plain_compilation;
pub use git::has_usual_name as is_git_configuration;
use git_discovery::GitDiscovery;
use interpreters::Language;
use link::LinkTracker;
use pages::Pages;
use preloads::UserPreloads;
use resolve::Resolver;
use temporary::TemporaryFolders;
use test_run::TestRun;

/// Real runs stay far below this, and it bounds the observer's memory.
const MAX_PATHS: usize = 200_000;

pub struct Recorder<'a> {
    pub recipe: &'a Recipe,
    pub context: BuildContext<'a>,
    preload: &'a Path,
    pub resolver: Resolver,
    /// The directories on `PATH`, each mapped to its canonical form.
    pub search_path: HashMap<PathBuf, PathBuf>,
    /// The directories on `LD_LIBRARY_PATH`.
    library_path: HashSet<PathBuf>,
    pub temporary: TemporaryFolders,
    pub user_preloads: UserPreloads,
    compiler: Option<CrateSearch>,
    pub cmake: CMake,
    pub link: Option<LinkTracker>,
    pub exposure: Exposure,
    /// Only for a test.
    pub test: Option<TestRun>,
    /// Only for a crate's documentation.
    pub pages: Option<Pages>,
    /// The threads that are interpreters.
    pub interpreters: HashMap<u32, Language>,
    /// Each read, with its value and stat result when the run first made it.
    pub reads: BTreeMap<Read, (Value, Option<FileStatus>)>,
    /// The paths that the run created.
    pub created: BTreeSet<PathBuf>,
    /// The variables read that are keyed by their effect. See [`shippy_unit::variables::is_machine_specific`].
    pub machine_variables: BTreeSet<String>,
    /// Whether a script or a macro has asked for glibc's version since the last exec. Rust's standard library
    /// asks just before it spawns a program and does not expose the answer, so an exec clears this.
    pub queried_glibc: bool,
    pub preloaded: bool,
    /// Whether the run has checked for write access to one of its inputs.
    pub checked_write_access: bool,
    /// The program that each process has started, until it loads the observer's preloaded library.
    pub awaiting_preload: HashMap<u32, PathBuf>,
    /// The files to search for variable names: those run, loaded, or read by code other than a compiler.
    pub name_sources: BTreeSet<Place>,
    /// The files that a script's feature probes wrote, until any other program opens them.
    pub probes: BTreeSet<PathBuf>,
    /// Each thread's deferred reads of the files that are used to count CPUs.
    cpu_reads: HashMap<u32, BTreeSet<PathBuf>>,
    /// The paths in the checkout that code other than a compiler passed to stat.
    pub stat_paths: BTreeSet<Place>,
    /// The private files that git read as its configuration, and the links to them.
    pub git_configuration: BTreeSet<Place>,
    pub git_discovery: GitDiscovery,
    /// The indexes that git has refreshed.
    refreshed: Vec<Place>,
    /// The threads that have opened an index since the last refresh.
    index_readers: HashSet<u32>,
    /// False for a second run in the real sources, where it must have no effect at all.
    pub may_write_sources: bool,
    /// Whether the standard library has the same name in the outputs with its source and without.
    pub remaps_standard_library: bool,
    /// The system calls that the sandbox refused.
    pub refused: BTreeSet<u32>,
    /// The first reason not to store the unit.
    pub failure: Option<Uncacheable>,
}

impl<'a> Recorder<'a> {
    pub fn new(recipe: &'a Recipe, context: BuildContext<'a>, preload: &'a Path) -> Self {
        let with_real_path = |folder: PathBuf| (folder.clone(), context.files.real_path(folder));
        Self {
            recipe,
            context,
            preload,
            resolver: Resolver::default(),
            search_path: context.folders_in("PATH").map(with_real_path).collect(),
            library_path: context.folders_in("LD_LIBRARY_PATH").collect(),
            temporary: TemporaryFolders::of(recipe, context),
            user_preloads: UserPreloads::of(context),
            compiler: CrateSearch::of(recipe, context),
            cmake: CMake::default(),
            link: LinkTracker::of(recipe, context.layout),
            exposure: Exposure::of(recipe, context.layout),
            test: recipe.policy().only_passes.then(TestRun::default),
            pages: Pages::of(recipe, context.layout),
            interpreters: HashMap::new(),
            reads: BTreeMap::new(),
            created: BTreeSet::new(),
            machine_variables: BTreeSet::new(),
            queried_glibc: false,
            preloaded: false,
            checked_write_access: false,
            awaiting_preload: HashMap::new(),
            name_sources: BTreeSet::new(),
            probes: BTreeSet::new(),
            cpu_reads: HashMap::new(),
            stat_paths: BTreeSet::new(),
            git_configuration: BTreeSet::new(),
            git_discovery: GitDiscovery::default(),
            refreshed: Vec::new(),
            index_readers: HashSet::new(),
            may_write_sources: true,
            remaps_standard_library: false,
            refused: BTreeSet::new(),
            failure: None,
        }
    }

    pub fn event(&mut self, event: Event) {
        let is_libtests = |test: &mut TestRun| test.libtest.has_asked(&event, self.context.files);
        if self.test.as_mut().is_some_and(is_libtests) {
            return;
        }
        if self.failure.is_some() {
            return;
        }
        match event {
            Event::Path { path, access, follow, thread } => {
                self.path(&path, access, follow, thread)
            }
            Event::Arguments { arguments, thread } => self.arguments(&arguments, thread),
            Event::Variable { name, reader, thread } => match name.to_str() {
                Some(name) => self.on_getenv(name, &reader, thread),
                None => self.fail("it read a variable whose name is not UTF-8".into()),
            },
            Event::GlibcVersion { reader } => {
                self.note_glibc_version();
                self.queried_glibc = self.is_build_code(&reader);
            }
            Event::Locale { thread } => self.on_setlocale(thread),
            // Spawning copies the environment. The child's own reads of it are observed separately.
            Event::Query {
                query: SystemQuery::Environment { called_from },
                caller: Some(file),
            } if elf::is_in_capture_env(&file, called_from) => {}
            Event::Query { query, caller } => {
                if let SystemQuery::CpuCount { thread } = query {
                    self.cpu_reads.remove(&thread);
                }
                self.exposure.on_query(query, caller.map(|it| self.origin_of_file(&it)))
            }
            Event::User { thread } => self.on_identity_query(Surrounding::Superuser, thread),
            Event::Host { thread } => self.on_identity_query(Surrounding::Host, thread),
            Event::Interaction { with, thread } => self.on_interaction(with, thread),
            Event::Preloaded { process } => {
                self.preloaded = true;
                self.awaiting_preload.remove(&process);
            }
            // The sandbox's system is read-only, and a client's may not be.
            Event::WriteAccessCheck { path, thread } => {
                let path = self.resolver.resolve(self.context, &path, true, thread).path;
                self.checked_write_access |=
                    is_supplied(self.context.layout, &path) && !self.is_in_output_dir(&path);
                if self.is_system(&path) && self.context.files.exists(&path) {
                    self.fail(Uncacheable(format!("it asked whether it may write to {path:?}")));
                }
            }
            Event::Signal => self.test.iter_mut().for_each(|it| it.has_signalled = true),
            Event::Killed { signal }
                if self.test.as_ref().is_some_and(|it| it.may_have_sent(signal)) => {}
            Event::Killed { signal } => {
                self.fail(Uncacheable(format!("one of its processes was ended by signal {signal}")))
            }
            Event::Network => self.fail("it used the network".into()),
            Event::Refused(call) => _ = self.refused.insert(call),
            Event::TransientFailure(what) | Event::Unobservable(what) => {
                self.fail(Uncacheable(what))
            }
        }
        let sizes = [
            self.reads.len(),
            self.created.len(),
            self.probes.len() + self.test.as_ref().map_or(0, |it| it.libtest.count()),
            self.cmake.interpreting.len(),
            self.pages
                .as_ref()
                .map_or(0, |it| it.written.len() + it.made.len() + it.variables.len()),
            self.temporary.count() + self.git_discovery.count(),
            self.refused.len() + self.refreshed.len() + self.index_readers.len(),
            self.cpu_reads.values().map(BTreeSet::len).sum(),
            self.interpreters.len() + self.awaiting_preload.len(),
        ];
        if sizes.iter().sum::<usize>() > MAX_PATHS {
            self.fail(Uncacheable(format!("it used more than {MAX_PATHS} paths")));
        }
    }

    /// Whether this is rustc listing a folder of libraries, of which it will open only its dependencies.
    pub fn is_library_search(&self, path: &Path, access: Access) -> bool {
        let lists = |search: &CrateSearch| {
            let real = self.context.files.real_path(path.into());
            self.place(&real).is_some_and(|place| search.lists(&real, &place))
        };
        access == Access::List
            && self.failure.is_none()
            && self.compiler.as_ref().is_some_and(lists)
    }

    pub fn fail(&mut self, reason: Uncacheable) {
        self.failure.get_or_insert(reason);
    }

    pub fn note(&mut self, read: Read) {
        if !self.reads.contains_key(&read) {
            self.link.iter_mut().for_each(|link| link.note(&read));
            match self.context.inspect(&read) {
                Ok(found) => drop(self.reads.insert(read, found)),
                Err(reason) => self.fail(reason),
            }
        }
    }

    fn place(&self, path: &Path) -> Option<Place> {
        self.context.layout.place(path)
    }

    fn is_system(&self, path: &Path) -> bool {
        self.place(path).is_some_and(|place| place.is_system())
    }

    fn is_outside(&self, path: &Path) -> bool {
        self.place(path).is_none_or(|place| place.is_outside())
    }

    pub(crate) fn is_in_output_dir(&self, path: &Path) -> bool {
        self.place(path).is_some_and(|place| place.is_within(&self.recipe.outputs().folder))
    }

    pub(crate) fn read(&mut self, path: &Path, kind: fn(Place) -> Read) {
        let Some(place) = self.place(path) else {
            if self.is_created(path) {
                return;
            }
            return self.fail(Uncacheable(format!(
                "it read {path:?}, whose name is not UTF-8 or is too long"
            )));
        };
        let outputs = self.recipe.outputs();
        let is_own = outputs.holds(&place)
            || self.recipe.policy().owns_output_folder && place == outputs.folder;
        let read = kind(place.clone());
        if is_own || self.reads.contains_key(&read) || self.is_created(path) {
            return;
        }
        if harmless::KERNELS_FOLDERS.iter().any(|folder| path.starts_with(folder))
            && !path.starts_with("/dev/shm")
            && self.context.files.exists(path)
        {
            // The rest is still recorded, to learn whether what is built on the script may be shared.
            if self.recipe.policy().prints_instructions && harmless::describes_hardware(path) {
                return self.note(Read::Volatile(place));
            }
            return self
                .fail(Uncacheable(format!("it read {path:?}, which differs from run to run")));
        }
        self.note(read);
    }
}

fn is_supplied(layout: &Layout, path: &Path) -> bool {
    layout.place(path).is_some_and(|place| place.root.is_supplied())
}
