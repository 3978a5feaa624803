//! Expanding a crate's macros once more, without compiling it.

use std::process::Command;
use std::time::Duration;

use memchr::memmem;
use shippy_inputs::Uncacheable;
use shippy_observe::{Event, EventSink, Observer, RunMode, Stream};
use shippy_unit::{Digest, Rooted, UnitKind, rustc::Item};

use super::messages::{Echo, Messages};
use crate::reads::Recorder;
use crate::second_run::Outcome;
use crate::{Execution, Remap};

/// A prefix that resolves to `/` and is in no real text. It is split so that this source does not match.
fn marker() -> String {
    ["/./", "/.//", "/.///", "/."].concat()
}

/// The expanded source is searched in pieces that overlap by this much, which is more than any path has.
const OVERLAP_BYTES: usize = 8 << 10;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(600);

/// Records what the macros read, and hands on what the compiler prints.
struct ExpansionSink<'a, 'o> {
    recorder: Recorder<'a>,
    output: Echo<'o>,
}

impl EventSink for ExpansionSink<'_, '_> {
    fn event(&mut self, event: Event) {
        self.recorder.event(event);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        (self.output)(stream, bytes);
    }

    fn is_unstorable(&self) -> bool {
        self.recorder.failure.is_some()
    }
}

impl Execution<'_> {
    /// The compilation's command, changed to print the expanded source and to write nothing.
    pub(crate) fn expanding_command(&self, remapping: Vec<String>) -> Command {
        const WRITES: [&str; 3] = ["--emit", "--json", "--cap-lints"];
        let (mut compiler, arguments) = (self.command(), self.recipe.compiler_arguments());
        if self.recipe.kind() == UnitKind::Doc {
            compiler = Command::new(self.rustc);
            compiler.current_dir(self.path(&self.recipe.directory)).env_clear();
            compiler.envs(self.here.environment).arg("--cfg=doc");
        }
        let is_dropped =
            |item: &Item<Rooted>| WRITES.contains(&item.option) || item.is_only_rustdocs();
        let kept = arguments.iter().flat_map(|it| it.without(is_dropped));
        compiler.args(remapping).args(kept.map(|it| self.here.layout.expand(it)));
        compiler.args(["-Zunpretty=expanded", "--cap-lints=allow"]).env("RUSTC_BOOTSTRAP", "1");
        compiler
    }

    fn expansion_recorder(&self) -> Recorder<'_> {
        let mut recorder = self.recorder();
        recorder.pages.iter_mut().for_each(|it| it.is_only_expanding = true);
        recorder
    }

    /// Whether the crate may embed one of these paths from `env!`, rather than only include files by it.
    ///
    /// The crate is expanded with a marker in each path. `include!` and its relatives consume the path. If
    /// the marker survives into the expanded source, the crate can embed the path or compute from it.
    pub(crate) fn embeds_path(&self, paths: &[(String, Rooted)]) -> bool {
        let (mut compiler, marker) = (self.expanding_command(Vec::new()), marker());
        let with_marker =
            |root| format!("{marker}{}", self.here.layout.given(root).unwrap_or_default());
        let marked = |value| self.here.layout.with_traded_names(value).expand(with_marker);
        compiler.envs(paths.iter().map(|(name, value)| (name, marked(value))));
        let mut is_kept = false;
        let mut search =
            |source: &[u8], _: &[u8]| is_kept |= memmem::find(source, marker.as_bytes()).is_some();
        !self.search_expansion(compiler, &mut search) || is_kept
    }

    /// Calls `search` with each chunk of the expanded source, with and without the overlap. Returns whether
    /// the expansion succeeded. The compiler is killed before a macro can have a side effect.
    pub(crate) fn search_expansion(
        &self,
        compiler: Command,
        search: &mut dyn FnMut(&[u8], &[u8]),
    ) -> bool {
        let mut tail = Vec::new();
        let output = &mut |stream, bytes: &[u8]| {
            if stream == Stream::Stdout {
                tail.drain(..tail.len().saturating_sub(OVERLAP_BYTES));
                tail.extend(bytes);
                search(&tail, bytes);
            }
        };
        let mode = RunMode::Repeat { timeout: SEARCH_TIMEOUT, spoofed: false };
        let execution = Self { observer: Observer { mode, ..self.observer }, ..*self };
        let sink = &mut ExpansionSink { recorder: self.expansion_recorder(), output };
        execution.observe(compiler, &[], sink).is_ok_and(|ended| ended.status.success())
    }

    /// Expands the crate's macros, and hashes the expanded source together with the diagnostics.
    pub(crate) fn expansion(&self, has_stable_names: bool) -> Result<Outcome, Uncacheable> {
        let (layout, mut discard) = (self.here.layout, |_, _: &[u8]| ());
        let remap = Remap::new(self.recipe, layout);
        let remap = if has_stable_names { remap } else { remap.turned_off() };
        let (mut source, mut messages) =
            (blake3::Hasher::new(), Messages::new(Some(&remap), &mut discard));
        let output = &mut |stream, bytes: &[u8]| match stream {
            Stream::Stdout => _ = source.update(bytes),
            Stream::Stderr => messages.take(stream, bytes),
        };
        let mut sink = ExpansionSink { recorder: self.expansion_recorder(), output };
        let ended =
            self.observe(self.expanding_command(remap.for_rustc()), &remap.for_c(false), &mut sink);
        let status = ended.map_err(|error| Uncacheable(error.to_string()))?.status;
        let readings = sink.recorder.finish()?;
        if !status.success() {
            return Err(Uncacheable(format!("expanding its macros failed with {status}")));
        }
        let printed = (Digest::from(source.finalize()), messages.rooted(Stream::Stderr, layout)?);
        let expansion = Some(Digest::of_value("expansion", &printed));
        Ok(Outcome { readings, expansion, ..Outcome::default() })
    }
}
