//! Sorts a run's events, as they come, into what it read, what it made, and what it should not have done.

mod access;
mod crate_search;
mod exposure;
mod finish;
mod harmless;
mod interpreters;
mod link;
mod paths;
mod preloads;
pub mod programs;
mod resolve;
mod searches;
mod temporary;
#[cfg(test)]
mod tests;
mod variables;
mod writes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, FileStatus, Layout, Reason};
use shippy_observe::{Event, SystemQuery};
use shippy_system::elf;
use shippy_unit::{Place, Read, Recipe, Value};

use crate::cmake::CMake;
use crate_search::CrateSearch;
use exposure::Exposure;
pub use exposure::is_plain;
use interpreters::Language;
use link::Link;
use preloads::UsersPreloads;
use programs::Code;
use resolve::Resolver;
use temporary::TemporaryFolders;

/// Real runs stay far below this, and it bounds the observer's memory.
const MAX_PATHS: usize = 200_000;

pub struct Recorder<'a> {
    pub recipe: &'a Recipe,
    pub here: BuildContext<'a>,
    preload: &'a Path,
    pub resolver: Resolver,
    /// The folders on `PATH`, and each with its links resolved.
    pub search_path: HashMap<PathBuf, PathBuf>,
    /// The folders on `LD_LIBRARY_PATH`.
    loaders_path: HashSet<PathBuf>,
    pub temporary: TemporaryFolders,
    pub users_preloads: UsersPreloads,
    compiler: Option<CrateSearch>,
    pub cmake: CMake,
    pub link: Option<Link>,
    pub exposure: Exposure,
    /// The threads that are interpreters.
    pub interpreters: HashMap<u32, Language>,
    /// Each read, as it was when the run first made it.
    pub seen: BTreeMap<Read, (Value, Option<FileStatus>)>,
    /// Paths that the run wrote and that are its own.
    pub made: BTreeSet<PathBuf>,
    /// The machine's variables that a macro or a script asked for.
    pub by_effect: BTreeSet<String>,
    /// Whether the build's own code has asked for the C library's release since a program last started.
    /// The standard library asks just before it starts one, and keeps the answer to itself.
    pub has_asked_release: bool,
    pub preloaded: bool,
    /// Whether the run has asked if it may write to one of its inputs.
    pub has_asked_to_write: bool,
    /// The programs that processes have started, until they load the preloaded library.
    pub unpreloaded: HashMap<u32, PathBuf>,
    /// The files that code other than a compiler's ran or read, and that may name variables.
    pub texts: BTreeSet<Place>,
    /// What a script's feature probes wrote, for as long as nothing else has touched it.
    pub probes: BTreeSet<PathBuf>,
    /// What each thread has just read that the processors are counted by.
    counting: HashMap<u32, BTreeSet<PathBuf>>,
    /// What in the checkout was looked at by path, and not by a compiler.
    pub looked_at: BTreeSet<Place>,
    /// The system calls that the sandbox refused.
    pub refused: BTreeSet<u32>,
    /// The first thing that keeps the unit from being stored.
    pub fault: Option<Reason>,
}

impl<'a> Recorder<'a> {
    pub fn new(recipe: &'a Recipe, here: BuildContext<'a>, preload: &'a Path) -> Self {
        Self {
            recipe,
            here,
            preload,
            resolver: Resolver::default(),
            search_path: here
                .folders_in("PATH")
                .map(|folder| (folder.clone(), here.files.real_path(folder)))
                .collect(),
            loaders_path: here.folders_in("LD_LIBRARY_PATH").collect(),
            temporary: TemporaryFolders::of(recipe, here),
            users_preloads: UsersPreloads::of(here),
            compiler: CrateSearch::of(recipe, here),
            cmake: CMake::default(),
            link: Link::of(recipe, here.layout),
            exposure: Exposure::of(recipe, here.layout),
            interpreters: HashMap::new(),
            seen: BTreeMap::new(),
            made: BTreeSet::new(),
            by_effect: BTreeSet::new(),
            has_asked_release: false,
            preloaded: false,
            has_asked_to_write: false,
            unpreloaded: HashMap::new(),
            texts: BTreeSet::new(),
            probes: BTreeSet::new(),
            counting: HashMap::new(),
            looked_at: BTreeSet::new(),
            refused: BTreeSet::new(),
            fault: None,
        }
    }

