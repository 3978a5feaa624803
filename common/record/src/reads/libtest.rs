//! What Rust's test harness asks before it runs any test, to choose its colours. None of that is keyed, so a
//! pass in CI also serves a user at a terminal.

use std::collections::HashMap;
use std::path::Path;

use memchr::memmem;
use shippy_inputs::FileView;
use shippy_observe::{Event, Interaction};

use super::programs;

/// libtest reads this unless it is told not to capture, and only then asks whether it has a terminal.
const CAPTURE_VARIABLE: &str = "RUST_TEST_NOCAPTURE";
/// It reads some of these, in this order, to find the terminal's description.
const TERMINAL_VARIABLES: [&str; 5] = ["TERM", "TERMINFO", "TERMINFO_DIRS", "HOME", "MSYSCON"];

#[derive(Default)]
struct Thread {
    may_ask_for_terminal: bool,
    /// The variables that its search may still read. `None` until that has begun.
    search: Option<&'static [&'static str]>,
    is_searching: bool,
}

#[derive(Default)]
pub struct Libtest(HashMap<u32, Thread>);

/// libtest searches on the main thread of a program that contains it.
fn is_harness(thread: u32, files: &dyn FileView) -> bool {
    let status = files.read_start(format!("/proc/{thread}/status").as_ref(), u64::MAX);
    let has_libtest = |program: &Path| {
        memmem::find(&files.searched_text(program), CAPTURE_VARIABLE.as_bytes()).is_some()
    };
    memmem::find(&status, format!("\nTgid:\t{thread}\n").as_bytes()).is_some()
        && (is_rustdoc(thread, files)
            || programs::program_of(thread, files).is_some_and(|it| has_libtest(&it)))
}

fn is_rustdoc(thread: u32, files: &dyn FileView) -> bool {
    programs::program_of(thread, files).is_some_and(|it| it.ends_with("bin/rustdoc"))
}

impl Libtest {
    /// The number of stored entries, for the recorder's memory limit.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether this event is one of libtest's own questions.
    pub fn has_asked(&mut self, event: &Event, files: &dyn FileView) -> bool {
        match event {
            Event::Variable { name, thread, .. } if name == CAPTURE_VARIABLE => {
                self.0.entry(*thread).or_default().may_ask_for_terminal = true;
                false
            }
            Event::Variable { name, thread, .. } if name == TERMINAL_VARIABLES[0] => {
                let state = self.0.entry(*thread).or_default();
                // No test runs in rustdoc, which has other reasons to read the variable first.
                state.is_searching = (state.search.is_none() || is_rustdoc(*thread, files))
                    && is_harness(*thread, files);
                state.search = Some(&TERMINAL_VARIABLES[1..]);
                state.is_searching
            }
            Event::Variable { name, thread, .. } => self.0.get_mut(thread).is_some_and(|state| {
                let left = state.search.unwrap_or_default();
                let at = left.iter().position(|it| name == it);
                state.search = at.map(|at| &left[at + 1..]).or(state.search);
                state.is_searching &= at.is_some();
                state.is_searching
            }),
            Event::Path { path, thread, .. } => self.0.get_mut(thread).is_some_and(|state| {
                state.is_searching &= path.iter().any(|it| it == "terminfo" || it == ".terminfo");
                state.is_searching
            }),
            Event::Interaction { with: Interaction::Terminal, thread } => {
                self.0.get_mut(thread).is_some_and(|state| {
                    state.is_searching = false;
                    std::mem::take(&mut state.may_ask_for_terminal)
                })
            }
            _ => false,
        }
    }
}
