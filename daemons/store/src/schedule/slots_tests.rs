//! The queue and the slot table together, under a simulated clock, with workers that die, stall and answer
//! late.

use std::collections::BTreeMap;

use shippy_daemon::config::Pool;
use shippy_ipc::principal::{PrincipalId, ShareId};
use shippy_unit::ToolchainId;

use shippy_unit::{Platform, PlatformName};

use super::*;
use crate::schedule::queue::{JobId, JobKind, JobSpec, Queue};

const LEASE: Duration = Duration::from_secs(15);
const HOLDERS: [&str; 3] = ["alice", "bob", "guests:"];

fn toolchain(number: u8) -> ToolchainId {
    ToolchainId::of_bytes(&[number])
}

fn worker(number: u64, random: &mut fastrand::Rng) -> Runner {
    let sees = random.bool().then(|| vec![HOLDERS[random.usize(..3)].into()]);
    Runner {
        id: RunnerId::of(PrincipalId(number), ""),
        name: String::new(),
        pool: Pool { sees, publishes_alone: random.u8(..4) > 0, ..Pool::default() },
        toolchains: Some((0..2).filter(|_| random.u8(..4) > 0).map(toolchain).collect()),
        platform: Platform {
            name: PlatformName::of_distribution(""),
            image: ImageId::of_bytes(&[]),
        },
        is_native: true,
        slots: 2,
        blocked: (random.u8(..8) == 0).then(String::new),
    }
}

/// A lease, as a plain reading of the rules has it.
struct ModelLease {
    job: JobId,
    class: JobClass,
    runner: RunnerId,
    renewed: Instant,
}

struct Simulation {
    random: fastrand::Rng,
    now: Instant,
    queue: Queue,
    table: SlotTable,
    held: BTreeMap<LeaseId, ModelLease>,
    /// Every lease that there has been.
    issued: Vec<(LeaseId, RunnerId)>,
    finished: Vec<JobId>,
    late: usize,
}

impl Simulation {
    fn ask(&mut self, runner: Runner) {
        let (id, slot) = (runner.id, LeaseId::of_bytes(&self.random.u128(..).to_le_bytes()));
        self.table.register(runner, self.now);
        self.table.offer(slot, id, 2);
    }

    fn may_run(runner: &Runner, class: &JobClass) -> bool {
        runner.blocked.is_none()
            && runner.pool.sees.iter().all(|sees| sees[0] == *class.holder)
            && runner.toolchains.iter().all(|all| all.contains(&class.toolchain.unwrap()))
    }

    fn dispatch(&mut self) {
        let now = self.now;
        while let Some((job, class)) = self.queue.start(self.table.slot_test(now)) {
            let (slot, runner) = self.table.take(&SlotRequest::first(class.clone()), now).unwrap();
            let able = self.table.connected(now).filter(|it| Self::may_run(it, &class));
            let others = able.filter(|it| it.id != runner.id).count();
            assert!(Self::may_run(&runner, &class) && (runner.pool.publishes_alone || others > 0));
            assert!(
                self.held.values().all(|it| it.job != job) && self.table.running(runner.id) <= 2
            );
            self.table.begin(slot, now);
            self.held.insert(slot, ModelLease { job, class, runner: runner.id, renewed: now });
            self.issued.push((slot, runner.id));
        }
        let idle = self.table.free.iter().map(|(_, id)| self.table.runner(*id).unwrap());
        for runner in idle.filter(|it| it.pool.publishes_alone) {
            assert!(self.queue.ready().all(|(class, _)| !Self::may_run(runner, class)));
        }
    }

    fn answer(&mut self, slot: LeaseId, from: RunnerId, finishes: bool) {
        let now = self.now;
        let held =
            self.held.get_mut(&slot).filter(|it| it.runner == from && now < it.renewed + LEASE);
        assert_eq!(self.table.renew(slot, from, now), held.is_some());
        let Some(held) = held else { return self.late += 1 };
        held.renewed = now;
        if finishes {
            self.table.end(slot);
            self.queue.finish(held.job);
            self.finished.extend(self.held.remove(&slot).map(|it| it.job));
        }
    }

    fn lose(&mut self, slots: impl IntoIterator<Item = LeaseId>) {
        for ModelLease { job, class, .. } in
            slots.into_iter().filter_map(|slot| self.held.remove(&slot))
        {
            self.queue.put_back(job, class);
        }
    }

