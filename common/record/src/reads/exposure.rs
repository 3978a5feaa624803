//! Decides whether a run could learn its paths, the time, the host or the user, and so needs a second run.
//!
//! A script always can. A compilation can through a macro that queries them, through a linker from the
//! build's own files, or through an option that embeds a real path where scanning would not find it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use shippy_inputs::{BuildContext, Layout};
use shippy_observe::{Access, SystemQuery};
use shippy_system::elf;
use shippy_unit::rustc::Item;
use shippy_unit::{Recipe, Rooted, UnitKind};

use super::interpreters::interpreter_of;
use super::programs::{Origin, is_installed_git};
use crate::second_run::Scope;

pub struct Exposure {
    /// How much of the unit must be rerun, given the events so far.
    pub scope: Option<Scope>,
    /// Whether a script, a macro or a program that one of them started has read the clock.
    pub read_clock: bool,
    /// Whether a script or a macro iterated over the environment, or started a program that can.
    pub may_scan_env: bool,
    /// Whether a script or a macro iterated over the environment itself.
    pub scanned_env: bool,
    /// Whether a compilation has started anything but its linker.
    has_child: bool,
    /// The compilation's dep-info file. rustc writes it after the last macro has run.
    dep_info: Option<PathBuf>,
    runs_compiler: bool,
    has_macro: bool,
    has_started: bool,
    start: Instant,
    /// How long macro expansion took. `None` until it has finished.
    pub expansion_time: Option<Duration>,
}

/// Whether this option can put a real path into the output despite remapping.
fn escapes_remapping(item: &Item<Rooted>) -> bool {
    match item.option {
        "" | "--out-dir" | "-L" | "--extern" | "--remap-path-prefix" | "--target" => false,
        "--remap-path-scope" => true,
        "-Z" if item.value.contains("remap") => true,
        _ => item.setting("-C", "rpath").is_some() || Rooted(item.value.into()).contains_root(),
    }
}

/// Whether this is a compilation that needs no second run, unless its macros or its linker turn out to.
pub fn is_plain_compilation(recipe: &Recipe) -> bool {
    recipe.arguments().is_some_and(|it| !it.items.iter().any(escapes_remapping))
}

impl Exposure {
    pub fn of(recipe: &Recipe, layout: &Layout) -> Self {
        let (folder, name) = (layout.path(&recipe.outputs().folder), recipe.outputs().dep_info());
        Self {
            scope: match recipe.kind() {
                UnitKind::Compile => (!is_plain_compilation(recipe)).then_some(Scope::Compiler),
                // Pages are text, so a search finds any path that an option has put in them.
                UnitKind::Doc => None,
                UnitKind::Script | UnitKind::Test | UnitKind::Site => Some(Scope::Whole),
            },
            read_clock: false,
            may_scan_env: false,
            scanned_env: false,
            has_child: false,
            dep_info: folder.zip(name).map(|(folder, name)| folder.join(name)),
            runs_compiler: recipe.policy().runs_compiler,
            has_macro: false,
            has_started: false,
            start: Instant::now(),
            expansion_time: None,
        }
    }

    pub fn end_expansion(&mut self) {
        self.expansion_time.get_or_insert(self.start.elapsed());
    }

    fn is_expanding(&self) -> bool {
        self.has_macro && self.expansion_time.is_none()
    }

    /// Whether a call from rustc's process may now come from a macro that has already queried the system.
    pub fn is_macro_active(&self) -> bool {
        self.is_expanding() && matches!(self.scope, Some(Scope::Expansion | Scope::Whole))
    }

    /// Records that a script or a macro has learnt something that differs between machines or checkouts.
    pub fn require_second_run(&mut self) {
        let suffices = self.is_expanding() && self.scope <= Some(Scope::Expansion);
        self.scope = Some(if suffices { Scope::Expansion } else { Scope::Whole });
    }

    /// `caller` is `None` for a raw system call. rustc itself makes none of those queries.
    pub fn on_query(&mut self, query: SystemQuery, caller: Option<Origin>) {
        let is_own = caller.map_or(self.is_expanding(), |it| it == Origin::Build);
        if is_own {
            self.scanned_env |= matches!(query, SystemQuery::Environment { .. });
            self.may_scan_env |= self.scanned_env;
            self.require_second_run();
        }
        let is_from_rustc = self.runs_compiler && !is_own && !self.has_child;
        self.read_clock |= query == SystemQuery::Clock && !is_from_rustc;
    }

    /// `file` is canonical.
    pub fn on_access(&mut self, file: &Path, access: Access, context: BuildContext) {
        let BuildContext { layout, files, .. } = context;
        let is_library = || file.extension().is_some_and(|it| it == "so") && files.is_file(file);
        let is_installed = || {
            Origin::of(file, layout) == Origin::Compiler
                || layout.place(file).is_some_and(|place| place.is_system())
        };
        // git asks for each variable by name, and copies the rest only for its children.
        let is_git = || is_installed_git(file, layout) && interpreter_of(file, files).is_none();
        match access {
            Access::Write if self.dep_info.as_deref() == Some(file) => self.end_expansion(),
            Access::Load if self.runs_compiler && !is_installed() && is_library() => {
                self.has_macro = true;
                if elf::can_query_real_paths(file) {
                    self.require_second_run();
                }
            }
            // The script's own use of `environ` is observed. Its children and interpreters can evade that.
            Access::Execute if !self.runs_compiler => {
                let is_child = std::mem::replace(&mut self.has_started, true);
                self.may_scan_env = self.may_scan_env
                    || (is_child || interpreter_of(file, files).is_some())
                        && files.is_file(file)
                        && Origin::of(file, layout) != Origin::Compiler
                        && !is_git()
                        && elf::imports_environ(file);
            }
            Access::Execute if self.is_expanding() || !is_installed() && files.is_file(file) => {
                self.has_child = true;
                self.may_scan_env |= !is_git();
                self.require_second_run();
            }
            _ => {}
        }
    }
}
