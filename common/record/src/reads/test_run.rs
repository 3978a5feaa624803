//! What counts for a test and not for other units, which get a second run instead.

use std::path::Path;

use shippy_observe::Interaction;
use shippy_unit::{Read, variables};

use super::Recorder;
use super::libtest::Libtest;
use super::programs::{self, Origin};

/// The machine variables that count by what is found through them. A test is keyed on any other's value.
const BY_EFFECT: [&str; 5] = ["CARGO", "HOME", "LD_LIBRARY_PATH", "PATH", "TMPDIR"];
/// glibc's allocator reads this when a thread's heap shrinks.
pub const ALLOCATORS_FILE: &str = "/proc/sys/vm/overcommit_memory";
/// Programs that tell a test its user.
const USER_PROGRAMS: [&str; 3] = ["groups", "id", "whoami"];

#[derive(Default)]
pub struct TestRun {
    pub(super) libtest: Libtest,
    /// Whether the test's own code has asked if one of its streams is a terminal.
    pub asked_for_terminal: bool,
    pub(super) has_signalled: bool,
}

impl TestRun {
    /// Tests crash and end their children on purpose. The kernel, when it lacks memory, sends `SIGKILL`.
    pub(super) fn may_have_sent(&self, signal: i32) -> bool {
        signal != nix::libc::SIGKILL || self.has_signalled
    }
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
        let Some(test) = self.test.as_mut().filter(|_| with == Interaction::Terminal) else {
            return;
        };
        test.asked_for_terminal |= Origin::of_thread(thread, self.context) != Origin::Compiler;
    }

    /// A test may skip itself unless it is root. Shells and many tools ask too, and act the same either way.
    pub(super) fn on_user_query(&mut self, thread: u32) {
        let program =
            self.test.as_ref().and_then(|_| programs::program_of(thread, self.context.files));
        if program.is_some_and(|it| {
            self.origin_of_file(&it) == Origin::Build
                || USER_PROGRAMS.iter().any(|name| it.ends_with(name))
        }) {
            self.note(Read::Superuser);
        }
    }
}
