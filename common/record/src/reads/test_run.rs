//! What counts for a test and not for other units, which get a second run instead.

use std::collections::BTreeSet;
use std::path::Path;

use memchr::memmem;
use shippy_observe::Interaction;
use shippy_unit::{Read, Surrounding, Value, variables};

use super::Recorder;
use super::libtest::Libtest;
use super::programs::{self, Origin};

/// The machine variables that count by what is found through them. A test is keyed on any other's value.
const BY_EFFECT: [&str; 5] = ["CARGO", "HOME", "LD_LIBRARY_PATH", "PATH", "TMPDIR"];
/// glibc's allocator reads this when a thread's heap shrinks.
pub const ALLOCATORS_FILE: &str = "/proc/sys/vm/overcommit_memory";
/// Programs that tell a test its user or its host.
const IDENTITY_PROGRAMS: [&str; 5] = ["groups", "hostname", "id", "uname", "whoami"];
/// A shell takes options and files from these as it starts.
const SHELL_VARIABLES: [&str; 4] = ["BASHOPTS", "BASH_ENV", "ENV", "SHELLOPTS"];
const RUN_TIME_READS: [&str; 2] = ["env::var(", "env::var_os("];
/// The C library reads this through an internal `getenv`, which cannot be interposed.
const TIME_ZONE_VARIABLE: &str = "TZ";

#[derive(Default)]
pub struct TestRun {
    pub(super) libtest: Libtest,
    /// Which of its streams' properties the test has used: [`Surrounding::Input`] or [`Surrounding::Terminal`].
    pub used_streams: BTreeSet<Surrounding>,
    /// The variables that a compiler read, and that count only if `env!` asked for them.
    pub(super) compilers_variables: BTreeSet<String>,
    pub(super) has_shell: bool,
    pub(super) has_signalled: bool,
}

impl TestRun {
    /// Tests crash and end their children on purpose. The kernel, when it lacks memory, sends `SIGKILL`.
    pub(super) fn may_have_sent(&self, signal: i32) -> bool {
        signal != nix::libc::SIGKILL || self.has_signalled
    }
}

/// Whether a source may give this variable's name to `env!`. Many search `PATH` at run time, and keying its value
/// would keep their passes on the machine.
fn may_embed(source: &[u8], name: &str) -> bool {
    let is_call = |before: &[u8]| {
        BY_EFFECT.contains(&name) && RUN_TIME_READS.iter().any(|it| before.ends_with(it.as_bytes()))
    };
    memmem::find_iter(source, &format!("\"{name}\"")).any(|at| !is_call(&source[..at]))
}