    fn expire(&mut self) {
        let (slots, now) = (self.table.expire(self.now), self.now);
        assert!(
            self.held.iter().all(|(slot, it)| slots.contains(slot) == (it.renewed + LEASE <= now))
        );
        self.lose(slots);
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
        let (now, table) = (Instant::now(), SlotTable::new(LEASE));
        let mut simulation = Simulation {
            random: random.fork(),
            now,
            queue,
            table,
            held,
            issued,
            finished,
            late: 0,
        };
        let mut jobs = Vec::new();
        for sequence in 0..300 {
            let (someone, holder) = (random.choice(&workers).unwrap(), random.u64(..3));
            match (random.u8(..20), random.choice(simulation.issued.iter().rev().take(8)).copied())
            {
                (..4, _) => {
                    let class = JobClass {
                        holder: HOLDERS[holder as usize].into(),
                        toolchain: Some(toolchain(random.u8(..2))),
                        architecture: std::env::consts::ARCH.into(),
                        platform: None,
                    };
                    jobs.push(JobId {
                        kind: JobKind::Claim,
                        sequence,
                        principal: PrincipalId(holder),
                    });
                    simulation
                        .queue
                        .add(jobs[jobs.len() - 1], JobSpec::independent(ShareId(holder), class));
                }
                (4..10, Some((slot, runner))) => simulation.answer(slot, runner, random.bool()),
                (10, Some((slot, _))) => simulation.answer(slot, someone.id, true),
                (11..13, _) => simulation.now += Duration::from_secs(random.u64(..=10)),
                (13, _) => simulation.expire(),
                (14, _) => {
                    let slots = simulation.table.remove_runner(someone.id);
                    simulation.lose(slots);
                }
                _ => simulation.ask(someone.clone()),
            }
            simulation.dispatch();
        }

        // All fall silent, and one that can do everything comes.
        simulation.now += LEASE;
        simulation.expire();
        workers.iter().for_each(|it| drop(simulation.table.remove_runner(it.id)));
        let able =
            Runner { pool: Pool::default(), toolchains: None, blocked: None, ..workers[0].clone() };
        while !simulation.queue.is_empty() {
            simulation.ask(able.clone());
            simulation.dispatch();
            let (slot, runner) = *simulation.issued.last().unwrap();
            assert!(simulation.held.contains_key(&slot));
            simulation.answer(slot, runner, true);
        }
        simulation.finished.sort();
        assert_eq!(simulation.finished, jobs);
        assert!(simulation.table.taken.is_empty());
        late += simulation.late;
    }
    assert!(late > 1000);
}

#[test]
fn a_lost_job_goes_back_to_the_same_worker_only_if_there_is_no_other() {
    let (now, mut table) = (Instant::now(), SlotTable::new(LEASE));
    let [one, other] = [0, 1].map(|number| RunnerId::of(PrincipalId(number), ""));
    for id in [one, other] {
        let (pool, any) = (Pool::default(), worker(0, &mut fastrand::Rng::with_seed(0)));
        table.register(Runner { id, pool, toolchains: None, blocked: None, ..any }, now);
    }
    table.offer(LeaseId::of_bytes(&[]), one, 1);
    let request = SlotRequest {
        avoid: vec![one],
        ..SlotRequest::first(JobClass {
            holder: "".into(),
            toolchain: None,
            architecture: std::env::consts::ARCH.into(),
            platform: None,
        })
    };
    assert!(
        table.position(&request, now).is_none()
            && table.position(&request, now + RECONNECT_TIMEOUT).is_some()
    );
}

#[test]
fn a_worker_stays_connected_between_one_long_wait_and_the_next() {
    let (start, mut table, slot) = (Instant::now(), SlotTable::new(LEASE), LeaseId::of_bytes(&[]));
    let (runner, later) =
        (worker(0, &mut fastrand::Rng::with_seed(0)), start + 10 * RECONNECT_TIMEOUT);
    table.register(runner.clone(), start);
    table.offer(slot, runner.id, 1);
    table.note_seen(runner.id, later);
    table.end(slot);
    assert_eq!([later, later + RECONNECT_TIMEOUT].map(|now| table.connected(now).count()), [1, 0]);
}
