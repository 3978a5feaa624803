//! Sorts a run's events, as they come, into what it read, what it made, and what it should not have done.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use shippy_observe::{Access, Circumstance, Event};
use shippy_unit::{FileName, Place, Read, Recipe, Root, Value};

use crate::cmake::CMake;
use crate::crate_search::CrateSearch;
use crate::curiosity::Curiosity;
use crate::harmless::{harmless_up_to, is_for_counting_processors, may_be_looked_for};
use crate::interpreters::{Language, interpreter_of};
use crate::link::Link;
use crate::preloads::UsersPreloads;
use crate::programs::{self, Code};
use crate::resolve::Resolver;
use crate::runtime::is_runtime;
use crate::temporary::TemporaryFolders;
use crate::{Layout, Reason, Surroundings, elf};

/// Real runs stay far below this, and it bounds the observer's memory.
const MOST_PATHS: usize = 200_000;

pub struct Recorder<'a> {
    pub recipe: &'a Recipe,
    pub here: Surroundings<'a>,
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
    pub curiosity: Curiosity,
    /// The threads that are interpreters.
    pub interpreters: HashMap<u32, Language>,
    /// Each read, as it was when the run first made it.
    pub seen: BTreeMap<Read, (Value, Option<Metadata>)>,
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
    pub fn new(recipe: &'a Recipe, here: Surroundings<'a>, preload: &'a Path) -> Self {
        let real = |folder: PathBuf| folder.canonicalize().unwrap_or(folder);
        Self {
            recipe,
            here,
            preload,
            resolver: Resolver::default(),
            search_path: here
                .folders_in("PATH")
                .map(|folder| (folder.clone(), real(folder)))
                .collect(),
            loaders_path: here.folders_in("LD_LIBRARY_PATH").collect(),
            temporary: TemporaryFolders::of(recipe, here),
            users_preloads: UsersPreloads::of(here),
            compiler: CrateSearch::of(recipe, here.layout),
            cmake: CMake::default(),
            link: Link::of(recipe, here.layout),
            curiosity: Curiosity::of(recipe, here.layout),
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
            Event::CRelease { reader } => {
                self.note_c_release();
                self.has_asked_release = self.is_own(&reader);
            }
            Event::Locale { thread } => self.took_up_the_locale(thread),
            // What the child then does with its variables is seen for itself.
            Event::Asked {
                about: Circumstance::Environment { called_from },
                asker: Some(file),
            } if elf::is_preparing_a_child(&file, called_from) => {}
            Event::Asked { about, asker } => {
                if let Circumstance::Processors { thread } = about {
                    self.counting.remove(&thread);
                }
                self.curiosity.asked(about, asker.map(|it| Code::of(&it, self.here.layout)))
            }
            Event::Preloaded { process } => {
                self.preloaded = true;
                self.unpreloaded.remove(&process);
            }
            // The sandbox's system is read-only, and a client's may not be.
            Event::AsksToWrite { path, thread } => {
                let path = self.resolver.resolve(self.here.layout, &path, true, thread).path;
                self.has_asked_to_write |=
                    is_supplied(self.here.layout, &path) && !self.is_in_outputs_folder(&path);
                if self.is_system(&path) && path.exists() {
                    self.fail(Reason(format!("it asked whether it may write to {path:?}")));
                }
            }
            Event::Network => self.fail("it used the network".into()),
            Event::Refused(call) => _ = self.refused.insert(call),
            Event::Trouble(what) | Event::Unseen(what) => self.fail(Reason(what)),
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
        if kept.iter().sum::<usize>() + self.interpreters.len() + self.unpreloaded.len()
            > MOST_PATHS
        {
            self.fail(Reason(format!("it used more than {MOST_PATHS} paths")));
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

    /// Whose code a waiting thread may be running.
    fn code_of(&self, thread: u32) -> Code {
        match Code::of_thread(thread, self.here.layout) {
            Code::Compiler if self.curiosity.has_a_macro_at_work() => Code::Own,
            code => code,
        }
    }

    fn is_harmless(&self, given: &Path, real: &Path, access: Access, thread: u32) -> bool {
        // A tool that is told to read such a file is doing so for the script.
        let was_told = || programs::arguments_of(thread).iter().any(|it| Path::new(it) == given);
        if self.cmake.reads_unasked(real, thread) {
            return true;
        }
        let Some(most) = harmless_up_to(real, thread) else {
            return access == Access::Look
                && ["/dev", "/proc", "/sys"].map(Path::new).contains(&real);
        };
        let is_a_test = access == Access::Look
            && !(may_be_looked_for(given) || given.starts_with("/proc/self"));
        if access == Access::Load || most == Code::Own && !is_a_test {
            return true;
        }
        // A shell looks at a path because its script says so.
        let is_a_shell = || programs::is_a_shell(thread);
        match self.code_of(thread) {
            Code::Compiler => true,
            Code::Own => false,
            Code::Tool => Code::Tool <= most && !was_told() && !(is_a_test && is_a_shell()),
        }
    }

    pub fn path(&mut self, given: &Path, access: Access, follow: bool, thread: u32) {
        // gcc and shells check whether `PWD` is still the working directory, and bash that `OLDPWD` exists.
        let is_named_by = |name| self.here.variable(name) == Some(given.as_os_str());
        let is_shells_last_folder = || {
            is_named_by("OLDPWD")
                && self.interpreters.contains_key(&thread)
                && self.is_outside(given)
        };
        let is_cmakes_way_to_pwd = || {
            self.here.variable("PWD").is_some_and(|pwd| Path::new(pwd).starts_with(given))
                && self.is_outside(given)
                && self.cmake.is_starting(thread)
        };
        if given == self.preload
            || access == Access::Look
                && (is_named_by("PWD") || is_shells_last_folder() || is_cmakes_way_to_pwd())
        {
            return;
        }
        self.has_asked_release &= access != Access::Execute;
        let on_path =
            given.parent().and_then(|folder| self.search_path.get(folder)).zip(given.file_name());
        let on_path =
            on_path.filter(|_| access != Access::Load).map(|(folder, name)| folder.join(name));
        let mut found = self.resolver.resolve(
            self.here.layout,
            on_path.as_deref().unwrap_or(given),
            follow,
            thread,
        );
        if access == Access::Look && self.temporary.is_on_the_way(&found.path, self.here.layout) {
            return;
        }
        self.temporary.set_the_way_aside(&mut found, self.here.layout);
        let is_harmless = self.is_harmless(given, &found.path, access, thread);
        // `realpath` does this. A second run reaches the toolchain through a link, and would find the same.
        if access == Access::Look
            && !follow
            && self.here.layout.real(Root::Toolchain) == Some(&found.path)
            && Code::of_thread(thread, self.here.layout) != Code::Compiler
        {
            self.note(Read::Location(Root::Toolchain));
        }
        // Whether such a read is part of counting the processors shows only in what the thread does next.
        if !is_harmless && is_for_counting_processors(&found.path) {
            self.counting.entry(thread).or_default().insert(found.path);
            return;
        }
        self.note_what_counted_no_processors(Some(thread));
        if access == Access::Look && found.path.exists() && self.code_of(thread) != Code::Compiler {
            let place = self.here.layout.place(&found.path).filter(|it| it.root == Root::Source);
            let is_temporary = self.is_made(&found.path) || self.temporary.is_one(&found.path);
            self.looked_at.extend(place.filter(|it| !it.path.is_empty() && !is_temporary));
        }
        self.cmake.follow(given, access, thread);
        self.curiosity.follow(&found.path, access, self.here.layout);
        if let Some(link) = self.link.as_mut().filter(|_| !is_harmless) {
            link.follow(given, &found.path, access, self.here.layout);
        }
        if access == Access::Load {
            self.note_if_preloaded(given, &found.path);
        }
        let is_a_folder_on_path = || {
            access == Access::Look
                && self.search_path.contains_key(given)
                && self.is_outside(&found.path)
        };
        let is_ignored = is_harmless
            || is_a_folder_on_path()
            || on_path.is_some_and(|path| !self.note_program_search(&path, access))
            || access == Access::Load && !self.note_library_search(given, &found.path)
            || !self.note_compilers_search(given, &found.path, access);
        // Wherever a client's link leads, another machine may have something else in its place.
        let layout = self.here.layout;
        let counts = |path: &&PathBuf| {
            is_supplied(layout, path) || !is_ignored && harmless_up_to(path, thread).is_none()
        };
        for folder in found.left.iter().filter(counts) {
            self.note_climb_from(folder);
        }
        found.links.iter().filter(counts).for_each(|link| self.read(link, Read::Path));
        if is_ignored {
            return;
        }
        self.access(&found.path, access, thread);
        if access == Access::Execute {
            self.started(given, &found.path, thread);
        }
    }

    pub(crate) fn note_climb_from(&mut self, folder: &Path) {
        // What lies above a root depends on where the root is.
        match self.here.layout.place(folder) {
            Some(place) if place.path.is_empty() && place.root.is_supplied() => {
                self.note(Read::Location(place.root))
            }
            _ => self.read(folder, Read::Path),
        }
    }

    /// For one thread that has gone on to something else, or for all.
    pub fn note_what_counted_no_processors(&mut self, thread: Option<u32>) {
        let read = self.counting.extract_if(|it, _| thread.is_none_or(|thread| thread == *it));
        Vec::from_iter(read.flat_map(|(_, paths)| paths))
            .iter()
            .for_each(|it| self.read(it, Read::Path));
    }

    /// A search of `PATH` counts by what it finds, and not by the folders that it tried. Says whether
    /// the path itself counts too, as do the next two.
    fn note_program_search(&mut self, path: &Path, access: Access) -> bool {
        name_of(path).into_iter().for_each(|name| self.note(Read::Program(name)));
        !(matches!(access, Access::Look | Access::Execute)
            && self.is_outside(path)
            && path.symlink_metadata().is_err())
    }

    fn note_library_search(&mut self, given: &Path, real: &Path) -> bool {
        let name =
            name_of(given).filter(|name| name.as_str().contains(".so") && !is_runtime(given));
        let is_sought_by_path =
            is_supplied(self.here.layout, real) && !self.is_on_loaders_path(given);
        let Some(name) = name else {
            return is_sought_by_path || real.is_file() && !self.is_system(real);
        };
        let is_built = self
            .here
            .layout
            .place(real)
            .is_some_and(|place| matches!(place.root, Root::Target | Root::Toolchain));
        if !is_built {
            self.note(Read::Library(name));
        }
        is_sought_by_path || real.is_file() || self.is_system(real)
    }

    /// Whether the loader tried this for `LD_LIBRARY_PATH`, which `Read::Library` stands for. It also
    /// tries subfolders that are named for the processor, and never exist.
    fn is_on_loaders_path(&self, given: &Path) -> bool {
        given.ancestors().filter(|it| self.loaders_path.contains(*it)).any(|folder| {
            let first = given.strip_prefix(folder).map(|rest| rest.iter().next());
            first.is_ok_and(|first| first.is_none_or(|first| !folder.join(first).is_dir()))
        })
    }

    fn note_compilers_search(&mut self, given: &Path, real: &Path, access: Access) -> bool {
        let (Some(search), Some(place)) = (&mut self.compiler, self.here.layout.place(real)) else {
            return true;
        };
        let counts = search.counts(given, real, &place, access);
        if let Some(other) =
            search.other_form(&place, access).filter(|it| !self.recipe.outputs().holds(it))
        {
            self.note(Read::Path(other));
        }
        counts
    }

    fn access(&mut self, path: &Path, access: Access, thread: u32) {
        let exists = || path.symlink_metadata().is_ok();
        match access {
            Access::List => self.read(path, Read::Listing),
            Access::Connect if exists() => {
                self.fail(Reason(format!("it talked to the server at {path:?}")))
            }
            Access::MakeFolder if exists() => self.read(path, Read::Path),
            Access::Remove if !exists() && !self.is_in_outputs_folder(path) => {
                self.read(path, Read::Path)
            }
            Access::Write | Access::MakeFolder | Access::Remove => self.write(path),
            Access::Look if self.may_stay_unopened(path) => self.read(path, Read::Status),
            _ => self.read(path, Read::Path),
        }
        if matches!(access, Access::Read | Access::Load | Access::Execute) {
            self.note_text(path, access, thread);
        }
        let runs = access == Access::Execute || access == Access::Load && path.is_file();
        if runs
            && Code::of(path, self.here.layout) == Code::Own
            && elf::reads_the_clock_unseen(path)
        {
            self.fail(Reason(format!("{path:?} can read the clock where that cannot be observed")));
        }
        if matches!(access, Access::Read | Access::Write) && self.recipe.outputs().stem.is_none() {
            self.note_probe(path, access, thread);
        }
        // An interpreter's own library names many variables and uses few.
        if let Some(&language) = self.interpreters.get(&thread).filter(|_| access == Access::Read)
            && (language == Language::Shell || !self.is_system(path))
        {
            self.interpreted_variables(language.variables_in_file(path));
        }
    }

    /// Whether a look at this path shows all that counts of it. What other units made is on the box already.
    fn may_stay_unopened(&self, path: &Path) -> bool {
        let root = self.here.layout.place(path).map(|place| place.root);
        root.is_some_and(|root| root.is_supplied() && root != Root::Target)
            && !path.symlink_metadata().is_ok_and(|it| it.is_dir() || it.is_symlink())
    }

    fn note_text(&mut self, path: &Path, access: Access, thread: u32) {
        let place = self.here.layout.place(path);
        let Some(place) = place.filter(|it| it.root != Root::Toolchain && !it.is_system()) else {
            return;
        };
        let is_library = matches!(place.path.name().rsplit_once('.'), Some((_, "a" | "o")));
        if is_library
            || !matches!(self.seen.get(&Read::Path(place.clone())), Some((Value::File(_), _)))
        {
            return;
        }
        if access != Access::Read || Code::of_thread(thread, self.here.layout) != Code::Compiler {
            self.texts.insert(place);
        }
    }

    fn note_probe(&mut self, path: &Path, access: Access, thread: u32) {
        if self.is_in_outputs_folder(path)
            && (access == Access::Write || self.probes.contains(path))
        {
            match (programs::is_a_probe(thread, self.here.layout), access) {
                (true, Access::Write) => _ = self.probes.insert(path.into()),
                (true, _) => {}
                (false, _) => _ = self.probes.remove(path),
            }
        }
    }

    fn started(&mut self, given: &Path, real: &Path, thread: u32) {
        let can_start =
            real.metadata().is_ok_and(|it| it.is_file() && crate::memo::is_executable(&it));
        let is_a_child = thread != std::process::id();
        if can_start && is_a_child && Code::of(real, self.here.layout) != Code::Compiler {
            self.unpreloaded.insert(thread, real.into());
        }
        if can_start && real.file_name().is_some_and(|name| name == "make" || name == "gmake") {
            crate::variables::OF_MAKE.iter().for_each(|name| self.variable(name));
        }
        self.interpreters.remove(&thread);
        let interpreter = interpreter_of(real).filter(|path| path.is_absolute());
        if let Some(interpreter) = &interpreter {
            self.path(interpreter, Access::Read, true, thread);
        }
        self.interpreters.extend(
            Language::of(interpreter.as_deref().unwrap_or(given))
                .map(|language| (thread, language)),
        );
    }

    fn is_system(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_some_and(|place| place.is_system())
    }

    fn is_outside(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_none_or(|place| is_outside(&place))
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
        let is_own = outputs.holds(&place) || outputs.stem.is_none() && place == outputs.folder;
        let read = kind(place);
        if is_own || self.seen.contains_key(&read) || self.is_made(path) {
            return;
        }
        if ["/proc", "/sys", "/dev"].iter().any(|folder| path.starts_with(folder))
            && !path.starts_with("/dev/shm")
            && path.exists()
        {
            return self.fail(Reason(format!("it read {path:?}, which differs from run to run")));
        }
        self.note(read);
    }
}

/// Whether a place belongs neither to the build nor to the operating system.
pub fn is_outside(place: &Place) -> bool {
    matches!(place.root, Root::Home | Root::Machine) && !place.is_system()
}

fn is_supplied(layout: &Layout, path: &Path) -> bool {
    layout.place(path).is_some_and(|place| place.root.is_supplied())
}

fn name_of(path: &Path) -> Option<FileName> {
    path.file_name()?.to_str()?.parse().ok()
}