impl Recorder<'_> {
    /// Like [`Origin::of`]. A program that a test has made, as rustdoc does, is the build's code too.
    pub(super) fn origin_of_file(&self, file: &Path) -> Origin {
        match self.test.is_some() && self.is_created(file) {
            true => Origin::Build,
            false => Origin::of(file, self.context.layout),
        }
    }

    /// For a variable that a test's own code has read.
    pub(super) fn note_test_variable(&mut self, name: &str) {
        if self.test.is_some()
            && variables::is_machine_specific(name)
            && (!BY_EFFECT.contains(&name) || self.context.variable(name).is_none())
        {
            self.note(Read::Variable(name.into()));
        }
    }

    pub(super) fn on_interaction(&mut self, with: Interaction, thread: u32) {
        let used = match with {
            Interaction::Input => Some(Surrounding::Input),
            // A compiler only chooses the colours of its messages.
            Interaction::Terminal => Some(Surrounding::Terminal)
                .filter(|_| Origin::of_thread(thread, self.context) != Origin::Compiler),
            Interaction::Seccomp | Interaction::Tracing => None,
        };
        self.test.iter_mut().for_each(|test| test.used_streams.extend(used));
    }

    /// A test may skip itself for its user or its host. Shells and many tools ask too, and act the same either
    /// way. So does an older dynamic loader, before the preloaded library is there.
    pub(super) fn on_identity_query(&mut self, what: Surrounding, thread: u32) {
        let has_started = self.preloaded && !self.awaiting_preload.contains_key(&thread);
        let program = (self.test.is_some() && has_started)
            .then(|| programs::program_of(thread, self.context.files));
        if program.flatten().is_some_and(|it| {
            self.origin_of_file(&it) == Origin::Build
                || IDENTITY_PROGRAMS.iter().any(|name| it.ends_with(name))
        }) {
            self.note(Read::Surrounding(what));
        }
    }

    /// Whether it has listed a folder on `PATH`, or looked deeper than a search for a program does. No read but
    /// the variable's value says what it would find with other folders there.
    fn has_looked_below_path(&self) -> bool {
        let folders = Vec::from_iter(self.search_path.values());
        self.reads.keys().any(|read| {
            let path = read.place().and_then(|it| self.context.layout.path(it)).unwrap_or_default();
            let searched = if matches!(read, Read::Listing(_)) { 0 } else { 2 };
            path.ancestors().skip(searched).any(|above| folders.iter().any(|it| *it == above))
        })
    }

    /// Whether it has sought one name beside several folders on `PATH`, as in `../share`. Linkers do that in the
    /// system's folders by themselves, so one must be elsewhere.
    fn has_looked_beside_path(&self) -> bool {
        let prefixes = BTreeSet::from_iter(self.search_path.values().filter_map(|it| it.parent()));
        let places = self.reads.keys().filter_map(Read::place);
        let paths = BTreeSet::from_iter(places.filter_map(|it| self.context.layout.path(it)));
        paths.iter().filter(|it| self.is_outside(it)).any(|path| {
            prefixes.iter().any(|own| {
                let Ok(name) = path.strip_prefix(own) else { return false };
                prefixes.iter().any(|other| other != own && paths.contains(&other.join(name)))
            })
        })
    }

    /// Keys what a test that has ended may have used without an observable call.
    pub(crate) fn note_unobserved_by_test(&mut self) {
        let Some(TestRun { compilers_variables, has_shell, .. }) = &self.test else { return };
        // Doc tests leave no dep-info that would name them.
        let sources = self.reads.keys().filter_map(Read::place).filter(|it| {
            it.root.is_supplied()
                && matches!(it.path.name().rsplit_once('.'), Some((_, "rs" | "md")))
        });
        let mut named = BTreeSet::new();
        for path in sources
            .filter(|_| !compilers_variables.is_empty())
            .filter_map(|it| self.context.layout.path(it))
        {
            let text = self.context.files.searched_text(&path);
            named.extend(compilers_variables.iter().filter(|it| may_embed(&text, it)).cloned());
        }
        // A dependency's macro can ask too, and no search of a library could find so short a name.
        named.extend(compilers_variables.get("CI").cloned());
        let of_shells = SHELL_VARIABLES.into_iter().filter(|_| *has_shell);
        named.extend(of_shells.chain([TIME_ZONE_VARIABLE]).map(String::from));
        named.into_iter().for_each(|name| self.note(Read::Variable(name)));
        // `mkdir -p` finds a path missing before it makes the folders above.
        let (layout, created) = (self.context.layout, &self.created);
        self.reads.retain(|read, (value, _)| {
            let missing =
                read.place().filter(|_| *value == Value::Absent).and_then(|it| layout.path(it));
            !missing.is_some_and(|path| path.ancestors().any(|it| created.contains(it)))
        });
        if self.machine_variables.contains("PATH")
            && (self.has_looked_below_path() || self.has_looked_beside_path())
        {
            self.note(Read::Variable("PATH".into()));
        }
        if !self.created.is_empty() {
            self.note(Read::Surrounding(Surrounding::Umask));
        }
        self.note_unobserved_variables();
    }
}
