//! An edited crate's compilation, with cargo's own arguments and its incremental state.
//!
//! Its bytes are not a clean build's, so it serves only the same checkout, when that returns to the same
//! sources. Edits must stay fast: the outputs are only named here, and hashed if they are ever stored.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use memchr::memmem;
use serde::{Deserialize, Serialize};
use shippy_inputs::Uncacheable;
use shippy_observe::{Access, Listener, ObserveError, Stream};
use shippy_unit::{Key, Manifest, Place, Read, Readings, RelativePath, Root, UnitResult, Value};

use super::messages::{Echo, Messages};
use super::record::read_text;
use super::{Execution, RunSink, rename_compiled_script};
use crate::own_path::PathUse;
use crate::reads::Recorder;
use crate::second_run::Scope;
use crate::{Remap, rooted_dep_info};

const ASM: &[u8] = b"asm";
const INCBIN: &[u8] = b"incbin";
const INCLUDE: &[u8] = b".include";

/// All that it takes to store an edit's outputs as a result.
#[derive(Serialize, Deserialize)]
pub struct Edit {
    pub key: Key,
    pub manifest: Manifest,
    /// Without its files.
    pub result: UnitResult,
    pub outputs: Vec<RelativePath>,
}

#[derive(Clone, Copy)]
pub struct ObservingCost {
    /// How many events were observed. Each one stopped the compiler for a moment.
    pub events: usize,
    /// The time of the whole run.
    pub elapsed: Duration,
}

pub struct FinishedEdit {
    pub status: ExitStatus,
    pub edit: Result<Edit, Uncacheable>,
    pub cost: ObservingCost,
    /// See [`shippy_observe::RunExit`].
    pub left_behind: Option<Listener>,
}

