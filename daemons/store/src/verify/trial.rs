//! From a job's turn to a run that may be published: retries, second opinions and audits.
//!
//! An audit comes before publishing. So it is an order like any other, and no look-up shows a worker
//! that its run has been done before.

use std::sync::Arc;

use shippy_messages::principal::{Caller, PrincipalId};
use shippy_messages::records::Maker;
use shippy_unit::{Digest, Key, Manifest};

use super::attempt::{Attempt, Made, Task};
use super::{Setback, Turn, class, describe};
use crate::blobs::Arrival;
use crate::fleet::roster::{Part, Runner, RunnerId, Wish};
use crate::fleet::{Finding, Seat};
use crate::index::results::Entry;
use crate::lock;
use crate::queue::JobId;

/// A recipe runs once, and again while it was given a variable that it did not read.
const MOST_RUNS: usize = 3;
/// A run that this many workers have lost may be what kills them.
const MOST_LOSSES: usize = 3;

/// A run whose runners' word is enough to publish it. Only a [`Trial`] makes one.
pub struct Upheld {
    made: Box<Made>,
    asked_by: Caller,
    by: Arc<Runner>,
    seconded_by: Option<Arc<Runner>>,
}

impl Upheld {
    pub fn key(&self) -> Key {
        self.made.entry.key()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.made.manifest
    }

    pub fn workers(&self) -> impl Iterator<Item = PrincipalId> {
        [&self.by].into_iter().chain(&self.seconded_by).filter_map(|runner| match runner.id {
            RunnerId::Worker(id) => Some(id),
            RunnerId::Box => None,
        })
    }

    pub fn makers(&self) -> (Maker, Option<Maker>) {
        let maker = |runner: &Arc<Runner>| match runner.id {
            RunnerId::Box => Maker::Box {},
            RunnerId::Worker(_) => Maker::Worker { name: runner.name.clone() },
        };
        (maker(&self.by), self.seconded_by.as_ref().map(maker))
    }

    /// The last is the system image that it ran on.
    pub fn into_parts(self) -> (Entry, Vec<Arrival>, Caller, Digest) {
        (self.made.entry, self.made.files, self.asked_by, self.made.image)
    }
}

/// What one runner says that the recipe gives.
struct Opinion {
    runner: Arc<Runner>,
    outcome: Result<Box<Made>, String>,
}

impl Opinion {
    fn agrees_with(&self, other: &Self) -> bool {
        match (&self.outcome, &other.outcome) {
            (Ok(one), Ok(other)) => one.entry.agrees_with(&other.entry),
            (one, other) => one.is_err() && other.is_err(),
        }
    }
}

pub(super) struct Trial<'a> {
    task: Task<'a>,
    job: JobId,
    wish: Wish,
    /// The one that came with the turn.
    seat: Option<Seat>,
}

impl<'a> Trial<'a> {
    pub fn new(task: Task<'a>, Turn { job, class: queued_as, seat }: Turn) -> Self {
        let wish = Wish::first(class(task.asked_by, task.recipe));
        Self { seat: seat.filter(|_| wish.class == queued_as), task, job, wish }
    }

    pub async fn decide(mut self) -> Result<Upheld, Setback> {
        let first = self.ask(Part::First).await?;
        let is_alone = first.runner.pool.publishes_alone;
        if is_alone && !self.task.store.fleet.picks_for_audit(&first.runner) {
            return self.uphold(first, None);
        }
        let second = match self.ask(Part::Second(first.runner.id)).await {
            Err(Setback::NoRunner(_)) if is_alone => return self.uphold(first, None),
            // Its word was enough, and the audit found nothing against it.
            Err(_) if is_alone => {
                let (worker, unit) = (&first.runner.name, describe(self.task.recipe));
                log::warn!("no second run of {unit} could be finished, so {worker} is not audited");
                lock(&self.task.store.activity).audits.abandoned += 1;
                return self.uphold(first, None);
            }
            second => second?,
        };
        if !first.agrees_with(&second) {
            lock(&self.task.store.activity).audits.differed += 1;
            return self.settle([first, second]).await;
        }
        lock(&self.task.store.activity).audits.agreed += 1;
        for opinion in [&first, &second] {
            self.note(opinion, Finding::Agreed).await?;
        }
        self.uphold(first, Some(second.runner))
    }

