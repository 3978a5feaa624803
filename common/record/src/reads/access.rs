//! Records a keyed call in the manifest, according to its kind of access.

use std::path::Path;

use shippy_inputs::Uncacheable;
use shippy_observe::Access;
use shippy_system::elf;
use shippy_unit::{EntryKind, Read, Root, Value};

use super::Recorder;
use super::interpreters::{Language, interpreter_of};
use super::programs::{self, Origin};

/// How a file of LLVM IR begins.
const IR_START: &[u8] = b"; ModuleID";

impl Recorder<'_> {
    pub(super) fn access(&mut self, path: &Path, access: Access, thread: u32) {
        let files = self.context.files;
        let exists = || files.has_entry(path);
        match access {
            Access::List => self.read(path, Read::Listing),
            Access::Connect if exists() => {
                self.fail(Uncacheable(format!("it talked to the server at {path:?}")))
            }
            Access::MakeDir if exists() => self.read(path, Read::Path),
            Access::Remove if !exists() && !self.is_in_output_dir(path) => {
                self.read(path, Read::Path)
            }
            Access::Write | Access::Remove if self.note_index_refresh(path, access, thread) => {}
            Access::Write | Access::MakeDir | Access::Remove => self.write(path, thread),
            // git goes by a file's times, and opens it in a second run, where those differ.
            Access::Stat if self.is_stat_enough(path) && !self.is_git(thread) => {
                self.read(path, Read::Status)
            }
            _ => self.read(path, Read::Path),
        }
        if matches!(access, Access::Read | Access::Load | Access::Execute) {
            self.note_name_source(path, access, thread);
        }
        let runs =
            access == Access::Execute || access == Access::Load && self.context.files.is_file(path);
        if runs
            && self.test.is_none()
            && Origin::of(path, self.context.layout) == Origin::Build
            && elf::has_vdso_clock(path)
        {
            self.fail(Uncacheable(format!(
                "{path:?} can read the clock where that cannot be observed"
            )));
        }
        // A probe's IR names the standard library's files. Opening a FIFO would wake its writer.
        if access == Access::Read
            && self.recipe.policy().runs_probes
            && (self.probes.contains(path) || self.is_created(path))
            && files.is_file(path)
            && files.read_start(path, IR_START.len() as u64) == IR_START
        {
            self.note_rust_src();
        }
        if matches!(access, Access::Read | Access::Write) && self.recipe.policy().runs_probes {
            self.note_probe(path, access, thread);
        }
        // An interpreter's own library names many variables and uses few.
        if let Some(&language) = self.interpreters.get(&thread).filter(|_| access == Access::Read)
            && (language == Language::Shell || !self.is_system(path))
        {
            self.interpreted_variables(language.variables_in_file(path, self.context.files));
        }
    }

    /// Whether a stat of this path can be keyed without the file's content, which saves uploading it. Other
    /// units' outputs are on the box already, so they are keyed by content.
    fn is_stat_enough(&self, path: &Path) -> bool {
        let root = self.place(path).map(|place| place.root);
        root.is_some_and(|root| root.is_supplied() && root != Root::Target)
            && !self
                .context
                .files
                .lstat(path)
                .is_ok_and(|it| matches!(it.kind, EntryKind::Folder | EntryKind::Link))
    }

    fn note_name_source(&mut self, path: &Path, access: Access, thread: u32) {
        let place = self.place(path);
        let Some(place) = place.filter(|it| it.root != Root::Toolchain && !it.is_system()) else {
            return;
        };
        let is_library = matches!(place.path.name().rsplit_once('.'), Some((_, "a" | "o")));
        if is_library
            || !matches!(self.reads.get(&Read::Path(place.clone())), Some((Value::File(_), _)))
        {
            return;
        }
        let is_code =
            || Origin::of_thread(thread, self.context) != Origin::Compiler && !self.is_git(thread);
        if access != Access::Read || is_code() {
            self.name_sources.insert(place);
        }
    }

    fn note_probe(&mut self, path: &Path, access: Access, thread: u32) {
        if self.is_in_output_dir(path) && (access == Access::Write || self.probes.contains(path)) {
            match (programs::is_probe(thread, self.context), access) {
                (true, Access::Write) => _ = self.probes.insert(path.into()),
                (true, _) => {}
                (false, _) => _ = self.probes.remove(path),
            }
        }
    }

    pub(super) fn on_exec(&mut self, given: &Path, real: &Path, thread: u32) {
        let can_start = self.context.files.is_program(real);
        let is_child = thread != std::process::id();
        if can_start && is_child && Origin::of(real, self.context.layout) != Origin::Compiler {
            self.awaiting_preload.insert(thread, real.into());
        }
        if can_start && real.file_name().is_some_and(|name| name == "make" || name == "gmake") {
            super::variables::MAKE_VARIABLES.iter().for_each(|name| self.variable(name));
        }
        self.interpreters.remove(&thread);
        let interpreter =
            interpreter_of(real, self.context.files).filter(|path| path.is_absolute());
        if let Some(interpreter) = &interpreter {
            self.path(interpreter, Access::Read, true, thread);
        }
        self.interpreters.extend(
            Language::of(interpreter.as_deref().unwrap_or(given))
                .map(|language| (thread, language)),
        );
        if let Some(test) = &mut self.test {
            test.has_shell |= self.interpreters.get(&thread) == Some(&Language::Shell);
        }
    }
}
