//! Expanding a crate's macros once more, without compiling it.

use std::process::Command;
use std::time::Duration;

use memchr::memmem;
use shippy_observe::{Event, EventSink, Observer, RunMode, Stream};
use shippy_unit::{Digest, Rooted};

use super::messages::{Echo, Messages};
use crate::reads::Recorder;
use crate::second_run::Outcome;
use crate::{Execution, Remap};
use shippy_inputs::Reason;

/// Leads back to `/`, and is in no real text. Kept in pieces so that it is not in this crate either.
fn detour() -> String {
    ["/./", "/.//", "/.///", "/."].concat()
}

/// The expanded source is searched in pieces that overlap by this much, which is more than any path has.
const OVERLAP_BYTES: usize = 8 << 10;
/// An expansion that takes longer is stuck.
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
        self.recorder.fault.is_some()
    }
}

impl Execution<'_> {
    /// The compilation's command, changed to print the expanded source and to write nothing.
    pub(crate) fn expanding_command(&self, remapping: Vec<String>) -> Command {
        const WRITES: [&str; 3] = ["--emit", "--json", "--cap-lints"];
        let (mut compiler, arguments) = (self.command(), self.recipe.arguments());
        let kept = arguments.iter().flat_map(|it| it.without(|item| WRITES.contains(&item.option)));
        compiler.args(remapping).args(kept.map(|it| self.here.layout.expand(it)));
        compiler.args(["-Zunpretty=expanded", "--cap-lints=allow"]).env("RUSTC_BOOTSTRAP", "1");
        compiler
    }

    /// Whether the crate keeps one of these paths, which it got from `env!`, or only includes files through
    /// them. Any doubt counts as keeping.
    ///
    /// A detour is written into each path. `include!` and its relatives use the path up. If the detour is
    /// anywhere in the expanded source, the crate can keep the path or compute from it.
    pub(crate) fn keeps_a_path(&self, paths: &[(String, Rooted)]) -> bool {
        let (mut compiler, detour) = (self.expanding_command(Vec::new()), detour());
        let with_detour =
            |root| format!("{detour}{}", self.here.layout.given(root).unwrap_or_default());
        compiler.envs(paths.iter().map(|(name, value)| (name, value.expand(with_detour))));
        let mut is_kept = false;
        let mut search =
            |source: &[u8], _: &[u8]| is_kept |= memmem::find(source, detour.as_bytes()).is_some();
        !self.search_expansion(compiler, &mut search) || is_kept
    }

    /// Hands `search` each piece of the source that this command prints: with the overlap, and without. Says
    /// whether that was all. The compiler is killed before a macro can have an effect.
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
        let ended = execution.observe(
            compiler,
            &[],
            &mut ExpansionSink { recorder: self.recorder(), output },
        );
        ended.is_ok_and(|ended| ended.status.success())
    }

    /// What the macros give here, with what they print.
    pub(crate) fn expansion(&self, has_stable_names: bool) -> Result<Outcome, Reason> {
        let (layout, mut unheard) = (self.here.layout, |_, _: &[u8]| ());
        let remap = Remap::new(self.recipe, layout);
        let remap = if has_stable_names { remap } else { remap.turned_off() };
        let (mut source, mut messages) =
            (blake3::Hasher::new(), Messages::new(Some(&remap), &mut unheard));
        let output = &mut |stream, bytes: &[u8]| match stream {
            Stream::Stdout => _ = source.update(bytes),
            Stream::Stderr => messages.take(stream, bytes),
        };
        let mut sink = ExpansionSink { recorder: self.recorder(), output };
        let ended =
            self.observe(self.expanding_command(remap.for_rustc()), &remap.for_c(false), &mut sink);
        let status = ended.map_err(|error| Reason(error.to_string()))?.status;
        let readings = sink.recorder.finish()?;
        if !status.success() {
            return Err(Reason(format!("expanding its macros failed with {status}")));
        }
        let printed = (Digest::from(source.finalize()), messages.rooted(Stream::Stderr, layout)?);
        let expansion = Some(Digest::of_value("expansion", &printed));
        Ok(Outcome { readings, expansion, ..Outcome::default() })
    }
}
