//! Who runs a recipe, and how far each runner is trusted.

use std::collections::BTreeSet;

use shippy_daemon::config::Pool;
use shippy_ipc::principal::PrincipalId;
use shippy_unit::ToolchainId;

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
    /// The runner's toolchains that match the box's. `None` for the box itself.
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
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
            Self::Second(first) => runner.id != first,
            Self::Arbiter(trust) => runner.trust() > trust,
        }
    }
}
