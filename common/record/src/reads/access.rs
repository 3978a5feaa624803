//! What a call that counts adds to the manifest, by the kind of its access.

use std::path::Path;

use shippy_inputs::Reason;
use shippy_observe::Access;
use shippy_system::elf;
use shippy_unit::{EntryKind, Read, Root, Value};

use super::Recorder;
use super::interpreters::{Language, interpreter_of};
use super::programs::{self, Code};

impl Recorder<'_> {
    pub(super) fn access(&mut self, path: &Path, access: Access, thread: u32) {
        let exists = || self.here.files.has_entry(path);
        match access {
            Access::List => self.read(path, Read::Listing),
            Access::Connect if exists() => {
                self.fail(Reason(format!("it talked to the server at {path:?}")))
            }
            Access::MakeDir if exists() => self.read(path, Read::Path),
            Access::Remove if !exists() && !self.is_in_outputs_folder(path) => {
                self.read(path, Read::Path)
            }
            Access::Write | Access::MakeDir | Access::Remove => self.write(path),
            Access::Stat if self.may_stay_unopened(path) => self.read(path, Read::Status),
            _ => self.read(path, Read::Path),
        }
        if matches!(access, Access::Read | Access::Load | Access::Execute) {
            self.note_text(path, access, thread);
        }
        let runs =
            access == Access::Execute || access == Access::Load && self.here.files.is_file(path);
        if runs
            && Code::of(path, self.here.layout) == Code::Own
            && elf::reads_the_clock_unseen(path)
        {
            self.fail(Reason(format!("{path:?} can read the clock where that cannot be observed")));
        }
        if matches!(access, Access::Read | Access::Write) && self.recipe.policy().runs_probes {
            self.note_probe(path, access, thread);
        }
        // An interpreter's own library names many variables and uses few.
        if let Some(&language) = self.interpreters.get(&thread).filter(|_| access == Access::Read)
            && (language == Language::Shell || !self.is_system(path))
        {
            self.interpreted_variables(language.variables_in_file(path, self.here.files));
        }
    }

    /// Whether a look at this path shows all that counts of it. What other units made is on the box already.
    fn may_stay_unopened(&self, path: &Path) -> bool {
        let root = self.here.layout.place(path).map(|place| place.root);
        root.is_some_and(|root| root.is_supplied() && root != Root::Target)
            && !self
                .here
                .files
                .lstat(path)
                .is_ok_and(|it| matches!(it.kind, EntryKind::Folder | EntryKind::Link))
    }

    fn note_text(&mut self, path: &Path, access: Access, thread: u32) {
        let place = self.here.layout.place(path);
        let Some(place) = place.filter(|it| it.root != Root::Toolchain && !it.is_system()) else {
            return;
        };
        let is_library = matches!(place.path.name().rsplit_once('.'), Some((_, "a" | "o")));
        if is_library
            || !matches!(self.seen.get(&Read::Path(place.clone())), Some((Value::File(_), _)))
        {
            return;
        }
        if access != Access::Read || Code::of_thread(thread, self.here) != Code::Compiler {
            self.texts.insert(place);
        }
    }

    fn note_probe(&mut self, path: &Path, access: Access, thread: u32) {
        if self.is_in_outputs_folder(path)
            && (access == Access::Write || self.probes.contains(path))
        {
            match (programs::is_a_probe(thread, self.here), access) {
                (true, Access::Write) => _ = self.probes.insert(path.into()),
                (true, _) => {}
                (false, _) => _ = self.probes.remove(path),
            }
        }
    }

    pub(super) fn started(&mut self, given: &Path, real: &Path, thread: u32) {
        let can_start = self.here.files.is_program(real);
        let is_a_child = thread != std::process::id();
        if can_start && is_a_child && Code::of(real, self.here.layout) != Code::Compiler {
            self.unpreloaded.insert(thread, real.into());
        }
        if can_start && real.file_name().is_some_and(|name| name == "make" || name == "gmake") {
            super::variables::OF_MAKE.iter().for_each(|name| self.variable(name));
        }
        self.interpreters.remove(&thread);
        let interpreter = interpreter_of(real, self.here.files).filter(|path| path.is_absolute());
        if let Some(interpreter) = &interpreter {
            self.path(interpreter, Access::Read, true, thread);
        }
        self.interpreters.extend(
            Language::of(interpreter.as_deref().unwrap_or(given))
                .map(|language| (thread, language)),
        );
    }
}
