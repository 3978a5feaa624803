//! Audits among random runners that lie, fail and vanish, each checked against its own history.

use std::collections::HashMap;

use shippy_daemon::config::Pool;
use shippy_ipc::principal::PrincipalId;
use shippy_unit::{
    Blob, BlobId, ImageId, Inputs, Platform, PlatformName, Read, Readings, Recipe, Record,
};
use shippy_unit::{UnitResult, Value};

use super::*;

/// Runner 0 is the box.
fn runner(number: u64, random: &mut fastrand::Rng) -> Arc<Runner> {
    let worker = Pool { publishes_alone: random.bool(), trust: random.u8(..3), ..Pool::default() };
    let (id, pool) = match number {
        0 => (RunnerId::Box, Pool::default()),
        _ => (RunnerId::of(PrincipalId(number), ""), worker),
    };
    let platform =
        Platform { name: PlatformName::of_distribution(""), image: ImageId::of_bytes(&[]) };
    Arc::new(Runner {
        id,
        name: String::new(),
        pool,
        platform,
        is_native: true,
        toolchains: None,
        slots: 1,
        blocked: None,
    })
}

/// One of four records, which differ in what was read or in what was made. Its file is `variant`.
fn success(recipe: &Recipe, variant: u8) -> Attempt<u8> {
    let blob = Blob { digest: BlobId::of_bytes(&[variant % 2]), executable: false };
    let mut readings = Readings([(Read::Preloads, Value::Absent)].into());
    readings.0.extend((variant > 1).then(|| (Read::Variable("A".into()), Value::Absent)));
    let files = [("liba.rlib".parse().unwrap(), blob)].into();
    let dep_info = Some(Default::default());
    let record = Record { readings, result: UnitResult { files, dep_info, ..Default::default() } };
    let outputs = [(blob.digest, variant)].into();
    Attempt::check((recipe, &Inputs::default()), record, outputs, ImageId::of_bytes(&[]))
}

/// A run that gave a record of some variant, or failed.
struct Seen {
    role: Role,
    runner: Arc<Runner>,
    variant: Option<u8>,
}

#[derive(Default)]
struct History {
    runs: Vec<Seen>,
    effects: Vec<Effect>,
    /// Including those of earlier audits.
    losses: usize,
    /// Whether the audit was told of a run by a runner that the role forbids.
    is_misassigned: bool,
}

fn simulate(
    recipe: &Recipe,
    random: &mut fastrand::Rng,
) -> (History, Result<VerifiedRun<u8>, RunError>) {
    let runners = Vec::from_iter((random.u64(..2)..5).map(|number| runner(number, random)));
    let mut history = History { losses: random.usize(..MAX_LOSSES), ..History::default() };
    let mut step = Step::Run(Audit::new(history.losses));
    // An undelivered run costs no runner any work, so it is the one event that is not bounded. Beyond
    // repeats and losses come sampling, a second run, and two rounds of two arbiters.
    let mut steps_left = MAX_FIRST_RUNS + MAX_LOSSES + 6;
    loop {
        steps_left = steps_left.checked_sub(1).expect("the audit does not end");
        let audit = match step {
            Step::Run(audit) => audit,
            Step::Sample(sampling) => {
                step = sampling.decide(random.u8(..4) > 0);
                continue;
            }
            Step::Done(outcome) => return (history, outcome),
        };
        let (role, effects) = (audit.role(), &mut history.effects);
        let is_allowed = |runner: &Runner| match role {
            Role::First => true,
            Role::Second(_) => runner.id != history.runs[0].runner.id,
            Role::Arbiter(trust) => runner.trust() > trust,
        };
        let is_careless = random.u8(..30) == 0;
        let able = Vec::from_iter(runners.iter().filter(|it| is_careless || is_allowed(it)));
        let Some(runner) = random.choice(able).filter(|_| random.u8(..12) > 0).cloned() else {
            let error = if random.u8(..4) > 0 { RunError::NoRunner } else { anyhow!("").into() };
            step = audit.on_error(error, effects);
            continue;
        };
        history.is_misassigned |= !is_allowed(&runner);
        let variant = if random.u8(..3) > 0 { 0 } else { random.u8(..4) };
        let (attempt, report) = match random.u8(..16) {
            0 => (Attempt::Undelivered, None),
            1 | 2 => (Attempt::Lost(String::new()), None),
            3 | 4 => (Attempt::UnreadVariables(BTreeSet::new()), Some(None)),
            5 => (Attempt::Failed(String::new()), Some(None)),
            _ => (success(recipe, variant), Some(Some(variant))),
        };
        steps_left += usize::from(matches!(attempt, Attempt::Undelivered));
        history.losses += usize::from(matches!(attempt, Attempt::Lost(_)));
        let before = effects.len();
        step = audit.on_attempt(runner.clone(), attempt, effects);
        match effects[before..] {
            [Effect::DropVariables(_)] => assert!(history.runs.is_empty(), "the inputs changed"),
            _ => history.runs.extend(report.map(|variant| Seen { role, runner, variant })),
        }
    }
}

