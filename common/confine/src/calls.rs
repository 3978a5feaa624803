//! Turns lists of allowed system calls into seccomp filters.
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

use libc::{c_int, c_long};

pub enum Allow {
    /// These calls, with any arguments.
    Calls(&'static [c_long]),
    /// This call, if that argument has one of these values.
    OneOf { call: c_long, argument: u8, values: &'static [c_int] },
    /// This call, if that argument has none of these flags.
    Without { call: c_long, argument: u8, flags: c_int },
    /// This call, if that argument has all of these flags.
    With { call: c_long, argument: u8, flags: c_int },
    /// This call, if that argument is less than the limit.
    Below { call: c_long, argument: u8, limit: c_int },
}

#[cfg(target_arch = "x86_64")]
pub const RENAMEAT: c_long = libc::SYS_renameat;
/// glibc's `rename` uses it, but the `libc` crate does not name it.
#[cfg(target_arch = "aarch64")]
pub const RENAMEAT: c_long = 38;

const NO_SUCH_CALL: SeccompAction = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());

pub struct Filter(BpfProgram);

impl Filter {
    /// Allows the listed calls. Where two lists name one call, the later decides.
    pub fn allowing(lists: &[&[Allow]]) -> anyhow::Result<Self> {
        Self::of(lists, NO_SUCH_CALL)
    }

    /// As [`allowing`](Self::allowing), but any other call raises `SIGSYS`. That outranks every other filter's error, so no
    /// refusal goes unnoticed.
    pub fn trapping_all_but(lists: &[&[Allow]]) -> anyhow::Result<Self> {
        Self::of(lists, SeccompAction::Trap)
    }

    fn of(lists: &[&[Allow]], otherwise: SeccompAction) -> anyhow::Result<Self> {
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
                Allow::With { call, argument, flags } => {
                    let masked = SeccompCmpOp::MaskedEq(flags.cast_unsigned().into());
                    calls.insert(call, vec![rule(argument, masked, flags)?]);
                }
                Allow::Below { call, argument, limit } => {
                    calls.insert(call, vec![rule(argument, SeccompCmpOp::Lt, limit)?]);
                }
            }
        }
        Self::new(calls, otherwise, SeccompAction::Allow)
    }

    /// Allows all but making a socket, by any means.
    pub fn without_sockets() -> anyhow::Result<Self> {
        const X32: c_long = 0x4000_0000;
        let calls = [libc::SYS_socket, libc::SYS_io_uring_setup].into_iter();
        let calls = calls.flat_map(|call| [call, call | X32]).map(|call| (call, vec![]));
        Self::new(calls.collect(), SeccompAction::Allow, NO_SUCH_CALL)
    }

    fn new(
        calls: BTreeMap<c_long, Vec<SeccompRule>>,
        otherwise: SeccompAction,
        if_listed: SeccompAction,
    ) -> anyhow::Result<Self> {
        let architecture = std::env::consts::ARCH.try_into()?;
        Ok(Self(SeccompFilter::new(calls, otherwise, if_listed, architecture)?.try_into()?))
    }

    /// Binds this thread and all that it starts, and sets `no_new_privs`.
    pub fn apply(&self) -> io::Result<()> {
        seccompiler::apply_filter(&self.0).map_err(io::Error::other)
    }
}

/// Compares 32 bits, since the kernel reads no more of any argument that a profile names.
fn rule(argument: u8, test: SeccompCmpOp, value: i32) -> anyhow::Result<SeccompRule> {
    let value = value.cast_unsigned().into();
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}
