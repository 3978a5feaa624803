//! Who can run what, and who has which run until when. There is no I/O here, and no clock.
//!
//! A *seat* is room for one run. A runner offers it, a job takes it, and for a worker it then becomes
//! a lease. No seat's id is ever used again, so a late answer can be taken for no other run's.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_daemon::config::Pool;
use shippy_messages::principal::PrincipalId;
use shippy_unit::Digest;

use crate::queue::Class;

pub type SeatId = Digest;

/// A worker that has no seat counts as connected for this long, in which it asks for the next.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RunnerId {
    /// The box's own sandbox.
    Box,
    Worker(PrincipalId),
}

#[derive(Debug, Clone)]
pub struct Runner {
    pub id: RunnerId,
    pub name: String,
    pub pool: Pool,
    /// Those that match the box's. `None` for the box itself.
    pub toolchains: Option<BTreeSet<Digest>>,
    pub slots: usize,
    /// What keeps it from all work.
    pub hindrance: Option<String>,
}

impl Runner {
    pub fn trust(&self) -> u16 {
        if self.id == RunnerId::Box { u16::MAX } else { self.pool.trust.into() }
    }

    fn sees(&self, class: &Class) -> bool {
        self.pool.sees.as_ref().is_none_or(|all| all.iter().any(|it| *it == *class.holder))
    }

    fn has_toolchain(&self, class: &Class) -> bool {
        class.toolchain.zip(self.toolchains.as_ref()).is_none_or(|(it, all)| all.contains(&it))
    }
}

/// Which runner a job wants.
#[derive(Debug, Clone)]
pub struct Wish {
    pub class: Class,
    pub part: Part,
    /// Those that have lost it. They get it again only if nobody else can.
    pub rather_not: Vec<RunnerId>,
}

#[derive(Debug, Clone, Copy)]
pub enum Part {
    First,
    /// Anyone but the first.
    Second(RunnerId),
    /// Anyone with more than this trust.
    Arbiter(u16),
}

impl Wish {
    pub fn first(class: Class) -> Self {
        Self { class, part: Part::First, rather_not: Vec::new() }
    }
}

struct Member {
    runner: Arc<Runner>,
    seats: BTreeSet<SeatId>,
    /// `None` once it has let a lease expire.
    heard: Option<Instant>,
}

struct Taken {
    runner: RunnerId,
    /// `None` until it is a lease.
    expires: Option<Instant>,
}

pub struct Roster {
    lease: Duration,
    members: HashMap<RunnerId, Member>,
    /// Longest waiting first.
    free: VecDeque<(SeatId, RunnerId)>,
    taken: HashMap<SeatId, Taken>,
}

impl Roster {
    pub fn new(lease: Duration) -> Self {
        Self { lease, members: HashMap::new(), free: VecDeque::new(), taken: HashMap::new() }
    }

    /// Adds a runner, or replaces what is known of it.
    pub fn greet(&mut self, runner: Runner, now: Instant) {
        let seats = self.members.remove(&runner.id).map(|it| it.seats).unwrap_or_default();
        self.members.insert(runner.id, Member { runner: runner.into(), seats, heard: Some(now) });
    }

    pub fn runner(&self, id: RunnerId) -> Option<&Arc<Runner>> {
        self.members.get(&id).map(|member| &member.runner)
    }

    /// Keeps a runner from further work until it is greeted again.
    pub fn hinder(&mut self, id: RunnerId, why: String) {
        self.members.entry(id).and_modify(|it| Arc::make_mut(&mut it.runner).hindrance = Some(why));
    }

    /// Removes a runner, and returns the seats that it had.
    pub fn dismiss(&mut self, id: RunnerId) -> BTreeSet<SeatId> {
        let seats = self.members.remove(&id).map(|it| it.seats).unwrap_or_default();
        seats.iter().for_each(|seat| self.end(*seat));
        seats
    }

    /// False if the runner is unknown, or has `most` seats already.
    pub fn offer(&mut self, seat: SeatId, runner: RunnerId, most: usize) -> bool {
        let Some(member) = self.members.get_mut(&runner).filter(|it| it.seats.len() < most) else {
            return false;
        };
        member.seats.insert(seat);
        self.free.push_back((seat, runner));
        true
    }

    pub fn is_taken(&self, seat: SeatId) -> bool {
        self.taken.contains_key(&seat)
    }

    /// Removes a seat, whatever has become of it.
    pub fn end(&mut self, seat: SeatId) {
        let runner = self.taken.remove(&seat).map(|it| it.runner).or_else(|| {
            let at = self.free.iter().position(|(free, _)| *free == seat)?;
            self.free.remove(at).map(|(_, runner)| runner)
        });
        if let Some(member) = runner.and_then(|id| self.members.get_mut(&id)) {
            member.seats.remove(&seat);
        }
    }

    /// Its worker was there until now, and is about to ask again.
    pub fn note_leaving(&mut self, runner: RunnerId, now: Instant) {
        self.members.entry(runner).and_modify(|member| member.heard = member.heard.and(Some(now)));
    }