impl Execution<'_> {
    /// `state` is the real path of the folder of incremental state.
    pub fn run_edit(
        &self,
        arguments: &[OsString],
        state: &Path,
        echo: Echo,
    ) -> Result<FinishedEdit, ObserveError> {
        let remap = Remap::new(self.recipe, self.here.layout).turned_off();
        let mut command = self.command();
        command.args(arguments).args(remap.incremental_remap_option());
        let mut recorder = self.recorder();
        recorder.created.insert(state.into());
        recorder.path(command.get_program().as_ref(), Access::Execute, true, std::process::id());
        let (messages, path_use) = (Messages::new(Some(&remap), echo), PathUse::new(self, &remap));
        let mut sink = RunSink { recorder, messages, path_use, buffered: Vec::new(), events: 0 };
        let start = Instant::now();
        let ended = self.observe(command, &[], &mut sink)?;
        let cost = ObservingCost { events: sink.events, elapsed: start.elapsed() };
        let milliseconds = cost.elapsed.as_millis().try_into().unwrap_or(u32::MAX);
        if ended.status.success() {
            sink.recorder.created.extend(rename_compiled_script(self.recipe, self.here.layout));
        }
        sink.recorder.created.remove(state);
        let edit = match ended.status.success() && ended.left_behind.is_none() {
            true => self.edit(sink.recorder, &sink.messages, milliseconds),
            false => Err("it failed, or left a process running".into()),
        };
        Ok(FinishedEdit { status: ended.status, edit, cost, left_behind: ended.left_behind })
    }

    fn edit(
        &self,
        mut recorder: Recorder,
        messages: &Messages,
        milliseconds: u32,
    ) -> Result<Edit, Uncacheable> {
        self.check_fully_observed(&mut recorder)?;
        let (layout, area) = (self.here.layout, self.recipe.outputs());
        let folder = self.path(&area.folder);
        let dep_info = folder.join(area.dep_info().ok_or("it is no compilation")?);
        let text = read_text(&dep_info)?;
        self.note_dep_info(&mut recorder, &text);
        let result = UnitResult {
            stdout: messages.rooted(Stream::Stdout, layout)?,
            stderr: messages.rooted(Stream::Stderr, layout)?,
            dep_info: Some(
                rooted_dep_info(layout, &text).ok_or("its dep-info has one of shippy's marks")?,
            ),
            milliseconds,
            ..UnitResult::default()
        };
        let is_left = |path: &&PathBuf| **path != dep_info && path.symlink_metadata().is_ok();
        let outputs = recorder.created.iter().filter(is_left).map(|path| {
            let name = path.strip_prefix(&folder).ok()?.to_str()?.parse().ok();
            name.filter(|name| area.allows(name))
        });
        let outputs = outputs.collect::<Option<_>>().ok_or("it left a file outside its outputs")?;

        recorder.drop_rejected_libraries();
        Root::BUILD
            .into_iter()
            .map(Read::Location)
            .chain([Read::Incremental])
            .for_each(|it| recorder.note(it));
        let is_exposed = matches!(recorder.exposure.scope, Some(Scope::Expansion | Scope::Whole));
        if is_exposed {
            recorder.note_unobserved_variables();
        }
        if recorder.exposure.read_clock {
            return Err("it read the clock".into());
        }
        let mut readings = recorder.finish()?;
        if self.may_assemble_files(&readings) {
            return Err(
                "its assembly may include files, which a reused codegen unit does not open".into(),
            );
        }
        if is_exposed {
            self.add_provisional_reads(&mut readings, false)?;
        }
        Ok(Edit {
            key: Key::new(self.recipe.digest(), &readings),
            manifest: readings.manifest(),
            result,
            outputs,
        })
    }

    /// Whether the crate's source has any assembly, or a library that it uses shows signs of some that reads a
    /// file. Everything else is read again by each incremental compilation.
    fn may_assemble_files(&self, readings: &Readings) -> bool {
        let opened = readings.0.iter().filter(|(_, value)| matches!(value, Value::File(_)));
        let opened = opened
            .filter_map(|(read, _)| read.place())
            .filter(|it| it.root.is_supplied() || it.is_outside());
        let is_compiled =
            |place: &&Place| place.is_rust_library() || place.path.name().ends_with(".a");
        let (libraries, sources): (Vec<_>, Vec<_>) = opened.partition(is_compiled);
        let text = |path: &Path| {
            let mut text = self.here.files.read_start(path, u64::MAX);
            text.make_ascii_lowercase();
            text
        };
        let has_assembly = |source: &Place| {
            let text = text(&self.path(source));
            names_asm(&text) || has_directive(&text)
        };
        let direct = BTreeSet::from_iter(self.recipe.inputs.keys());
        let metadata = |library: &Place| {
            let path = self.path(library);
            let beside = Some(path.with_extension("rmeta"))
                .filter(|it| it.exists() && !is_shared_object(library));
            (beside.unwrap_or(path), direct.contains(library) || is_shared_object(library))
        };
        // An indirect dependency's generic code is compiled here too, and spells its directives out.
        let shows_signs = |(path, has_usable_macros): (PathBuf, bool)| {
            let text = text(&path);
            has_directive(&text)
                || has_usable_macros && memmem::find(&text, b"global_asm").is_some()
        };
        let libraries = libraries.into_iter().filter(|it| it.is_rust_library());
        sources.into_iter().any(has_assembly)
            || BTreeSet::from_iter(libraries.map(metadata)).into_iter().any(shows_signs)
    }
}

fn is_shared_object(library: &Place) -> bool {
    library.path.name().ends_with(".so")
}

/// `asm!`, `global_asm!` or a new name for one, and not `wasm`.
fn names_asm(text: &[u8]) -> bool {
    memmem::find_iter(text, ASM).any(|at| {
        let around = [text[..at].last(), text.get(at + ASM.len())];
        !around.into_iter().flatten().any(u8::is_ascii_alphanumeric)
    })
}

/// Whether lowercase `text` has an assembler's directive that reads a file. `.include(` and `.included` are Rust.
fn has_directive(text: &[u8]) -> bool {
    let is_directive =
        |at: usize| text.get(at + INCLUDE.len()).is_some_and(|it| b" \t\"\\".contains(it));
    memmem::find(text, INCBIN).is_some() || memmem::find_iter(text, INCLUDE).any(is_directive)
}
