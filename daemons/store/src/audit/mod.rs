//! Deciding whether a recipe's runs are enough to publish its result.
//!
//! An [`Audit`] is a state machine with no I/O, clock or randomness. It is told what happened, and
//! answers with the next [`Step`] and the [`Effect`]s to apply first. It asks for these runs:
//!
//! 1. A first run. That is enough if its runner's pool publishes alone and the run is not sampled.
//! 2. A second run on another runner. If the two agree, the first is verified.
//! 3. Otherwise two runs by *arbiters*, which are runners with more trust. The first of those decides.
//!
//! All this comes before publishing. So a second run looks like any other to its worker, and no
//! look-up shows that the unit has been run before.

pub mod rules;
mod run;
mod runner;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::anyhow;

use crate::error::RunError;
use run::CheckedRun;
pub use run::{Attempt, VerifiedRun};
pub use runner::{Role, Runner, RunnerId};

/// A recipe runs once, and again while it was given a variable that it did not read.
const MAX_FIRST_RUNS: usize = 3;
/// A job that workers have lost this many times may be what kills them.
const MAX_LOSSES: usize = 3;
/// Past this many in a row, a run that is given back counts as lost, so that no worker can hold it for ever.
const MAX_GIVEN_BACK: usize = 10;

/// What the caller must do next.
pub enum Step<F> {
    /// Run the recipe on a runner that [`Audit::role`] admits, and call [`Audit::on_attempt`], or
    /// [`Audit::on_error`] if that cannot be done.
    Run(Audit<F>),
    /// Decide by chance whether the first run is checked, and call [`Sampling::decide`].
    Sample(Sampling<F>),
    Done(Result<VerifiedRun<F>, RunError>),
}

/// What the caller must apply before the next step.
pub enum Effect {
    /// Leave these variables out of every further run.
    DropVariables(BTreeSet<String>),
    /// Add a finding to a runner's record.
    Record(Arc<Runner>, Finding),
    /// Count that the second run agreed with the first.
    Agreed,
    /// Count that these runners' first and second runs differed.
    Differed([Arc<Runner>; 2]),
    /// Count that no second run could be finished to check this runner's.
    Abandoned(Arc<Runner>),
}

/// What an audit learnt about one runner.
#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Agreed,
    /// The arbiters' two runs differed too, so the recipe is at fault.
    Varies,
    /// No arbiter had more trust than this runner.
    Unsettled,
    /// The arbiters got something else, but the recipe may have varied on purpose.
    Overruled,
    /// The arbiters got something else, and the recipe cannot have varied.
    Lied,
    /// The runner did not finish the run, for this reason.
    Lost(String),
}

/// What one runner says that the recipe gives.
struct Report<F> {
    runner: Arc<Runner>,
    outcome: Result<Box<CheckedRun<F>>, String>,
}

impl<F> Report<F> {
    fn agrees_with(&self, other: &Self) -> bool {
        match (&self.outcome, &other.outcome) {
            (Ok(one), Ok(other)) => one.agrees_with(other),
            (one, other) => one.is_err() && other.is_err(),
        }
    }

    /// Ends the audit with this report as the truth.
    fn accept(self, seconded_by: Option<Arc<Runner>>) -> Step<F> {
        let Self { runner, outcome } = self;
        let verified = outcome.map(|run| VerifiedRun { run, runner, seconded_by });
        Step::Done(verified.map_err(RunError::Failed))
    }
}

/// Which run the audit waits for.
enum Phase<F> {
    First {
        /// How many runs have left a variable unread.
        repeats: usize,
    },
    Second {
        first: Report<F>,
    },
    Arbitration {
        /// The first and second runs, which differ.
        parties: [Report<F>; 2],
        /// Arbiters must have more trust than both parties. If there are none, this becomes true,
        /// and more than the less trusted party is enough.
        is_relaxed: bool,
        /// The first of the arbiters' two runs, once it is made.
        ruling: Option<Report<F>>,
    },
}

pub struct Audit<F> {
    phase: Phase<F>,
    losses: usize,
    lost_by: Vec<RunnerId>,
}

/// An audit whose first run is enough to publish, unless it is sampled.
pub struct Sampling<F> {
    audit: Audit<F>,
    first: Report<F>,
}

impl<F> Sampling<F> {
    pub fn runner(&self) -> &Runner {
        &self.first.runner
    }

    pub fn decide(self, is_sampled: bool) -> Step<F> {
        match is_sampled {
            true => Step::Run(Audit { phase: Phase::Second { first: self.first }, ..self.audit }),
            false => self.first.accept(None),
        }
    }
}

impl<F> Audit<F> {
    /// `losses` is how many times workers lost this job in earlier audits.
    pub fn new(losses: usize) -> Self {
        Self { phase: Phase::First { repeats: 0 }, losses, lost_by: Vec::new() }
    }

    /// The role of the next run.
    pub fn role(&self) -> Role {
        match &self.phase {
            Phase::First { .. } => Role::First,
            Phase::Second { first } => Role::Second(first.runner.id),
            Phase::Arbitration { parties, is_relaxed, .. } => {
                let [one, other] = parties.each_ref().map(|party| party.runner.trust());
                Role::Arbiter(if *is_relaxed { one.min(other) } else { one.max(other) })
            }
        }
    }

    /// The runners that have lost a run in this audit, and should get another only as a last resort.
    pub fn lost_by(&self) -> &[RunnerId] {
        &self.lost_by
    }