    pub fn free_seats(&self, runner: RunnerId) -> Vec<SeatId> {
        self.free.iter().filter(|(_, it)| *it == runner).map(|(seat, _)| *seat).collect()
    }

    pub fn running(&self, runner: RunnerId) -> usize {
        self.members
            .get(&runner)
            .map_or(0, |it| it.seats.iter().filter(|seat| self.is_taken(**seat)).count())
    }

    pub fn connected(&self, now: Instant) -> impl Iterator<Item = &Arc<Runner>> + Clone {
        let is_connected = move |member: &&Member| {
            member.heard.is_some_and(|heard| !member.seats.is_empty() || now < heard + GRACE)
        };
        self.members.values().filter(is_connected).map(|member| &member.runner)
    }

    fn suits(&self, runner: &Runner, class: &Class, part: Part, now: Instant) -> bool {
        let has_a_second =
            || self.connected(now).any(|it| self.suits(it, class, Part::Second(runner.id), now));
        runner.hindrance.is_none()
            && runner.sees(class)
            && runner.has_toolchain(class)
            && match part {
                Part::First => runner.pool.publishes_alone || has_a_second(),
                Part::Second(first) => runner.id != first,
                Part::Arbiter(trust) => runner.trust() > trust,
            }
    }

    /// Whether a connected runner suits the wish, free or not.
    pub fn can_serve(&self, wish: &Wish, now: Instant) -> bool {
        self.connected(now).any(|runner| self.suits(runner, &wish.class, wish.part, now))
    }

    fn position(&self, Wish { class, part, rather_not }: &Wish, now: Instant) -> Option<usize> {
        let suits = |runner: &Runner| self.suits(runner, class, *part, now);
        let is_welcome = |runner: &Runner| suits(runner) && !rather_not.contains(&runner.id);
        let is_choosy = rather_not.is_empty() || self.connected(now).any(|it| is_welcome(it));
        let fits =
            |runner: &Arc<Runner>| if is_choosy { is_welcome(runner) } else { suits(runner) };
        self.free.iter().position(|(_, id)| self.runner(*id).is_some_and(fits))
    }

    pub fn has_free_seats(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn has_seat_for(&self, wish: &Wish, now: Instant) -> bool {
        self.position(wish, now).is_some()
    }

    pub fn take(&mut self, wish: &Wish, now: Instant) -> Option<(SeatId, Arc<Runner>)> {
        let (seat, runner) = self.free.remove(self.position(wish, now)?)?;
        self.taken.insert(seat, Taken { runner, expires: None });
        Some((seat, self.runner(runner)?.clone()))
    }

    /// Makes a taken seat a lease.
    pub fn begin(&mut self, seat: SeatId, now: Instant) {
        self.taken.entry(seat).and_modify(|it| it.expires = Some(now + self.lease));
    }

    /// Whether this runner has this lease, which then lasts longer.
    pub fn renew(&mut self, seat: SeatId, runner: RunnerId, now: Instant) -> bool {
        let holds = |it: &Taken| it.runner == runner && it.expires.is_some_and(|end| now < end);
        let is_held = self.taken.get(&seat).is_some_and(holds);
        if is_held {
            self.begin(seat, now);
            self.members.entry(runner).and_modify(|member| member.heard = Some(now));
        }
        is_held
    }

    /// Ends the leases whose time is up, and their workers' free seats: nobody may be behind those.
    pub fn expire(&mut self, now: Instant) -> Vec<SeatId> {
        let expired = self.taken.iter().filter(|(_, it)| it.expires.is_some_and(|end| end <= now));
        let (mut seats, silent): (Vec<_>, Vec<_>) =
            expired.map(|(seat, it)| (*seat, it.runner)).unzip();
        seats.extend(silent.iter().flat_map(|runner| self.free_seats(*runner)));
        seats.iter().for_each(|seat| self.end(*seat));
        for runner in silent {
            self.members.entry(runner).and_modify(|member| member.heard = None);
        }
        seats
    }

    /// Why no runner can take a job, if none can. It names no worker.
    pub fn why_stranded(&self, class: &Class, now: Instant) -> Option<&'static str> {
        let all = self.connected(now).filter(|it| it.id != RunnerId::Box);
        let working = all.clone().filter(|it| it.hindrance.is_none());
        let seeing = working.clone().filter(|it| it.sees(class));
        Some(match () {
            () if self.can_serve(&Wish::first(class.clone()), now) => return None,
            () if all.count() == 0 => "No worker is connected.",
            () if working.count() == 0 => {
                "No connected worker takes work: `shippyctl worker list` says why."
            }
            () if seeing.clone().count() == 0 => {
                "No connected worker is in a pool that may see this work."
            }
            () if !seeing.clone().any(|it| it.has_toolchain(class)) => {
                "No worker that may see this work has its toolchain, with the same components as the box's."
            }
            () => "Its one worker needs a second to agree.",
        })
    }
}

#[cfg(test)]
#[path = "roster_tests.rs"]
mod tests;
