//! Turns the lists of [`profile`](crate::profile) into seccomp filters.
//!
//! A call that is not listed, or not with these arguments, fails with `ENOSYS`: C libraries keep
//! adopting new calls, and fall back on that answer. An x32 call has another number, so it is not
//! listed. A call of another architecture kills its process.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::profile::{Allow, FIRST_PROCESS, OLDER_FORMS, RUN, SPAWNER};

/// Filters are inherited, so each allows all that the next one does.
pub struct Filters {
    pub spawner: Filter,
    pub first_process: Filter,
    pub run: Filter,
}

impl Filters {
    pub fn compile() -> anyhow::Result<Self> {
        Ok(Self {
            spawner: Filter::allowing(&[RUN, OLDER_FORMS, FIRST_PROCESS, SPAWNER])?,
            first_process: Filter::allowing(&[RUN, OLDER_FORMS, FIRST_PROCESS])?,
            run: Filter::allowing(&[RUN, OLDER_FORMS])?,
        })
    }
}

pub struct Filter(BpfProgram);

impl Filter {
    /// Where two lists name one call, the later decides.
    fn allowing(lists: &[&[Allow]]) -> anyhow::Result<Self> {
        let mut calls = BTreeMap::new();
        for allow in lists.iter().copied().flatten() {
            match *allow {
                Allow::Calls(numbers) => calls.extend(numbers.iter().map(|call| (*call, vec![]))),
                Allow::OneOf { call, argument, values } => {
                    let rules = values.iter().map(|value| rule(argument, SeccompCmpOp::Eq, *value));
                    calls.insert(call, rules.collect::<Result<_, _>>()?);
                }
                Allow::Without { call, argument, flags } => {
                    let masked = SeccompCmpOp::MaskedEq(flags.cast_unsigned().into());
                    calls.insert(call, vec![rule(argument, masked, 0)?]);
                }
            }
        }
        let otherwise = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        let architecture = std::env::consts::ARCH.try_into()?;
        Ok(Self(
            SeccompFilter::new(calls, otherwise, SeccompAction::Allow, architecture)?.try_into()?,
        ))
    }

    /// Binds this thread and all that it starts, and sets `no_new_privs`.
    pub fn apply(&self) -> io::Result<()> {
        seccompiler::apply_filter(&self.0).map_err(io::Error::other)
    }
}

/// Compares 32 bits, since the kernel reads no more of any argument that the profile names.
fn rule(argument: u8, test: SeccompCmpOp, value: i32) -> anyhow::Result<SeccompRule> {
    let value = value.cast_unsigned().into();
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}
