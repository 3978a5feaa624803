//! What the agent and a wrapper both do with a unit once the cache has completed it.

use std::process::ExitStatus;
use std::{io, time::Instant};

use serde::{Deserialize, Serialize};
use shippy_unit::Digest;

use crate::cache::{self, Completed, Context, Miss, Unit};
use crate::explain::{self, Diagnosis};
use crate::history::{Cause, JournalEntry, UnitReport};
use crate::{cargo::Call, local::Store, logging::OrLog, prime, remote::Link, session::Session};

/// A miss that the agent found for a relay. The wrapper that the relay becomes goes on from here.
#[derive(Serialize, Deserialize)]
pub struct Handoff {
    pub unit: Unit,
    pub miss: Miss,
}

/// Lets explaining and priming consume the outcome, gives it to cargo, and reports it.
pub fn conclude(
    cx: &Context,
    unit: &Unit,
    mut completed: Completed,
    mut diagnosis: Diagnosis,
    start: Instant,
) -> io::Result<ExitStatus> {
    prime::schedule(cx, unit, &completed);
    explain::remember(cx, unit, &completed, &mut diagnosis);
    cache::finish(cx, unit, &mut completed);
    let id = Some(explain::id_of(&unit.recipe));
    let entry = journal_entry(cx.call, &completed, id, diagnosis.causes, start);
    let entry = JournalEntry { variant: Some(explain::variant_of(&unit.recipe)), ..entry };
    report(cx.session, cx.link, entry, completed)
}

pub fn journal_entry(
    call: &Call,
    completed: &Completed,
    id: Option<Digest>,
    causes: Vec<Cause>,
    start: Instant,
) -> JournalEntry {
    let (package, kind, seconds) =
        (call.package(), call.report_kind(), start.elapsed().as_secs_f64());
    let says_more =
        |name: &&str| *name != package.replace('-', "_") && !name.starts_with("build_script_");
    let target =
        Some(call.crate_name()).filter(|it| !it.is_empty() && says_more(it)).map(String::from);
    let Completed { outcome, verified, .. } = *completed;
    let mut entry = JournalEntry {
        report: UnitReport { package, kind, outcome, reason: String::new(), seconds, verified },
        version: call.version().into(),
        target,
        variant: None,
        id,
        original_seconds: completed.original_seconds(),
        causes: completed.root_cause.clone().map_or(causes, |it| vec![Cause::Own(it)]),
        reasons: Vec::new(),
    };
    completed.reasons.iter().cloned().for_each(|reason| entry.add_reason(reason));
    entry
}

/// Under plain cargo, a wrapper writes the journal itself, so that it is complete when cargo ends.
pub fn report(
    session: &Session,
    link: &Link,
    entry: JournalEntry,
    completed: Completed,
) -> io::Result<ExitStatus> {
    let UnitReport { outcome, reason, .. } = &entry.report;
    log::info!("{}: {outcome}{}{reason}", entry.title(), if reason.is_empty() { "" } else { ": " });
    let entry = [entry];
    if (session.is_joined || !link.has_agent())
        && let Some(store) = Store::open(&session.store).or_log("cannot record a unit")
    {
        store.add_to_totals(&entry).or_log("cannot count a unit");
        if let Some(build) = &session.journal {
            store.write_journal(build, &entry).or_log("cannot write the journal");
        }
    }
    let [entry] = entry;
    link.done(entry, completed.sharing);
    completed.status
}
