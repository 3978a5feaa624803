//! Decides which of the variables that a run reads are keyed.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use shippy_inputs::Uncacheable;
use shippy_system::runtime;
use shippy_unit::{Read, Root, UnitKind, Value, variables};

use super::Recorder;
use super::programs::Origin;

/// Machine variables that are keyed by value when read, since nothing else in a key shows their effect.
const BY_VALUE: [&str; 3] = ["RUSTC_WORKSPACE_WRAPPER", "RUSTDOC", "_"];
/// make takes options and files from these, even if no makefile names them.
pub const MAKE_VARIABLES: [&str; 5] = ["GNUMAKEFLAGS", "MAKEFILES", "MAKEFLAGS", "MFLAGS", "VPATH"];
/// libc reads these through an internal `getenv`, which cannot be interposed.
const READ_BY_LIBC: [&str; 2] = ["GCONV_PATH", "POSIXLY_CORRECT"];

impl Recorder<'_> {
    /// `reader` is the file whose code called `getenv`.
    pub(crate) fn on_getenv(&mut self, name: &str, reader: &Path, thread: u32) {
        let is_own = self.is_build_code(reader);
        if is_own && name.starts_with("LD_PRELOAD") {
            return self.fail(Uncacheable(format!("it read {name:?}, which observing changes")));
        }
        if !is_own {
            self.note_rustdocs_variable(name);
        }
        let is_ignored = !is_own
            && !self.user_preloads.has(reader)
            && (variables::is_machine_specific(name)
                || name == "PWD" && self.cmake.is_starting(thread, self.context.files)
                || variables::is_ignored_for_compilers(name)
                    && Origin::of_thread(thread, self.context) == Origin::Compiler);
        if is_ignored {
            if let Some(test) = &mut self.test
                && Origin::of_thread(thread, self.context) == Origin::Compiler
            {
                test.compilers_variables.insert(name.into());
            }
            return;
        }
        if is_own {
            self.note_test_variable(name);
        }
        let contains_root = || {
            let value = self.context.value(&Read::Variable(name.into()));
            matches!(value, Ok(Value::Text(text)) if text.contains_root())
        };
        if is_own && (variables::is_machine_specific(name) || contains_root()) {
            self.exposure.require_second_run();
        }
        // Scripts search `PATH` for tools, which is keyed by effect. Macros rarely do, so key its value.
        if is_own && name == "PATH" && !self.recipe.policy().searches_path {
            self.note(Read::Variable(name.into()));
        }
        self.variable(name);
    }

    pub(crate) fn variable(&mut self, name: &str) {
        if variables::is_machine_specific(name) {
            self.machine_variables.insert(name.into());
            // An unset variable gives no value to scan the outputs for, so key the fact that it is unset.
            let is_unset =
                matches!(name, "HOME" | "TMPDIR") && self.context.variable(name).is_none();
            if is_unset || BY_VALUE.contains(&name) {
                self.note(Read::Variable(name.into()));
            }
        } else if variables::can_be_keyed(name) && !self.recipe.covers_variable(name) {
            self.note(Read::Variable(name.into()));
        }
    }

    /// A compiler's locale affects only its messages, which a second run compares, so it is not keyed.
    pub(crate) fn on_setlocale(&mut self, thread: u32) {
        if Origin::of_thread(thread, self.context) != Origin::Compiler {
            variables::LOCALE.iter().for_each(|name| self.variable(name));
        }
    }

    /// Whether this file's code is from the build, rather than from the toolchain or the system.
    pub(crate) fn is_build_code(&self, program: &Path) -> bool {
        let (start, rest) = self.context.layout.split_at_root(program);
        let root = self.place(&start).map(|place| place.root);
        !program.is_absolute()
            || rest.as_os_str().is_empty()
            || root.is_some_and(Root::is_supplied)
            || self.test.is_some() && self.is_created(program)
    }

    pub(crate) fn note_glibc_version(&mut self) {
        if std::mem::take(&mut self.queried_glibc) {
            match runtime::glibc_requirement() {
                Some(release) => self.note(Read::Runtime(release)),
                None => self.fail("it asked for the C library's release, which is unknown".into()),
            }
        }
    }

    pub(crate) fn arguments(&mut self, arguments: &[OsString], thread: u32) {
        let arguments = arguments.iter().skip(1).map(|it| it.as_bytes());
        let targets_native = |it: &[u8]| {
            ["arch", "cpu", "tune"]
                .iter()
                .any(|what| it.ends_with(format!("{what}=native").as_bytes()))
        };
        if arguments.clone().filter(|it| it.ends_with(b"=native")).any(targets_native) {
            self.note(Read::Processor);
        }
        // A second run reaches the toolchain through a symlink, which rustc resolves, so it would not differ.
        let prints_sysroot = |it: &[u8]| {
            let it = it.strip_prefix(b"--print=").unwrap_or(it);
            it == b"sysroot" || it == b"target-libdir"
        };
        if arguments.clone().any(prints_sysroot) {
            self.note(Read::Location(Root::Toolchain));
        }
        if let Some(&language) = self.interpreters.get(&thread) {
            self.interpreted_variables(arguments.flat_map(|it| language.variables_in(it)));
        }
    }

    pub(crate) fn interpreted_variables(&mut self, names: impl IntoIterator<Item = String>) {
        // A shell sets these itself.
        let is_keyed = |name: &String| !matches!(name.as_str(), "OLDPWD" | "PWD" | "SHLVL" | "_");
        names.into_iter().filter(is_keyed).for_each(|name| self.variable(&name));
    }

    /// Keys the variables that a run which needs a second run may have read without an observable call.
    pub(crate) fn note_unobserved_variables(&mut self) {
        READ_BY_LIBC.iter().for_each(|name| self.variable(name));
        self.drop_implied_folders();
        // The second run must find the same files in the home, so it cannot be given another `HOME`.
        if self.reads.iter().any(|(read, (value, _))| {
            read.place()
                .is_some_and(|it| it.root == Root::Home && !self.git_configuration.contains(it))
                && *value != Value::Absent
        }) {
            self.note(Read::Variable("HOME".into()));
        }
        // Macros hardly ever iterate over the environment, so keying all of it costs real crates no hits.
        // Scripts often do, to find their features or to start a C compiler. A test has no second run.
        if self.exposure.scanned_env && self.recipe.kind() != UnitKind::Script {
            self.note(Read::Environment);
            self.note(Read::Variable("PATH".into()));
        }
        let may_scan_env = self.exposure.may_scan_env;
        let mut guessed = Vec::new();
        for place in std::mem::take(&mut self.name_sources).into_iter().filter(|_| may_scan_env) {
            let file = self.context.layout.path(&place).unwrap_or_default();
            let matches = self.context.variables_named_in(&file);
            matches.named.into_iter().for_each(|it| self.variable(it));
            guessed.extend(matches.guessed);
            self.note(Read::Names(place));
        }
        guessed.retain(|name| !self.reads.contains_key(&Read::Variable((*name).into())));
        guessed.into_iter().for_each(|name| self.note(Read::Suspect(name.into())));
    }
}
