//! The queue and the roster together, under a simulated clock, with workers that die, stall and answer
//! late.

use std::collections::BTreeMap;

use shippy_messages::principal::ShareId;

use super::*;
use crate::queue::{JobId, Queue, Ticket};

const LEASE: Duration = Duration::from_secs(15);
const HOLDERS: [&str; 3] = ["alice", "bob", "guests:"];

fn toolchain(number: u8) -> Digest {
    Digest([number; 32])
}

fn worker(number: u64, random: &mut fastrand::Rng) -> Runner {
    let sees = random.bool().then(|| vec![HOLDERS[random.usize(..3)].into()]);
    Runner {
        id: RunnerId::Worker(PrincipalId(number)),
        name: String::new(),
        pool: Pool { sees, publishes_alone: random.u8(..4) > 0, ..Pool::default() },
        toolchains: Some((0..2).filter(|_| random.u8(..4) > 0).map(toolchain).collect()),
        slots: 2,
        hindrance: (random.u8(..8) == 0).then(String::new),
    }
}

/// A lease, as a plain reading of the rules has it.
struct Held {
    job: JobId,
    class: Class,
    runner: RunnerId,
    renewed: Instant,
}

struct World {
    random: fastrand::Rng,
    now: Instant,
    queue: Queue,
    roster: Roster,
    held: BTreeMap<SeatId, Held>,
    /// Every lease that there has been.
    issued: Vec<(SeatId, RunnerId)>,
    finished: Vec<JobId>,
    late: usize,
}

impl World {
    fn ask(&mut self, runner: Runner) {
        let (id, seat) = (runner.id, Digest::of_bytes(&self.random.u128(..).to_le_bytes()));
        self.roster.greet(runner, self.now);
        self.roster.offer(seat, id, 2);
    }

    fn may_run(runner: &Runner, class: &Class) -> bool {
        runner.hindrance.is_none()
            && runner.pool.sees.iter().all(|sees| sees[0] == *class.holder)
            && runner.toolchains.iter().all(|all| all.contains(&class.toolchain.unwrap()))
    }

    fn dispatch(&mut self) {
        let now = self.now;
        while let Some((job, class)) =
            self.queue.start(|it| self.roster.has_seat_for(&Wish::first(it.clone()), now))
        {
            let (seat, runner) = self.roster.take(&Wish::first(class.clone()), now).unwrap();
            let able = self.roster.connected(now).filter(|it| Self::may_run(it, &class));
            let others = able.filter(|it| it.id != runner.id).count();
            assert!(Self::may_run(&runner, &class) && (runner.pool.publishes_alone || others > 0));
            assert!(
                self.held.values().all(|it| it.job != job) && self.roster.running(runner.id) <= 2
            );
            self.roster.begin(seat, now);
            self.held.insert(seat, Held { job, class, runner: runner.id, renewed: now });
            self.issued.push((seat, runner.id));
        }
        let idle = self.roster.free.iter().map(|(_, id)| self.roster.runner(*id).unwrap());
        for runner in idle.filter(|it| it.pool.publishes_alone) {
            assert!(self.queue.ready().all(|(class, _)| !Self::may_run(runner, class)));
        }
    }

    fn hear(&mut self, seat: SeatId, from: RunnerId, finishes: bool) {
        let now = self.now;
        let held =
            self.held.get_mut(&seat).filter(|it| it.runner == from && now < it.renewed + LEASE);
        assert_eq!(self.roster.renew(seat, from, now), held.is_some());
        let Some(held) = held else { return self.late += 1 };
        held.renewed = now;
        if finishes {
            self.roster.end(seat);
            self.queue.finish(held.job);
            self.finished.extend(self.held.remove(&seat).map(|it| it.job));
        }
    }

    fn lose(&mut self, seats: impl IntoIterator<Item = SeatId>) {
        for Held { job, class, .. } in seats.into_iter().filter_map(|seat| self.held.remove(&seat))
        {
            self.queue.put_back(job, class);
        }
    }

