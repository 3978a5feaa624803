//! The spawner: a process with one thread that clones each run's first process.
//!
//! Every first process starts as a copy of it, so it never sees a job. All it is sent is the
//! socket on which the new process will find the helper, and its cgroup if it is to have one.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use nix::sched::CloneFlags;
use nix::sys::signal::Signal;
use rustix::fs::MemfdFlags;
use shippy_daemon::config::Limits;
use shippy_wire::blocking;

use crate::first_process::{self, SpawnerState};
use crate::kernel::{self, OnlyThread};
use crate::limits;
use crate::protocol::Report;
use crate::run_profile::Filters;

const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWUSER
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWNET)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP);

/// Starts the spawner, which lives until the returned socket is closed.
pub fn fork(limits: &Limits) -> anyhow::Result<blocking::Channel> {
    let (ours, theirs) = blocking::Channel::pair()?;
    OnlyThread::check()?.fork(&[theirs.as_fd()], |thread| serve(&thread, &theirs, limits))?;
    Ok(ours)
}

fn serve(thread: &OnlyThread, helper: &blocking::Channel, limits: &Limits) {
    // A spawner that could not prepare stays, to give each run the reason.
    let prepared = prepare(limits);
    while let Ok(Some(((), descriptors))) = helper.recv() {
        let mut descriptors = descriptors.into_iter();
        let Some(Ok(run)) = descriptors.next().map(blocking::Channel::from_fd) else { continue };
        let spawned = match &prepared {
            Ok(state) => spawn(thread, &run, descriptors.next(), state),
            Err(error) => Err(anyhow::anyhow!("{error:#}")),
        };
        if let Err(error) = spawned {
            // If this fails too, the helper has given the run up.
            let _ = run.send(&Report::Err(error.into()), &[]);
        }
    }
}

fn prepare(limits: &Limits) -> anyhow::Result<SpawnerState> {
    // The kernel then reaps first processes. The helper learns of their end from pidfds.
    kernel::ignore(Signal::SIGCHLD)?;
    // A signal to the whole process group is for the helper to act on.
    kernel::ignore(Signal::SIGTERM)?;
    kernel::ignore(Signal::SIGINT)?;
    leave_the_helpers_session()?;
    let memo = File::from(rustix::fs::memfd_create(c"shippy-memo", MemfdFlags::CLOEXEC)?);
    let filters = Filters::compile().context("cannot compile the seccomp filters")?;
    filters.spawner.apply().context("cannot install a seccomp filter")?;
    let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
    Ok(SpawnerState { limits: limits.clone(), filters, memo, uid, gid })
}

/// Gives up the helper's terminal. Without a cgroup, the kernel may share processors out by session,
/// and heed a process's niceness only within its own. So all runs have one session, and that is nice.
fn leave_the_helpers_session() -> std::io::Result<()> {
    rustix::process::setsid()?;
    let _ = std::fs::write("/proc/self/autogroup", limits::NICENESS.to_string());
    Ok(())
}

fn spawn(
    thread: &OnlyThread,
    run: &blocking::Channel,
    cgroup: Option<OwnedFd>,
    state: &SpawnerState,
) -> anyhow::Result<()> {
    let keep = [run.as_fd(), state.memo.as_fd()];
    thread.clone_into(NAMESPACES, cgroup, &keep, || first_process::main(run, state)).context(
        "cannot make a run's namespaces (allow unprivileged user namespaces: see the sysctls \
         user.max_user_namespaces and kernel.unprivileged_userns_clone, or the container's \
         seccomp profile)",
    )
}
