//! Resolves the path of a call, and decides whether the call is keyed at all.

use std::path::{Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_observe::Access;
use shippy_unit::{Place, Read, Root, rust_src};

use super::harmless::{KERNELS_FOLDERS, harmless_up_to, is_cpu_count_file, may_be_probed};
use super::programs::{self, Origin};
use super::test_run::ALLOCATORS_FILE;
use super::{Recorder, is_supplied};
use crate::standard_library;

impl Recorder<'_> {
    /// The origin of the code that a thread may be running. rustc's threads also run macros.
    fn origin_of(&self, thread: u32) -> Origin {
        let program = programs::program_of(thread, self.context.files);
        match program.map_or(Origin::Build, |it| self.origin_of_file(&it)) {
            Origin::Compiler if self.exposure.is_macro_active() => Origin::Build,
            origin => origin,
        }
    }

    fn is_harmless(&self, given: &Path, real: &Path, access: Access, thread: u32) -> bool {
        let files = self.context.files;
        // A tool that was given the file as an argument reads it on the script's behalf.
        let is_argument =
            || programs::arguments_of(thread, files).iter().any(|it| Path::new(it) == given);
        // cargo reads its own and git's configuration as it starts, and finds a workspace by manifests alone.
        let is_locating = || {
            matches!(access, Access::Read | Access::Stat)
                && self.is_outside(real)
                && !real.ends_with("Cargo.toml")
                && programs::is_locating_project(thread, self.context)
        };
        if self.cmake.is_startup_read(real, thread, files)
            || access == Access::Stat && self.is_seeking_standard_library(real, thread)
            || is_locating()
            || self.test.is_some() && access == Access::Read && real.as_os_str() == ALLOCATORS_FILE
        {
            return true;
        }
        let Some(max_origin) = harmless_up_to(real, thread, files) else {
            // A test may open one to compare file systems. A listing is an access of its own.
            let is_glance = access == Access::Stat || access == Access::Read && self.test.is_some();
            // The sandbox has no `/sys`. So its absence is keyed, and only a test may depend on its presence.
            let is_usual = || match self.test {
                _ if real.as_os_str() != "/sys" => true,
                Some(_) => files.is_dir(real),
                None => self.origin_of(thread) == Origin::Compiler,
            };
            return is_glance && KERNELS_FOLDERS.map(Path::new).contains(&real) && is_usual();
        };
        let is_existence_test =
            access == Access::Stat && !(may_be_probed(given) || given.starts_with("/proc/self"));
        if access == Access::Load || max_origin == Origin::Build && !is_existence_test {
            return true;
        }
        // A shell calls stat because its script tests the path.
        let is_shell = || programs::is_shell(thread, files);
        match self.origin_of(thread) {
            Origin::Compiler => true,
            Origin::Build => false,
            Origin::Tool => {
                Origin::Tool <= max_origin && !is_argument() && !(is_existence_test && is_shell())
            }
        }
    }

    /// Whether this is rustc learning if `rust-src` is installed, where that changes nothing but messages.
    fn is_seeking_standard_library(&self, real: &Path, thread: u32) -> bool {
        self.place(real).is_some_and(|place| rust_src::shows_if_installed(&place))
            && match &self.compiler {
                Some(search) => search.is_starting() && self.remaps_standard_library,
                None => {
                    programs::is_probe(thread, self.context)
                        && !programs::may_print_ir(thread, self.context.files)
                        || programs::is_query(thread, self.context)
                }
            }
    }

    /// Keys whether `rust-src` is installed.
    pub(super) fn note_rust_src(&mut self) {
        if let Ok(path) = rust_src::MARKER.parse() {
            self.note(Read::Path(Place { root: Root::Toolchain, path }));
        }
    }

    pub fn path(&mut self, given: &Path, access: Access, follow: bool, thread: u32) {
        // gcc and shells check whether `PWD` is still the working directory, and bash that `OLDPWD` exists.
        let is_named_by = |name| self.context.variable(name) == Some(given.as_os_str());
        let is_shell_oldpwd = || {
            is_named_by("OLDPWD")
                && self.interpreters.contains_key(&thread)
                && self.is_outside(given)
        };
        let is_cmake_pwd = || {
            self.context.variable("PWD").is_some_and(|pwd| Path::new(pwd).starts_with(given))
                && self.is_outside(given)
                && self.cmake.is_starting(thread, self.context.files)
        };
        // rustc resolves the links on the way to its own files, one name at a time.
        let leads_to_toolchain = || {
            let toolchain = self.context.layout.given(Root::Toolchain);
            toolchain.is_some_and(|it| Path::new(it).starts_with(given))
                && self.is_outside(given)
                && self.context.files.read_link(given).is_ok()
                && self.origin_of(thread) == Origin::Compiler
        };
        if given == self.preload
            || access == Access::Stat && leads_to_toolchain()
            || access == Access::Stat && (is_named_by("PWD") || is_shell_oldpwd() || is_cmake_pwd())
        {
            return;
        }
        // rustc is about to quote the standard library, and its message depends on whether the source is there.
        if access == Access::Read && standard_library::is_source_file(given, self.context.layout) {
            self.note_rust_src();
        }
        self.queried_glibc &= access != Access::Execute;
        let on_path =
            given.parent().and_then(|folder| self.search_path.get(folder)).zip(given.file_name());
        let on_path =
            on_path.filter(|_| access != Access::Load).map(|(folder, name)| folder.join(name));
        let path = on_path.as_deref().unwrap_or(given);
        let mut found = self.resolver.resolve(self.context, path, follow, thread);
        if access == Access::Stat && self.temporary.is_on_route(&found.path, self.context.layout) {
            return;
        }
        if found.links.is_empty() && self.note_page(&found.path, access)
            || self.hold_git_configuration((given, &found.path), access, follow, thread)
        {
            return;
        }
        self.temporary.strip_route(&mut found, self.context.layout);
        let is_harmless = self.is_harmless(given, &found.path, access, thread);
        // `realpath` does this. A second run's toolchain is a symlink to this path, so would not differ.
        if access == Access::Stat
            && !follow
            && self.context.layout.real(Root::Toolchain) == Some(&found.path)
            && Origin::of_thread(thread, self.context) != Origin::Compiler
        {
            self.note(Read::Location(Root::Toolchain));
        }
        // Defer this read: only the thread's next call shows whether it was just counting CPUs.
        if !is_harmless && is_cpu_count_file(&found.path) {
            self.cpu_reads.entry(thread).or_default().insert(found.path);
            return;
        }
        self.flush_cpu_reads(Some(thread));
        if access == Access::Stat
            && let Some(place) = self.place(&found.path)
            && place.root == Root::Source
            && !place.path.is_empty()
            && self.origin_of(thread) != Origin::Compiler
            && self.context.files.exists(&found.path)
            && !(self.is_created(&found.path) || self.temporary.is_temp_dir(&found.path))
        {
            self.stat_paths.insert(place);
        }
        self.cmake.on_access(given, access, thread);
        self.exposure.on_access(&found.path, access, self.context);
        if let Some(link) = self.link.as_mut().filter(|_| !is_harmless) {
            link.on_access(given, &found.path, access, self.context);
        }
        if access == Access::Load {
            self.note_if_preloaded(given, &found.path);
        }
        let is_path_dir = || {
            access == Access::Stat
                && self.search_path.contains_key(given)
                && self.is_outside(&found.path)
        };
        let is_ignored = is_harmless
            || is_path_dir()
            || on_path.is_some_and(|path| !self.note_program_search(&path, access))
            || access == Access::Load && !self.note_library_search(given, &found.path)
            || !self.note_crate_search(given, &found.path, access, thread);
        // A symlink in the build is always keyed, since another machine may have something else at that path.
        let BuildContext { layout, files, .. } = self.context;
        let is_keyed = |path: &&PathBuf| {
            is_supplied(layout, path)
                || !is_ignored && harmless_up_to(path, thread, files).is_none()
        };
        for folder in found.exited.iter().filter(is_keyed) {
            self.note_parent_of(folder);
        }
        found.links.iter().filter(is_keyed).for_each(|link| self.read(link, Read::Path));
        if is_ignored {
            return;
        }
        self.note_git_configuration(&found, thread);
        self.note_index_reader(&found.path, access, thread);
        self.access(&found.path, access, thread);
        if access == Access::Execute {
            self.on_exec(given, &found.path, thread);
        }
    }

    pub(crate) fn note_parent_of(&mut self, folder: &Path) {
        // The parent of a root depends on where the root is.
        match self.place(folder) {
            Some(place) if place.path.is_empty() && place.root.is_supplied() => {
                self.note(Read::Location(place.root))
            }
            _ => self.read(folder, Read::Path),
        }
    }

    /// Keys the deferred reads that did not lead to a CPU count, for one thread or for all.
    pub fn flush_cpu_reads(&mut self, thread: Option<u32>) {
        let read = self.cpu_reads.extract_if(|it, _| thread.is_none_or(|thread| thread == *it));
        Vec::from_iter(read.flat_map(|(_, paths)| paths))
            .iter()
            .for_each(|it| self.read(it, Read::Path));
    }
}