    fn expire(&mut self) {
        let (seats, now) = (self.roster.expire(self.now), self.now);
        assert!(
            self.held.iter().all(|(seat, it)| seats.contains(seat) == (it.renewed + LEASE <= now))
        );
        self.lose(seats);
    }
}

#[test]
fn every_job_is_finished_once_by_a_worker_that_may_see_it_and_holds_its_lease() {
    let mut late = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let workers = Vec::from_iter((0..5).map(|number| worker(number, &mut random)));
        let (queue, held, issued, finished) = Default::default();
        let (now, roster) = (Instant::now(), Roster::new(LEASE));
        let mut world =
            World { random: random.fork(), now, queue, roster, held, issued, finished, late: 0 };
        let mut jobs = Vec::new();
        for sequence in 0..300 {
            let (someone, holder) = (random.choice(&workers).unwrap(), random.u64(..3));
            match (random.u8(..20), random.choice(world.issued.iter().rev().take(8)).copied()) {
                (..4, _) => {
                    let class = Class {
                        holder: HOLDERS[holder as usize].into(),
                        toolchain: Some(toolchain(random.u8(..2))),
                    };
                    jobs.push(JobId::claim(PrincipalId(holder), sequence));
                    world
                        .queue
                        .add(jobs[jobs.len() - 1], Ticket::independent(ShareId(holder), class));
                }
                (4..10, Some((seat, runner))) => world.hear(seat, runner, random.bool()),
                (10, Some((seat, _))) => world.hear(seat, someone.id, true),
                (11..13, _) => world.now += Duration::from_secs(random.u64(..=10)),
                (13, _) => world.expire(),
                (14, _) => {
                    let seats = world.roster.dismiss(someone.id);
                    world.lose(seats);
                }
                _ => world.ask(someone.clone()),
            }
            world.dispatch();
        }

        // All fall silent, and one that can do everything comes.
        world.now += LEASE;
        world.expire();
        workers.iter().for_each(|it| drop(world.roster.dismiss(it.id)));
        let able = Runner {
            pool: Pool::default(),
            toolchains: None,
            hindrance: None,
            ..workers[0].clone()
        };
        while !world.queue.is_empty() {
            world.ask(able.clone());
            world.dispatch();
            let (seat, runner) = *world.issued.last().unwrap();
            assert!(world.held.contains_key(&seat));
            world.hear(seat, runner, true);
        }
        world.finished.sort();
        assert_eq!(world.finished, jobs);
        assert!(world.roster.taken.is_empty());
        late += world.late;
    }
    assert!(late > 1000);
}

#[test]
fn a_lost_job_goes_back_to_the_same_worker_only_if_there_is_no_other() {
    let (now, mut roster) = (Instant::now(), Roster::new(LEASE));
    let [one, other] = [0, 1].map(|number| RunnerId::Worker(PrincipalId(number)));
    for id in [one, other] {
        let (name, pool) = Default::default();
        roster.greet(Runner { id, name, pool, toolchains: None, slots: 1, hindrance: None }, now);
    }
    roster.offer(Digest([0; 32]), one, 1);
    let wish =
        Wish { rather_not: vec![one], ..Wish::first(Class { holder: "".into(), toolchain: None }) };
    assert!(!roster.has_seat_for(&wish, now) && roster.has_seat_for(&wish, now + GRACE));
}

#[test]
fn a_worker_stays_connected_between_one_long_wait_and_the_next() {
    let (start, mut roster, seat) = (Instant::now(), Roster::new(LEASE), Digest([0; 32]));
    let (runner, later) = (worker(0, &mut fastrand::Rng::with_seed(0)), start + 10 * GRACE);
    roster.greet(runner.clone(), start);
    roster.offer(seat, runner.id, 1);
    roster.note_leaving(runner.id, later);
    roster.end(seat);
    assert_eq!([later, later + GRACE].map(|now| roster.connected(now).count()), [1, 0]);
}
