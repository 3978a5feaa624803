//! Which runners could check which. It takes one pass over a fleet to gather, and each question is then quick.

use std::collections::BTreeMap;

use shippy_ipc::principal::PrincipalId;
use shippy_unit::ImageId;

use crate::audit::{Runner, RunnerId};

/// See [`RunnerId::party`].
type Party = Option<PrincipalId>;

/// What a runner's word is worth. Any that is audited, or need not be, outranks all that cannot be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Unaudited { trust: u16 },
    Covered,
}

#[derive(Default)]
pub struct Auditors {
    /// For each image, one party that has it, and whether another has it too.
    parties: BTreeMap<ImageId, (Party, bool)>,
    best: Option<(Rank, Party)>,
    /// Among the parties other than the best one.
    next_best: Option<Rank>,
}

impl Auditors {
    pub fn among(runners: &[&Runner]) -> Self {
        let mut all = Self::default();
        for runner in runners {
            let party = runner.id.party();
            let (first, are_several) =
                all.parties.entry(runner.platform.image).or_insert((party, false));
            *are_several |= *first != party;
        }
        let ranked = Vec::from_iter(runners.iter().map(|it| (all.rank(it), it.id.party())));
        let best = ranked.iter().copied().max();
        let others = ranked.iter().filter(|(_, party)| best.is_some_and(|it| it.1 != *party));
        Self { best, next_best: others.map(|(rank, _)| *rank).max(), ..all }
    }

    /// Whether another party has this runner's image, and so can second it.
    pub fn has_peer(&self, runner: &Runner) -> bool {
        let found = self.parties.get(&runner.platform.image);
        found.is_some_and(|(first, are_several)| *are_several || *first != runner.id.party())
    }

    fn rank(&self, runner: &Runner) -> Rank {
        let needs_no_audit = runner.id == RunnerId::Box
            || runner.pool.audit_percent.0 == 0 && runner.pool.publishes_alone;
        match needs_no_audit || self.has_peer(runner) {
            true => Rank::Covered,
            false => Rank::Unaudited { trust: runner.trust() },
        }
    }

    /// Whether a worker would escape audits by its platform alone. It names its own platform, so a dishonest one
    /// would name one that nobody else has. Where each is alone on its platform, only one that is more trusted
    /// than all others may run.
    pub fn is_unauditable(&self, runner: &Runner) -> bool {
        let rival = self.best.filter(|(_, party)| *party != runner.id.party()).map(|it| it.0);
        let own = self.rank(runner);
        own != Rank::Covered && rival.or(self.next_best).is_some_and(|rival| rival >= own)
    }
}