    /// Runners with more trust run it twice. A recipe that gives them two results blames nobody.
    async fn settle(mut self, parties: [Opinion; 2]) -> Result<Upheld, Setback> {
        let unit = describe(self.task.recipe);
        let [one, other] = parties.each_ref().map(|it| &it.runner);
        log::warn!("{} and {} differ about {unit}", one.name, other.name);
        let trusts = [one.trust().max(other.trust()), one.trust().min(other.trust())];
        let Some((ruling, check)) = self.arbitrate(trusts).await? else {
            for party in &parties {
                self.note(party, Finding::Unsettled).await?;
            }
            return Err(Setback::Failed(
                "two runs of it differed, and no runner has more trust than theirs".into(),
            ));
        };
        let (is_steady, trust) =
            (ruling.agrees_with(&check), ruling.runner.trust().min(check.runner.trust()));
        for party in &parties {
            // A failure can have many honest causes, and publishes nothing.
            let is_a_lie =
                party.outcome.is_ok() && ruling.outcome.as_ref().is_ok_and(|it| it.cannot_vary);
            let finding = match () {
                () if !is_steady => Finding::Varies,
                () if party.agrees_with(&ruling) => Finding::Agreed,
                () if party.runner.trust() >= trust => Finding::Unsettled,
                () if is_a_lie => Finding::Lied(unit.clone()),
                () => Finding::Overruled,
            };
            self.note(party, finding).await?;
        }
        let mut others = parties.iter().chain([&check]);
        let second = others.find(|it| it.runner.id != ruling.runner.id && it.agrees_with(&ruling));
        match (ruling.runner.pool.publishes_alone, second) {
            (true, _) => self.uphold(ruling, None),
            (false, Some(second)) => self.uphold(ruling, Some(second.runner.clone())),
            (false, None) => Err(Setback::Failed("no two runners of it agreed".into())),
        }
    }

    /// Two runs by runners with more than the first of these trusts that any has more than.
    async fn arbitrate(&mut self, trusts: [u16; 2]) -> Result<Option<(Opinion, Opinion)>, Setback> {
        for part in trusts.map(Part::Arbiter) {
            match async { Ok((self.ask(part).await?, self.ask(part).await?)) }.await {
                Err(Setback::NoRunner(_)) => {}
                both => return both.map(Some),
            }
        }
        Ok(None)
    }

    async fn ask(&mut self, part: Part) -> Result<Opinion, Setback> {
        let (store, mut runs) = (self.task.store, 0);
        loop {
            let wish = Wish { part, ..self.wish.clone() };
            let seat = match self.seat.take() {
                Some(seat) => Some(seat),
                None => store.fleet.seat(wish).await,
            };
            let seat = seat.ok_or_else(|| Setback::NoRunner(self.wish.class.clone()))?;
            let runner = seat.runner.clone();
            let outcome = match self.task.attempt(seat).await? {
                Attempt::Made(made) => Ok(made),
                Attempt::Failed(reason) => Err(reason),
                // Every opinion must be about the same run, so only the first may change it.
                Attempt::LeftUnread(names)
                    if matches!(part, Part::First) && runs + 1 < MOST_RUNS =>
                {
                    self.task.inputs.variables.retain(|name, _| !names.contains(name));
                    runs += 1;
                    continue;
                }
                Attempt::LeftUnread(_) => {
                    Err(format!("each of {MOST_RUNS} runs left a variable unread"))
                }
                Attempt::Lost(why) => {
                    self.lost_by(&runner, &why).await?;
                    continue;
                }
                Attempt::Unheard => continue,
            };
            return Ok(Opinion { runner, outcome });
        }
    }

    async fn lost_by(&mut self, runner: &Runner, why: &str) -> Result<(), Setback> {
        let (store, mut losses) = (self.task.store, 0);
        log::warn!(
            "the worker {} lost a run of {}: {why}",
            runner.name,
            describe(self.task.recipe)
        );
        store.queue.send_modify(|queue| losses = queue.count_loss(self.job));
        store.fleet.note(&store.index, runner, Finding::Lost).await?;
        self.wish.rather_not.push(runner.id);
        match losses {
            ..MOST_LOSSES => Ok(()),
            _ => Err(Setback::Failed(format!(
                "workers lost it {MOST_LOSSES} times, the last because {why}"
            ))),
        }
    }

    async fn note(&self, opinion: &Opinion, finding: Finding) -> anyhow::Result<()> {
        self.task.store.fleet.note(&self.task.store.index, &opinion.runner, finding).await
    }

    fn uphold(
        &self,
        Opinion { runner, outcome }: Opinion,
        seconded_by: Option<Arc<Runner>>,
    ) -> Result<Upheld, Setback> {
        let (made, asked_by) = (outcome.map_err(Setback::Failed)?, self.task.asked_by.clone());
        Ok(Upheld { made, asked_by, by: runner, seconded_by })
    }
}
