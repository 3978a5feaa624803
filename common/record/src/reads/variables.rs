//! How the variables that a run reads count.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use shippy_unit::{Read, Root, Value, variables};

use super::Recorder;
use super::programs::Code;
use shippy_inputs::Reason;
use shippy_system::runtime;

/// Nothing else in a key shows what these name, so they count by value when the build's own code reads them.
const BY_VALUE: [&str; 3] = ["RUSTC_WORKSPACE_WRAPPER", "RUSTDOC", "_"];
/// make takes options and files from these, which no makefile need name.
pub const OF_MAKE: [&str; 5] = ["GNUMAKEFLAGS", "MAKEFILES", "MAKEFLAGS", "MFLAGS", "VPATH"];
/// The C library reads these by a `getenv` that cannot be replaced.
const READ_UNSEEN: [&str; 2] = ["GCONV_PATH", "POSIXLY_CORRECT"];

impl Recorder<'_> {
    /// `reader` is the file whose code called `getenv`.
    pub(crate) fn asked_for(&mut self, name: &str, reader: &Path, thread: u32) {
        let is_own = self.is_own(reader);
        if is_own && name.starts_with("LD_PRELOAD") {
            return self.fail(Reason(format!("it read {name:?}, which observing changes")));
        }
        let is_ignored = !is_own
            && !self.users_preloads.has(reader)
            && (variables::belongs_to_machine(name)
                || name == "PWD" && self.cmake.is_starting(thread, self.here.files)
                || variables::only_steers_a_compiler(name)
                    && Code::of_thread(thread, self.here) == Code::Compiler);
        if is_ignored {
            return;
        }
        let names_a_root = || {
            let value = self.here.value(&Read::Variable(name.into()));
            matches!(value, Ok(Value::Text(text)) if text.names_a_root())
        };
        if is_own && (variables::belongs_to_machine(name) || names_a_root()) {
            self.exposure.require_second_run();
        }
        // Scripts search `PATH` for tools, which counts by what they find. A macro has no such habit.
        if is_own && name == "PATH" && !self.recipe.policy().searches_path {
            self.note(Read::Variable(name.into()));
        }
        self.variable(name);
    }

    pub(crate) fn variable(&mut self, name: &str) {
        if variables::belongs_to_machine(name) {
            self.by_effect.insert(name.into());
            // With no value to look for in the outputs, nothing shows that one would not end up there.
            let is_unset = matches!(name, "HOME" | "TMPDIR") && self.here.variable(name).is_none();
            if is_unset || BY_VALUE.contains(&name) {
                self.note(Read::Variable(name.into()));
            }
        } else if variables::can_be_keyed(name) && !self.recipe.covers_variable(name) {
            self.note(Read::Variable(name.into()));
        }
    }

    /// A compiler's locale decides only the language of its messages, which a second run compares.
    pub(crate) fn took_up_the_locale(&mut self, thread: u32) {
        if Code::of_thread(thread, self.here) != Code::Compiler {
            variables::OF_THE_LOCALE.iter().for_each(|name| self.variable(name));
        }
    }

    /// Whether code from this file is the build's own, and not the toolchain's or the system's.
    pub(crate) fn is_own(&self, program: &Path) -> bool {
        let (start, rest) = self.here.layout.anchor(program);
        let root = self.here.layout.place(&start).map(|place| place.root);
        !program.is_absolute() || rest.as_os_str().is_empty() || root.is_some_and(Root::is_supplied)
    }

    pub(crate) fn note_c_release(&mut self) {
        if std::mem::take(&mut self.has_asked_release) {
            match runtime::this_release() {
                Some(release) => self.note(Read::Runtime(release)),
                None => self.fail("it asked for the C library's release, which is unknown".into()),
            }
        }
    }

    pub(crate) fn arguments(&mut self, arguments: &[OsString], thread: u32) {
        let arguments = arguments.iter().skip(1).map(|it| it.as_bytes());
        let asks_the_processor = |it: &[u8]| {
            ["arch", "cpu", "tune"]
                .iter()
                .any(|what| it.ends_with(format!("{what}=native").as_bytes()))
        };
        if arguments.clone().filter(|it| it.ends_with(b"=native")).any(asks_the_processor) {
            self.note(Read::Processor);
        }
        // A second run reaches the toolchain through a link, and rustc answers with where that leads.
        let asks_for_the_toolchain = |it: &[u8]| {
            let it = it.strip_prefix(b"--print=").unwrap_or(it);
            it == b"sysroot" || it == b"target-libdir"
        };
        if arguments.clone().any(asks_for_the_toolchain) {
            self.note(Read::Location(Root::Toolchain));
        }
        if let Some(&language) = self.interpreters.get(&thread) {
            self.interpreted_variables(arguments.flat_map(|it| language.variables_in(it)));
        }
    }

    pub(crate) fn interpreted_variables(&mut self, names: impl IntoIterator<Item = String>) {
        // A shell sets these itself.
        let counts = |name: &String| !matches!(name.as_str(), "OLDPWD" | "PWD" | "SHLVL" | "_");
        names.into_iter().filter(counts).for_each(|name| self.variable(&name));
    }

    /// For a run that needs a second one: what it can have read with no call that shows it.
    pub(crate) fn note_unseen_variables(&mut self) {
        READ_UNSEEN.iter().for_each(|name| self.variable(name));
        self.drop_implied_folders();
        // The second run must find these files too, so it cannot be given another home.
        if self.seen.iter().any(|(read, (value, _))| {
            read.place().is_some_and(|it| it.root == Root::Home) && *value != Value::Absent
        }) {
            self.note(Read::Variable("HOME".into()));
        }
        // Hardly any macro walks the environment, so keying all of it costs real crates no hit.
        // Scripts often do, for their features or to start a C compiler.
        if self.exposure.has_walked && self.recipe.policy().runs_compiler {
            self.note(Read::Environment);
        }
        let (texts, can_walk) = (std::mem::take(&mut self.texts), self.exposure.can_walk);
        for place in texts.into_iter().filter(|_| can_walk) {
            let file = self.here.layout.path(&place).unwrap_or_default();
            self.here.variables_named_in(&file).into_iter().for_each(|it| self.variable(it));
            self.note(Read::Names(place));
        }
    }
}
