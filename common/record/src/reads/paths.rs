//! Resolves the path of a call, and decides whether the call counts at all.

use std::path::{Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_observe::Access;
use shippy_unit::{Read, Root};

use super::harmless::{harmless_up_to, is_for_counting_processors, may_be_looked_for};
use super::programs::{self, Code};
use super::{Recorder, is_supplied};

impl Recorder<'_> {
    /// Whose code a waiting thread may be running.
    fn code_of(&self, thread: u32) -> Code {
        match Code::of_thread(thread, self.here) {
            Code::Compiler if self.exposure.has_a_macro_at_work() => Code::Own,
            code => code,
        }
    }

    fn is_harmless(&self, given: &Path, real: &Path, access: Access, thread: u32) -> bool {
        // A tool that is told to read such a file is doing so for the script.
        let was_told = || {
            programs::arguments_of(thread, self.here.files).iter().any(|it| Path::new(it) == given)
        };
        if self.cmake.reads_unasked(real, thread, self.here.files) {
            return true;
        }
        let Some(most) = harmless_up_to(real, thread, self.here.files) else {
            return access == Access::Stat
                && ["/dev", "/proc", "/sys"].map(Path::new).contains(&real);
        };
        let is_a_test = access == Access::Stat
            && !(may_be_looked_for(given) || given.starts_with("/proc/self"));
        if access == Access::Load || most == Code::Own && !is_a_test {
            return true;
        }
        // A shell looks at a path because its script says so.
        let is_a_shell = || programs::is_a_shell(thread, self.here.files);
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
                && self.cmake.is_starting(thread, self.here.files)
        };
        if given == self.preload
            || access == Access::Stat
                && (is_named_by("PWD") || is_shells_last_folder() || is_cmakes_way_to_pwd())
        {
            return;
        }
        self.has_asked_release &= access != Access::Execute;
        let on_path =
            given.parent().and_then(|folder| self.search_path.get(folder)).zip(given.file_name());
        let on_path =
            on_path.filter(|_| access != Access::Load).map(|(folder, name)| folder.join(name));
        let mut found =
            self.resolver.resolve(self.here, on_path.as_deref().unwrap_or(given), follow, thread);
        if access == Access::Stat && self.temporary.is_on_the_way(&found.path, self.here.layout) {
            return;
        }
        self.temporary.set_the_way_aside(&mut found, self.here.layout);
        let is_harmless = self.is_harmless(given, &found.path, access, thread);
        // `realpath` does this. A second run reaches the toolchain through a link, and would find the same.
        if access == Access::Stat
            && !follow
            && self.here.layout.real(Root::Toolchain) == Some(&found.path)
            && Code::of_thread(thread, self.here) != Code::Compiler
        {
            self.note(Read::Location(Root::Toolchain));
        }
        // Whether such a read is part of counting the processors shows only in what the thread does next.
        if !is_harmless && is_for_counting_processors(&found.path) {
            self.counting.entry(thread).or_default().insert(found.path);
            return;
        }
        self.note_what_counted_no_processors(Some(thread));
        if access == Access::Stat
            && self.here.files.exists(&found.path)
            && self.code_of(thread) != Code::Compiler
        {
            let place = self.here.layout.place(&found.path).filter(|it| it.root == Root::Source);
            let is_temporary = self.is_made(&found.path) || self.temporary.is_one(&found.path);
            self.looked_at.extend(place.filter(|it| !it.path.is_empty() && !is_temporary));
        }
        self.cmake.follow(given, access, thread);
        self.exposure.follow(&found.path, access, self.here);
        if let Some(link) = self.link.as_mut().filter(|_| !is_harmless) {
            link.follow(given, &found.path, access, self.here);
        }
        if access == Access::Load {
            self.note_if_preloaded(given, &found.path);
        }
        let is_a_folder_on_path = || {
            access == Access::Stat
                && self.search_path.contains_key(given)
                && self.is_outside(&found.path)
        };
        let is_ignored = is_harmless
            || is_a_folder_on_path()
            || on_path.is_some_and(|path| !self.note_program_search(&path, access))
            || access == Access::Load && !self.note_library_search(given, &found.path)
            || !self.note_compilers_search(given, &found.path, access);
        // Wherever a client's link leads, another machine may have something else in its place.
        let BuildContext { layout, files, .. } = self.here;
        let counts = |path: &&PathBuf| {
            is_supplied(layout, path)
                || !is_ignored && harmless_up_to(path, thread, files).is_none()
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
}
