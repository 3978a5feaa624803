//! Running a test that has missed.

use std::io::{self, PipeReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use shippy_observe::{PRELOAD, Stream};
use shippy_record::{FinishedTest, Surroundings};
use shippy_unit::{Digest, Read, Reason, Surrounding, Value};

use super::{Observed, execution, leftovers, pass_on};
use crate::cache::{Completed, Context, Miss, Unit, record::record};
use crate::{logging::OrLog, process};

/// A test that was started again after this long is not observed for its next few runs.
const MAX_LOST_TIME: Duration = Duration::from_secs(1);
const RUNS_WITHOUT_OBSERVING: u32 = 8;

pub enum TestOutcome {
    Completed(Box<Completed>),
    /// The test has not run, or was killed before observing could change it.
    MustRunPlainly(Reason),
}

pub fn run_test(cx: &Context, unit: &Unit, miss: &Miss) -> TestOutcome {
    // It holds across edits, which seldom change what a test needs.
    let note = Digest::of_value("runs plainly", &(unit.recipe.package(), &unit.recipe.action));
    let remember = |runs: u32, why: &str| cx.store.put_answer(note, &format!("{runs} {why}"));
    let noted = cx.store.answer(note).unwrap_or_default();
    if let Some((Ok(runs @ 1..), why)) =
        noted.split_once(' ').map(|(runs, why)| (runs.parse::<u32>(), why))
    {
        remember(runs - 1, why);
        return TestOutcome::MustRunPlainly(Reason::NotStorable(format!("in a recent run, {why}")));
    }
    let start = Instant::now();
    let FinishedTest { finished, must_restart, open_streams } = match observe(cx, unit) {
        Ok(finished) => finished,
        Err(error) => return TestOutcome::MustRunPlainly(Reason::Bypassed(error.to_string())),
    };
    if let (true, Err(why)) = (must_restart, &finished.record) {
        if start.elapsed() > MAX_LOST_TIME {
            remember(RUNS_WITHOUT_OBSERVING, &why.0);
        }
        return TestOutcome::MustRunPlainly(Reason::NotStorable(why.0.clone()));
    }
    open_streams.into_iter().for_each(keep_copying);
    let reasons =
        [Reason::Missed].into_iter().chain(miss.has_other_key.then_some(Reason::OtherKeyOnBox));
    let observed = Observed { finished, second_run_failure: None };
    TestOutcome::Completed(record(cx, unit, observed, reasons.collect()).into())
}

fn observe(cx: &Context, unit: &Unit) -> anyhow::Result<FinishedTest> {
    let (library, preload) = process::memory_file(PRELOAD)?;
    let is_present = |it: &Surrounding| {
        cx.build_context(unit).value(&Read::Surrounding(*it)) != Ok(Value::Absent)
    };
    let present =
        &Vec::from_iter([Surrounding::Input, Surrounding::Terminal].into_iter().filter(is_present));
    let surroundings = Surroundings { present, kill: &process::kill_descendants };
    let run = || execution(cx, unit, &preload).run_test(surroundings, &mut pass_on);
    leftovers::outliving_signals(&library, run).map_err(|error| anyhow::anyhow!("{error}"))
}

/// A process that a test has left behind goes on printing to cargo's streams, as it would under cargo.
fn keep_copying((pipe, stream): (PipeReader, Stream)) {
    let to: Stdio =
        if stream == Stream::Stdout { io::stdout().into() } else { io::stderr().into() };
    let copier = Command::new("cat").stdin(pipe).stdout(to).stderr(Stdio::null()).spawn();
    copier.or_log("cannot pass on what a test's child prints");
}