    pub fn event(&mut self, event: Event) {
        if self.fault.is_some() {
            return;
        }
        match event {
            Event::Path { path, access, follow, thread } => {
                self.path(&path, access, follow, thread)
            }
            Event::Arguments { arguments, thread } => self.arguments(&arguments, thread),
            Event::Variable { name, reader, thread } => match name.to_str() {
                Some(name) => self.asked_for(name, &reader, thread),
                None => self.fail("it read a variable whose name is not UTF-8".into()),
            },
            Event::GlibcVersion { reader } => {
                self.note_c_release();
                self.has_asked_release = self.is_own(&reader);
            }
            Event::Locale { thread } => self.took_up_the_locale(thread),
            // What the child then does with its variables is seen for itself.
            Event::Query {
                query: SystemQuery::Environment { called_from },
                caller: Some(file),
            } if elf::is_preparing_a_child(&file, called_from) => {}
            Event::Query { query, caller } => {
                if let SystemQuery::CpuCount { thread } = query {
                    self.counting.remove(&thread);
                }
                self.exposure.asked(query, caller.map(|it| Code::of(&it, self.here.layout)))
            }
            Event::Preloaded { process } => {
                self.preloaded = true;
                self.unpreloaded.remove(&process);
            }
            // The sandbox's system is read-only, and a client's may not be.
            Event::WriteAccessCheck { path, thread } => {
                let path = self.resolver.resolve(self.here, &path, true, thread).path;
                self.has_asked_to_write |=
                    is_supplied(self.here.layout, &path) && !self.is_in_outputs_folder(&path);
                if self.is_system(&path) && self.here.files.exists(&path) {
                    self.fail(Reason(format!("it asked whether it may write to {path:?}")));
                }
            }
            Event::Network => self.fail("it used the network".into()),
            Event::Refused(call) => _ = self.refused.insert(call),
            Event::TransientFailure(what) | Event::Unobservable(what) => self.fail(Reason(what)),
        }
        let kept = [
            self.seen.len(),
            self.made.len(),
            self.probes.len(),
            self.cmake.interpreting.len(),
            self.temporary.count(),
            self.refused.len(),
            self.counting.values().map(BTreeSet::len).sum(),
        ];
        if kept.iter().sum::<usize>() + self.interpreters.len() + self.unpreloaded.len() > MAX_PATHS
        {
            self.fail(Reason(format!("it used more than {MAX_PATHS} paths")));
        }
    }

    pub fn fail(&mut self, reason: Reason) {
        self.fault.get_or_insert(reason);
    }

    pub fn note(&mut self, read: Read) {
        if !self.seen.contains_key(&read) {
            self.link.iter_mut().for_each(|link| link.note(&read));
            match self.here.inspect(&read) {
                Ok(found) => drop(self.seen.insert(read, found)),
                Err(reason) => self.fail(reason),
            }
        }
    }

    fn is_system(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_some_and(|place| place.is_system())
    }

    fn is_outside(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_none_or(|place| place.is_outside())
    }

    pub(crate) fn is_in_outputs_folder(&self, path: &Path) -> bool {
        self.here
            .layout
            .place(path)
            .is_some_and(|place| place.is_within(&self.recipe.outputs().folder))
    }

    pub(crate) fn read(&mut self, path: &Path, kind: fn(Place) -> Read) {
        let Some(place) = self.here.layout.place(path) else {
            return self
                .fail(Reason(format!("it read {path:?}, whose name is not UTF-8 or is too long")));
        };
        let outputs = self.recipe.outputs();
        let is_own = outputs.holds(&place)
            || self.recipe.policy().owns_output_folder && place == outputs.folder;
        let read = kind(place);
        if is_own || self.seen.contains_key(&read) || self.is_made(path) {
            return;
        }
        if ["/proc", "/sys", "/dev"].iter().any(|folder| path.starts_with(folder))
            && !path.starts_with("/dev/shm")
            && self.here.files.exists(path)
        {
            return self.fail(Reason(format!("it read {path:?}, which differs from run to run")));
        }
        self.note(read);
    }
}

fn is_supplied(layout: &Layout, path: &Path) -> bool {
    layout.place(path).is_some_and(|place| place.root.is_supplied())
}
