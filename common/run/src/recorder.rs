//! Sorts a run's events, as they come, into what it read, what it made, and what it should not have done.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shippy_observe::{Access, Event};
use shippy_unit::{Place, Read, Recipe, Root, Rooted, Value, variables};

use crate::harmless::{is_harmless, is_runtime};
use crate::resolve::Resolver;
use crate::{Reason, Surroundings, shell};

/// Real runs stay far below this, and it bounds the observer's memory.
const MOST_PATHS: usize = 200_000;

pub struct Recorder<'a> {
    pub recipe: &'a Recipe,
    pub here: Surroundings<'a>,
    preload: &'a Path,
    resolver: Resolver,
    /// The folders on `PATH`, and each with its links resolved.
    pub search_path: HashMap<PathBuf, PathBuf>,
    pub scratch: Vec<PathBuf>,
    compiler: Option<Compiler>,
    shells: HashSet<u32>,
    /// Each read, as it was when the run first made it.
    pub seen: BTreeMap<Read, (Value, Option<Metadata>)>,
    /// Paths that the run wrote and that are its own.
    pub made: BTreeSet<PathBuf>,
    /// The machine's variables that a macro or a script asked for.
    pub by_effect: BTreeSet<String>,
    pub preloaded: bool,
    /// The first thing that keeps the unit from being stored.
    pub fault: Option<Reason>,
}

/// rustc lists its search folders as it starts. What other units have put there by then is a matter of
/// timing, and the libraries that it goes on to open are keyed one by one.
struct Compiler {
    source: PathBuf,
    /// Until it opens the source, no macro has been loaded, and every call is rustc's own.
    starting: bool,
    library_folders: Vec<Place>,
    native_folders: Vec<PathBuf>,
}

impl Compiler {
    fn of(recipe: &Recipe, here: Surroundings) -> Option<Self> {
        let arguments = recipe.arguments()?;
        let start = here.layout.path(&recipe.directory)?;
        let path = |text: &str| start.join(here.layout.expand(&Rooted(text.into())));
        let real = |text| path(text).canonicalize().unwrap_or_else(|_| path(text));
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
}

impl<'a> Recorder<'a> {
    pub fn new(recipe: &'a Recipe, here: Surroundings<'a>, preload: &'a Path) -> Self {
        let real = |folder: PathBuf| folder.canonicalize().unwrap_or(folder);
        let scratch = ["/tmp", "/var/tmp", "/usr/tmp", "/dev/shm"].map(PathBuf::from).into_iter();
        let chosen = ["TMPDIR", "TMP", "TEMP"]
            .into_iter()
            .filter_map(|name| here.variable(name).map(PathBuf::from));
        Self {
            recipe,
            here,
            preload,
            resolver: Resolver::default(),
            search_path: here.search_path().map(|folder| (folder.clone(), real(folder))).collect(),
            scratch: scratch
                .chain(chosen.filter(|folder| folder.is_absolute()))
                .map(real)
                .collect(),
            compiler: Compiler::of(recipe, here),
            shells: HashSet::new(),
            seen: BTreeMap::new(),
            made: BTreeSet::new(),
            by_effect: BTreeSet::new(),
            preloaded: false,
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
            Event::Variable { name, reader } => match name.to_str() {
                Some(name) if variables::is_harmless_to_tools(name) && self.is_tool(&reader) => {}
                Some(name) if variables::belongs_to_machine(name) && self.is_tool(&reader) => {}
                Some(name) => self.variable(name),
                None => self.fail("it read a variable whose name is not UTF-8".into()),
            },
            Event::Preloaded => self.preloaded = true,
            Event::Network => self.fail("it used the network".into()),
            Event::Unseen(what) => self.fail(what.into()),
        }
        if self.seen.len() + self.made.len() + self.shells.len() > MOST_PATHS {
            self.fail(Reason(format!("it used more than {MOST_PATHS} paths")));
        }
    }

    fn fail(&mut self, reason: Reason) {
        self.fault.get_or_insert(reason);
    }

