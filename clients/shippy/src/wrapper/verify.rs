//! Running a hit again, and comparing the two. The build goes on with the new run's files.

use shippy_unit::{Record, UnitResult};

use super::{Ending, Work};
use crate::history::{Cause, Verified};
use crate::protocol::Fault;

const MOST_NAMED: usize = 5;

/// Standard error is left out: it is no input of anything, and varies with the terminal's width.
fn differences(cached: &UnitResult, fresh: &UnitResult) -> Vec<String> {
    let fresh = UnitResult { stderr: cached.stderr.clone(), ..fresh.clone() };
    let files = cached.differing_files(&fresh).take(MOST_NAMED).map(ToString::to_string);
    files.chain(cached.differing_parts(&fresh).map(String::from)).collect()
}

fn unproven(hit: Ending, why: &str) -> Ending {
    Ending {
        verified: Some(Verified::Unproven),
        ..hit.noting(&format!("it is not verified: {why}"))
    }
}

impl Work<'_> {
    /// `cached` has been restored, and `hit` gives the ending that it would have had.
    pub(super) fn verify(
        &self,
        cached: &UnitResult,
        hit: impl FnOnce() -> Ending,
    ) -> Option<Ending> {
        let _busy = self.store.be_busy();
        self.claim_outputs();
        let finished = match self.observed() {
            Ok(finished) => finished,
            Err(why) => {
                self.agent.warn(Fault::Observing, format_args!("{why}; hits cannot be verified"));
                self.restore(cached).ok()?.then_some(())?;
                return Some(unproven(self.replay(cached, hit()), &why));
            }
        };
        let how = match &finished.record {
            Ok(Record { result, .. }) => match differences(cached, result) {
                parts if parts.is_empty() => {
                    return Some(Ending { verified: Some(Verified::Same), ..hit() });
                }
                // With this system's own, nothing that is built on it would be a hit to verify.
                _ if cached.linked_with.is_some() && cached.linked_with != result.linked_with => {
                    self.restore(cached).ok()?.then_some(())?;
                    return Some(unproven(hit(), "it was linked on another system"));
                }
                parts => format!("in {}", parts.join(", ")),
            },
            Err(why) => format!("as {why}"),
        };
        let reason = format!("its hit differs from a new run, {how}");
        Some(Ending {
            causes: vec![Cause::Own(reason.clone())],
            verified: Some(Verified::Differed),
            ..self.keep(finished, &reason)
        })
    }
}
