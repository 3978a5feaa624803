//! Running a hit again, and comparing the two. The build goes on with the new run's files.

use shippy_unit::{Reason, Record, UnitResult};

use super::{OutputsGuard, run_observed};
use crate::cache::{Completed, Context, Hit, Unit, materialize, record::record, serve};
use crate::{history::Verified, report::Fault};

const MAX_NAMED: usize = 5;

/// The files and parts that differ. Standard error is left out: it is no input of anything, and varies
/// with the terminal's width.
fn differences(cached: &UnitResult, fresh: &UnitResult) -> Vec<String> {
    let fresh = UnitResult { stderr: cached.stderr.clone(), ..fresh.clone() };
    let files = cached.differing_files(&fresh).take(MAX_NAMED).map(ToString::to_string);
    files.chain(cached.differing_parts(&fresh).map(String::from)).collect()
}

/// `None` if the hit's files are needed again after the run, and cannot be restored.
pub fn verify(cx: &Context, unit: &Unit, outputs: &OutputsGuard, hit: Hit) -> Option<Completed> {
    let unproven = |hit: Hit, why: String, needs_replay| {
        materialize::restore(cx, unit, &hit.stored.record.result).then_some(())?;
        let mut completed = serve(cx, unit, hit);
        completed.reasons.push(Reason::NotVerified(why));
        Some(Completed { verified: Some(Verified::Unproven), needs_replay, ..completed })
    };
    let observed = match run_observed(cx, unit, outputs, None) {
        Ok(observed) => observed,
        Err(why) => {
            cx.link.warn(Fault::Observing, format_args!("{why}; hits cannot be verified"));
            return unproven(hit, why, true);
        }
    };
    let cached = &hit.stored.record.result;
    let how = match &observed.finished.record {
        Ok(Record { result, .. }) => match differences(cached, result) {
            parts if parts.is_empty() => {
                let verified = Some(Verified::Same);
                return Some(Completed { verified, needs_replay: false, ..serve(cx, unit, hit) });
            }
            // With the files that this system linked, no dependent would be a hit to verify.
            _ if cached.linked_with.is_some() && cached.linked_with != result.linked_with => {
                return unproven(hit, "it was linked on another system".into(), false);
            }
            parts => format!("in {}", parts.join(", ")),
        },
        Err(why) => format!("as {why}"),
    };
    let reason = Reason::HitDiffers(how);
    Some(Completed {
        root_cause: reason.as_root_cause(),
        verified: Some(Verified::Differed),
        ..record(cx, unit, observed, vec![reason])
    })
}