    pub fn note(&mut self, read: Read) {
        if !self.seen.contains_key(&read) {
            match self.here.inspect(&read) {
                Ok(found) => drop(self.seen.insert(read, found)),
                Err(reason) => self.fail(reason),
            }
        }
    }

    pub fn variable(&mut self, name: &str) {
        if variables::belongs_to_machine(name) {
            self.by_effect.insert(name.into());
        } else if variables::can_be_keyed(name) && !self.recipe.covers_variable(name) {
            self.note(Read::Variable(name.into()));
        }
    }

    /// Whether code from this file is the toolchain's or the system's, and not the build's own.
    fn is_tool(&self, program: &Path) -> bool {
        let (start, rest) = self.here.layout.anchor(program);
        let root = self.here.layout.place(&start).map(|place| place.root);
        program.is_absolute()
            && !rest.as_os_str().is_empty()
            && !root.is_some_and(Root::is_supplied)
    }

    fn arguments(&mut self, arguments: &[OsString], thread: u32) {
        if arguments.iter().any(|it| {
            it.as_bytes().starts_with(b"-")
                && it.as_bytes().ends_with(b"=native")
                && !it.as_bytes().starts_with(b"-L")
        }) || arguments.iter().any(|it| it == "target-cpu=native")
        {
            self.note(Read::Processor);
        }
        let Some((program, rest)) = arguments.split_first() else { return };
        if self.shells.contains(&thread) {
            rest.iter()
                .flat_map(|it| shell::variables_in(it.as_bytes()))
                .for_each(|name| self.shell_variable(&name));
        } else if Path::new(program).ends_with("printenv") {
            rest.iter().filter_map(|name| name.to_str()).for_each(|name| self.variable(name));
        }
    }

    fn shell_variable(&mut self, name: &str) {
        // Scripts name these to reset them, and the shell sets the last three itself.
        if !variables::is_harmless_to_tools(name) && !matches!(name, "PWD" | "SHLVL" | "_") {
            self.variable(name);
        }
    }

