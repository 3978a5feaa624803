//! Whether a run could learn where, when or as whom it ran, and so needs a second run.
//!
//! A script always can. A compilation can through a macro that asks, through a linker of the build's own,
//! or through an option that puts a real path where no search would find it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use shippy_observe::{Access, SystemQuery};
use shippy_unit::rustc::Item;
use shippy_unit::{Recipe, Rooted, UnitKind};

use super::interpreters::interpreter_of;
use super::programs::Code;
use crate::second_run::Scope;
use shippy_inputs::{BuildContext, Layout};
use shippy_system::elf;

pub struct Exposure {
    /// How much must be run again, so far.
    pub scope: Option<Scope>,
    /// Whether such code, or anything that it started, has learnt the time of day.
    pub has_read_the_clock: bool,
    /// Whether such code has gone through the whole environment, or has started a program that can.
    pub can_walk: bool,
    /// Whether the build's own code did so itself.
    pub has_walked: bool,
    /// Whether a compilation has started anything but its linker.
    has_a_child: bool,
    /// A compilation's. rustc writes it once every macro has run.
    dep_info: Option<PathBuf>,
    has_a_macro: bool,
    has_started: bool,
    began: Instant,
    /// How long the macros took, once they have all run.
    pub expanding: Option<Duration>,
}

/// Whether remapping may leave a real path in what this option makes.
fn escapes_remapping(item: &Item<Rooted>) -> bool {
    match item.option {
        "" | "--out-dir" | "-L" | "--extern" | "--remap-path-prefix" | "--target" => false,
        "--remap-path-scope" => true,
        "-Z" if item.value.contains("remap") => true,
        _ => item.setting("-C", "rpath").is_some() || Rooted(item.value.into()).names_a_root(),
    }
}

/// Whether this is a compilation that needs no second run, unless a macro or its linker gives cause.
pub fn is_plain(recipe: &Recipe) -> bool {
    recipe.arguments().is_some_and(|it| !it.items.iter().any(escapes_remapping))
}

impl Exposure {
    pub fn of(recipe: &Recipe, layout: &Layout) -> Self {
        let (folder, name) = (layout.path(&recipe.outputs().folder), recipe.outputs().dep_info());
        Self {
            scope: match recipe.kind() {
                UnitKind::Compile => (!is_plain(recipe)).then_some(Scope::Compiler),
                UnitKind::Script => Some(Scope::Whole),
            },
            has_read_the_clock: false,
            can_walk: false,
            has_walked: false,
            has_a_child: false,
            dep_info: folder.zip(name).map(|(folder, name)| folder.join(name)),
            has_a_macro: false,
            has_started: false,
            began: Instant::now(),
            expanding: None,
        }
    }

    fn is_expanding(&self) -> bool {
        self.has_a_macro && self.expanding.is_none()
    }

    /// Whether what the compiler's own process does now may be a macro's doing.
    pub fn has_a_macro_at_work(&self) -> bool {
        self.is_expanding() && matches!(self.scope, Some(Scope::Expansion | Scope::Whole))
    }

    /// The build's own code has been told something that differs from place to place.
    pub fn require_second_run(&mut self) {
        let suffices = self.is_expanding() && self.scope <= Some(Scope::Expansion);
        self.scope = Some(if suffices { Scope::Expansion } else { Scope::Whole });
    }

    /// `asker` is `None` where a system call does not show it. rustc itself makes none of those.
    pub fn asked(&mut self, query: SystemQuery, caller: Option<Code>) {
        let is_own = caller.map_or(self.is_expanding(), |it| it == Code::Own);
        if is_own {
            self.has_walked |= matches!(query, SystemQuery::Environment { .. });
            self.can_walk |= self.has_walked;
            self.require_second_run();
        }
        let is_the_compilers = self.dep_info.is_some() && !is_own && !self.has_a_child;
        self.has_read_the_clock |= query == SystemQuery::Clock && !is_the_compilers;
    }

    /// `file` has had its links resolved.
    pub fn follow(&mut self, file: &Path, access: Access, here: BuildContext) {
        let BuildContext { layout, files, .. } = here;
        let is_a_library = || file.extension().is_some_and(|it| it == "so") && files.is_file(file);
        let is_installed = || {
            Code::of(file, layout) == Code::Compiler
                || layout.place(file).is_some_and(|place| place.is_system())
        };
        match access {
            Access::Write if self.dep_info.as_deref() == Some(file) => {
                self.expanding.get_or_insert(self.began.elapsed());
            }
            Access::Load if self.dep_info.is_some() && !is_installed() && is_a_library() => {
                self.has_a_macro = true;
                if elf::can_ask_the_compiler(file) {
                    self.require_second_run();
                }
            }
            // The script itself is seen to walk. Another program may do that in any way.
            Access::Execute if self.dep_info.is_none() => {
                let is_a_child = std::mem::replace(&mut self.has_started, true);
                self.can_walk = self.can_walk
                    || (is_a_child || interpreter_of(file, files).is_some())
                        && files.is_file(file)
                        && Code::of(file, layout) != Code::Compiler
                        && elf::can_walk_the_environment(file);
            }
            Access::Execute if self.is_expanding() || !is_installed() && files.is_file(file) => {
                (self.has_a_child, self.can_walk) = (true, true);
                self.require_second_run();
            }
            _ => {}
        }
    }
}