    pub fn on_attempt(
        mut self,
        runner: Arc<Runner>,
        attempt: Attempt<F>,
        effects: &mut Vec<Effect>,
    ) -> Step<F> {
        if !self.role().admits(&runner) {
            let error = anyhow!("{} was given a run that it may not make", runner.name);
            return Step::Done(Err(error.into()));
        }
        let outcome = match (attempt, &mut self.phase) {
            (Attempt::Succeeded(run), _) => Ok(run),
            (Attempt::Failed(reason), _) => Err(reason),
            // All reports must be about the same inputs, so only a first run may change them.
            (Attempt::UnreadVariables(names), Phase::First { repeats })
                if *repeats + 1 < MAX_FIRST_RUNS =>
            {
                *repeats += 1;
                effects.push(Effect::DropVariables(names));
                return Step::Run(self);
            }
            (Attempt::UnreadVariables(_), _) => {
                Err(format!("each of {MAX_FIRST_RUNS} runs left a variable unread"))
            }
            (Attempt::Lost(why), _) => return self.on_loss(runner, why, effects),
            (Attempt::Undelivered, _) => return Step::Run(self),
            (Attempt::GivenBack, _) if self.lost_by.len() >= MAX_GIVEN_BACK => {
                return self.on_loss(runner, "it was given back too often".into(), effects);
            }
            (Attempt::GivenBack, _) => {
                self.lost_by.push(runner.id);
                return Step::Run(self);
            }
        };
        self.on_report(Report { runner, outcome }, effects)
    }

    /// The run that was asked for cannot be made.
    pub fn on_error(self, error: RunError, effects: &mut Vec<Effect>) -> Step<F> {
        match (self.phase, error) {
            // The first runner's word was enough, and the audit has found nothing against it.
            (Phase::Second { first }, error) if first.runner.pool.publishes_alone => {
                if !matches!(error, RunError::NoRunner) {
                    effects.push(Effect::Abandoned(first.runner.clone()));
                }
                first.accept(None)
            }
            (Phase::Arbitration { parties, is_relaxed: false, .. }, RunError::NoRunner) => {
                let phase = Phase::Arbitration { parties, is_relaxed: true, ruling: None };
                Step::Run(Self { phase, ..self })
            }
            (Phase::Arbitration { parties, .. }, RunError::NoRunner) => {
                effects.extend(parties.map(|it| Effect::Record(it.runner, Finding::Unsettled)));
                failed("two runs of it differed, and no runner has more trust than theirs")
            }
            (_, error) => Step::Done(Err(error)),
        }
    }

    fn on_loss(mut self, runner: Arc<Runner>, why: String, effects: &mut Vec<Effect>) -> Step<F> {
        let reason = format!("workers lost it {MAX_LOSSES} times, the last because {why}");
        self.losses += 1;
        self.lost_by.push(runner.id);
        effects.push(Effect::Record(runner, Finding::Lost(why)));
        match self.losses {
            ..MAX_LOSSES => Step::Run(self),
            _ => self.on_error(RunError::Failed(reason), effects),
        }
    }

    fn on_report(self, report: Report<F>, effects: &mut Vec<Effect>) -> Step<F> {
        let phase = match self.phase {
            Phase::First { .. } if report.runner.pool.publishes_alone => {
                return Step::Sample(Sampling { audit: self, first: report });
            }
            Phase::First { .. } => Phase::Second { first: report },
            Phase::Second { first } if first.agrees_with(&report) => {
                let agreed = |it: &Report<F>| Effect::Record(it.runner.clone(), Finding::Agreed);
                effects.extend([Effect::Agreed, agreed(&first), agreed(&report)]);
                return first.accept(Some(report.runner));
            }
            Phase::Second { first } => {
                effects.push(Effect::Differed([first.runner.clone(), report.runner.clone()]));
                Phase::Arbitration { parties: [first, report], is_relaxed: false, ruling: None }
            }
            Phase::Arbitration { parties, is_relaxed, ruling: None } => {
                Phase::Arbitration { parties, is_relaxed, ruling: Some(report) }
            }
            Phase::Arbitration { parties, ruling: Some(ruling), .. } => {
                return settle(&parties, ruling, &report, effects);
            }
        };
        Step::Run(Self { phase, ..self })
    }
}

/// Judges the parties by the arbiters' two runs. A recipe that gives those two results blames nobody.
fn settle<F>(
    parties: &[Report<F>; 2],
    ruling: Report<F>,
    repeat: &Report<F>,
    effects: &mut Vec<Effect>,
) -> Step<F> {
    let is_repeatable = ruling.agrees_with(repeat);
    let arbiters_trust = ruling.runner.trust().min(repeat.runner.trust());
    let cannot_vary = ruling.outcome.as_ref().is_ok_and(|run| run.cannot_vary);
    for party in parties {
        let finding = match () {
            () if !is_repeatable => Finding::Varies,
            () if party.agrees_with(&ruling) => Finding::Agreed,
            () if party.runner.trust() >= arbiters_trust => Finding::Unsettled,
            // A failure is no lie: it can have many honest causes, and publishes nothing.
            () if cannot_vary && party.outcome.is_ok() => Finding::Lied,
            () => Finding::Overruled,
        };
        effects.push(Effect::Record(party.runner.clone(), finding));
    }
    let mut others = parties.iter().chain([repeat]);
    let second = others
        .find(|it| it.runner.id.party() != ruling.runner.id.party() && it.agrees_with(&ruling));
    match (ruling.runner.pool.publishes_alone, second) {
        (true, _) => ruling.accept(None),
        (false, Some(second)) => ruling.accept(Some(second.runner.clone())),
        (false, None) => failed("no two runners of it agreed"),
    }
}

fn failed<F>(reason: &str) -> Step<F> {
    Step::Done(Err(RunError::Failed(reason.into())))
}