    pub fn path(&mut self, given: &Path, access: Access, follow: bool, thread: u32) {
        if let Some(compiler) =
            self.compiler.as_mut().filter(|it| it.starting && access == Access::Read)
        {
            compiler.starting = compiler.source != given;
        }
        if given == self.preload {
            return;
        }
        // A search of `PATH` counts by what it finds, and not by the folders that it tried.
        let on_path =
            given.parent().and_then(|folder| self.search_path.get(folder)).zip(given.file_name());
        let on_path =
            on_path.filter(|_| access != Access::Load).map(|(folder, name)| folder.join(name));
        let found = self.resolver.resolve(
            self.here.layout,
            on_path.as_deref().unwrap_or(given),
            follow,
            thread,
        );
        if is_harmless(&found.path)
            || self.search_path.contains_key(given)
                && access == Access::Look
                && self.is_outside(&found.path)
        {
            return;
        }
        if let Some(path) = &on_path {
            if let Some(name) = path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
                self.note(Read::Program(name));
            }
            let only_looks = matches!(access, Access::Look | Access::Execute);
            if only_looks && self.is_outside(path) && path.symlink_metadata().is_err() {
                return;
            }
        }
        if access == Access::Load
            && (!found.path.is_file() || is_runtime(given) && self.is_system(&found.path))
        {
            return;
        }
        if self.is_compilers_search(&found.path, access) {
            return;
        }
        for folder in &found.left {
            // What lies above a root depends on where the root is.
            match self.here.layout.place(folder) {
                Some(place) if place.path.is_empty() && place.root.is_supplied() => {
                    self.note(Read::Location(place.root))
                }
                _ => self.read(folder, Read::Path),
            }
        }
        found.links.iter().for_each(|link| self.read(link, Read::Path));
        self.access(&found.path, access, thread);
        if access == Access::Execute {
            self.started(given, &found.path, thread);
        }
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
            Access::Read if self.shells.contains(&thread) => {
                self.read(path, Read::Path);
                shell::variables_in_file(path).iter().for_each(|name| self.shell_variable(name));
            }
            _ => self.read(path, Read::Path),
        }
    }

    fn started(&mut self, given: &Path, real: &Path, thread: u32) {
        self.shells.remove(&thread);
        let interpreter = shell::interpreter_of(real).filter(|path| path.is_absolute());
        if let Some(interpreter) = &interpreter {
            self.path(interpreter, Access::Read, true, thread);
        }
        if shell::is_shell(interpreter.as_deref().unwrap_or(given)) {
            self.shells.insert(thread);
        }
    }

    fn is_system(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_some_and(|place| place.is_system())
    }

    fn is_outside(&self, path: &Path) -> bool {
        self.here.layout.place(path).is_none_or(|place| is_outside(&place))
    }

    fn is_in_outputs_folder(&self, path: &Path) -> bool {
        self.here
            .layout
            .place(path)
            .is_some_and(|place| place.is_within(&self.recipe.outputs().folder))
    }

    fn is_compilers_search(&mut self, path: &Path, access: Access) -> bool {
        let (Some(compiler), Some(place)) = (&self.compiler, self.here.layout.place(path)) else {
            return false;
        };
        if compiler.starting {
            let is_searched = compiler.library_folders.contains(&place)
                || compiler.native_folders.iter().any(|it| it == path);
            return matches!(access, Access::Look | Access::List) && is_searched
                || access == Access::List && place.root == Root::Toolchain;
        }
        let Some((stem, ending @ ("rlib" | "rmeta" | "so"))) = place.path.as_str().rsplit_once('.')
        else {
            return false;
        };
        if !place.parent().is_some_and(|folder| compiler.library_folders.contains(&folder))
            || self.recipe.outputs().holds(&place)
        {
            return false;
        }
        // Whether a library also exists in the other form can decide how it is linked.
        if access == Access::Read && ending != "rmeta" {
            let other = format!("{stem}.{}", if ending == "so" { "rlib" } else { "so" });
            if let Ok(path) = other.parse() {
                self.note(Read::Path(Place { root: place.root, path }));
            }
        }
        access == Access::Look
    }

    fn is_made(&self, path: &Path) -> bool {
        !self.made.is_empty() && path.ancestors().any(|folder| self.made.contains(folder))
    }

    fn read(&mut self, path: &Path, kind: fn(Place) -> Read) {
        let Some(place) = self.here.layout.place(path) else {
            return self
                .fail(Reason(format!("it read {path:?}, whose name is not UTF-8 or is too long")));
        };
        let outputs = self.recipe.outputs();
        let is_own = outputs.holds(&place) || outputs.stem.is_none() && place == outputs.folder;
        let read = kind(place);
        if is_own || self.seen.contains_key(&read) || is_harmless(path) || self.is_made(path) {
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

    /// A refused write counts as well: in the sandbox it would fail where a client's succeeds.
    fn write(&mut self, path: &Path) {
        self.resolver.forget(path);
        let (place, outputs) = (self.here.layout.place(path), self.recipe.outputs());
        let is_output =
            place.as_ref().is_some_and(|place| outputs.holds(place) || *place == outputs.folder);
        if is_output && outputs.stem.is_none() || self.is_made(path) {
            return;
        }
        let in_scratch = self.is_in_outputs_folder(path)
            || self.is_outside(path) && self.scratch.iter().any(|folder| path.starts_with(folder));
        if is_output || in_scratch && path.symlink_metadata().is_err() {
            self.made.insert(path.into());
            place.and_then(|place| self.seen.remove(&Read::Path(place)));
        } else {
            self.fail(Reason(format!("it wrote to {path:?}, outside its outputs")));
        }
    }
}

/// Whether a place belongs neither to the build nor to the operating system.
pub fn is_outside(place: &Place) -> bool {
    matches!(place.root, Root::Home | Root::Machine) && !place.is_system()
}