impl History {
    fn findings(&self, wanted: Finding) -> impl Iterator<Item = &Arc<Runner>> {
        self.effects.iter().filter_map(move |effect| match effect {
            Effect::Record(runner, finding) if *finding == wanted => Some(runner),
            _ => None,
        })
    }

    fn check_published(&self, verified: VerifiedRun<u8>) {
        let (maker, second) = (verified.runner.clone(), verified.seconded_by.clone());
        let variant = Some(verified.into_files()[0]);
        let made_it = |id| self.runs.iter().any(|it| it.runner.id == id && it.variant == variant);
        assert!(made_it(maker.id) && !self.is_misassigned);
        match second {
            Some(second) => assert!(second.id != maker.id && made_it(second.id)),
            None => assert!(maker.pool.publishes_alone),
        }
        if let [first, second, later @ ..] = &self.runs[..]
            && first.variant != second.variant
        {
            let [.., ruling, repeat] = later else { panic!("a mismatch was not arbitrated") };
            let least = first.runner.trust().min(second.runner.trust());
            assert!(ruling.runner.trust() > least && repeat.runner.trust() > least);
            assert!((ruling.runner.id, ruling.variant) == (maker.id, variant));
        }
    }

    fn check_liar(&self, liar: &Runner) {
        let [first, second, .., ruling, repeat] = &self.runs[..] else { panic!("no arbiters") };
        assert!(ruling.variant.is_some() && ruling.variant == repeat.variant);
        assert!(ruling.runner.trust().min(repeat.runner.trust()) > liar.trust());
        let own = [first, second].into_iter().find(|it| it.runner.id == liar.id).unwrap();
        assert!(own.variant.is_some() && own.variant != ruling.variant);
    }
}

#[test]
fn every_audit_ends_and_publishes_or_blames_only_on_the_runs_that_the_rules_require() {
    let recipes = ["lib", "bin"].map(|it| rules::tests::compilation(&format!("--crate-type {it}")));
    let mut reached = HashMap::<&str, usize>::new();
    for seed in 0..5000 {
        println!("seed {seed}");
        let (can_vary, mut random) = (seed % 2 == 1, fastrand::Rng::with_seed(seed));
        let (history, outcome) = simulate(&recipes[usize::from(can_vary)], &mut random);
        let mut reach = |case| *reached.entry(case).or_default() += 1;

        assert!(history.losses <= MAX_LOSSES);
        for liar in history.findings(Finding::Lied) {
            assert!(!can_vary);
            history.check_liar(liar);
            reach("a lie");
        }
        if let [first, second, third, ..] = &history.runs[..] {
            let most = first.runner.trust().max(second.runner.trust());
            reach(if third.role == Role::Arbiter(most) { "arbiters" } else { "lesser arbiters" });
        }
        match outcome {
            Ok(verified) => {
                reach(if verified.seconded_by.is_some() { "seconded" } else { "alone" });
                history.check_published(verified);
            }
            Err(_) if history.is_misassigned => reach("misassigned"),
            Err(_) if history.losses == MAX_LOSSES => reach("lost"),
            // Two runners that agree on a result always publish it.
            Err(_) => assert!(!matches!(
                &history.runs[..],
                [first, second] if first.variant.is_some() && first.variant == second.variant
            )),
        }
    }
    assert!(reached.len() == 7 && reached.values().all(|count| *count >= 20), "{reached:?}");
}
