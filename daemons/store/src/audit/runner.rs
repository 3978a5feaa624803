//! Who runs a recipe, and how far each runner is trusted.

use std::collections::BTreeSet;

use shippy_daemon::config::Pool;
use shippy_ipc::principal::PrincipalId;
use shippy_unit::{Digest, Platform, ToolchainId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RunnerId {
    /// The box's own sandbox.
    Box,
    Worker(PrincipalId, ReplicaId),
}

/// Tells apart the processes that have one worker's token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId(Digest);

impl RunnerId {
    /// `replica` is empty for a worker that has none.
    pub fn of(worker: PrincipalId, replica: &str) -> Self {
        Self::Worker(worker, ReplicaId(Digest::of_bytes(replica.as_bytes())))
    }

    /// Whose word its runs are: a worker's replicas are one party. `None` for the box.
    pub fn party(self) -> Option<PrincipalId> {
        match self {
            Self::Box => None,
            Self::Worker(worker, _) => Some(worker),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Runner {
    pub id: RunnerId,
    pub name: String,
    pub pool: Pool,
    pub platform: Platform,
    /// Whether that is the box's own platform.
    pub is_native: bool,
    /// The runner's toolchains that match the box's. `None` if it has all, or fetches them.
    pub toolchains: Option<BTreeSet<ToolchainId>>,
    pub slots: usize,
    /// Why the runner gets no work, if it gets none.
    pub blocked: Option<String>,
}

impl Runner {
    pub fn trust(&self) -> u16 {
        if self.id == RunnerId::Box { u16::MAX } else { self.pool.trust.into() }
    }
}

/// What a run is for in its audit, which decides who may make it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    First,
    /// Checks the first run, which this runner made.
    Second(RunnerId),
    /// Settles a mismatch, and needs more than this trust.
    Arbiter(u16),
}

impl Role {
    pub fn admits(self, runner: &Runner) -> bool {
        match self {
            Self::First => true,
            Self::Second(first) => runner.id.party() != first.party(),
            Self::Arbiter(trust) => runner.trust() > trust,
        }
    }
}
