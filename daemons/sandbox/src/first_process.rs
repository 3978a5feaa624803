//! A run's first process: PID 1 of its namespaces. It builds the sandbox around itself, gives up
//! its privileges, and then starts and observes the compiler or script. When it exits, the kernel
//! kills whatever is left of the run.
//!
//! The run has the same uid, and must not be able to change what this process reports. So this
//! process is not dumpable, which closes its memory and descriptors to the run and hides it in
//! `/proc`; the run's Landlock domain lies inside its own, which closes them again; the run's
//! filter has no call that traces or limits another process; and it handles no signal, so that the
//! kernel drops any that the run sends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Context, anyhow};
use nix::unistd::{Gid, Uid};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::Mode;
use rustix::process::{DumpableBehavior, PidfdFlags, Signal};
use shippy_daemon::config::Limits;
use shippy_inputs::{Layout, Memo};
use shippy_record::Sandboxed;
use shippy_unit::{Record, Root, SHARED_PREFIXES};
use shippy_wire::blocking::Channel;
use shippy_wire::document;

use crate::file_tree::{self, RUN_ID};
use crate::protocol::{Failure, MAX_DOCUMENT_BYTES, Report, RunSpec, Step};
use crate::run_profile::{self, Filters};
use crate::{kernel, limits, outputs};

const OBSERVER_STACK_BYTES: usize = 8 << 20;

/// Ubuntu lets a namespace be made, and then refuses the first use of its capabilities.
const APPARMOR: &str =
    "if AppArmor restricts user namespaces here, load the profile: see shippy-sandbox(8)";

/// What every first process has from the spawner.
pub struct SpawnerState {
    pub limits: Limits,
    pub filters: Filters,
    /// Digests by inode, shared so that a toolchain is hashed once and not once a run.
    pub memo: File,
    /// The helper's ids, which a new user namespace hides.
    pub uid: Uid,
    pub gid: Gid,
}

pub fn main(helper: &Channel, inherited: &SpawnerState) {
    match set_up(helper, inherited) {
        Ok(spec) => supervise(helper, &spec, inherited),
        Err(failure) => report_and_exit(helper, Err(failure)),
    }
}

fn set_up(helper: &Channel, inherited: &SpawnerState) -> Result<RunSpec, Failure> {
    let SpawnerState { limits, filters, uid, gid, .. } = inherited;
    die_with_the_spawner()?;
    report(helper, Step::Born, &[own_pidfd()?.as_fd()])?;
    let spec = receive_spec(helper)?;
    map_ids(*uid, *gid)?;
    become_undumpable()?;
    leave_the_spawners_group()?;
    name_the_host()?;
    file_tree::build_and_enter(&spec, limits)?;
    limits::impose(limits)?;
    shippy_confine::drop_capabilities().context("cannot drop capabilities")?;
    run_profile::files(&spec).restrict()?;
    filters.first_process.apply().context("cannot install a seccomp filter")?;
    report(helper, Step::Confined, &[])?;
    Ok(spec)
}

fn die_with_the_spawner() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Opened here because nobody else can do so without racing against the reuse of the pid.
fn own_pidfd() -> io::Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?)
}

fn receive_spec(helper: &Channel) -> anyhow::Result<RunSpec> {
    let ((), documents) = helper.recv()?.context("the helper hung up")?;
    Ok(document::read(documents.first().context("no order came")?, MAX_DOCUMENT_BYTES)?)
}

/// No id maps to root, so no program that the run executes gains capabilities.
fn map_ids(uid: Uid, gid: Gid) -> anyhow::Result<()> {
    std::fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| std::fs::write("/proc/self/uid_map", format!("{RUN_ID} {uid} 1")))
        .and_then(|()| std::fs::write("/proc/self/gid_map", format!("{RUN_ID} {gid} 1")))
        .with_context(|| format!("cannot map user ids in a new namespace ({APPARMOR})"))
}

/// After the ids are mapped, because this makes root the owner of `/proc/self/uid_map`.
fn become_undumpable() -> io::Result<()> {
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Gives up the spawner's process group, standard streams and umask.
fn leave_the_spawners_group() -> io::Result<()> {
    rustix::process::setpgid(None, None)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn name_the_host() -> anyhow::Result<()> {
    rustix::system::sethostname(b"shippy")
        .and_then(|()| rustix::system::setdomainname(b"(none)"))
        .with_context(|| format!("cannot use a new namespace's capabilities ({APPARMOR})"))
}

/// Observes the run on another thread, and on this one holds it to its limits.
fn supervise(helper: &Channel, spec: &RunSpec, inherited: &SpawnerState) -> ! {
    let (sender, observed) = mpsc::channel();
    let watch = || loop {
        let outcome = observed.recv_timeout(limits::POLL_INTERVAL);
        // Limits come first: an exceeded one explains a failure, and voids a success.
        limits::check(&inherited.limits)?;
        match outcome {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) if has_hung_up(helper)? => kernel::exit(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Failure::of_recipe("the run's observer crashed"));
            }
        }
    };
    // `report_and_exit` exits, so the scope never waits for an observer whose run is still going.
    std::thread::scope(|scope| {
        let observer = std::thread::Builder::new()
            .stack_size(OBSERVER_STACK_BYTES)
            .spawn_scoped(scope, move || drop(sender.send(observe(spec, inherited))));
        let record = observer.map_err(Failure::from).and_then(|_| watch());
        report_and_exit(
            helper,
            record.and_then(|record| send_outputs(helper, spec, &record, &inherited.limits)),
        )
    })
}

fn observe(spec: &RunSpec, inherited: &SpawnerState) -> Result<Record, Failure> {
    let memo = Memo::over(inherited.memo.try_clone()?);
    // A distribution's compiler runs where the system has it, as on its sender's machine.
    let has_the_compiler = |prefix: &&str| {
        let rustc = Path::new(prefix).join("bin/rustc");
        let found = rustc.metadata().and_then(|it| memo.blob(&rustc, &it));
        found.is_ok_and(|it| it.digest.0 == spec.recipe.toolchain.0)
    };
    let copy = spec.path_of_root(Root::Toolchain);
    let is_copied = Path::new(&copy).join("lib").exists();
    let system_prefix = SHARED_PREFIXES.into_iter().filter(|_| !is_copied).find(has_the_compiler);
    let roots = Root::BUILD.into_iter().chain([Root::Home]);
    let roots = roots.filter(|root| *root != Root::Toolchain || system_prefix.is_none());
    let layout = Layout::new(roots.map(|root| (root, spec.path_of_root(root).into())))
        .map_err(|reason| anyhow!("{reason}"))?;
    // Called on the thread that starts the run, and binding on that thread alone.
    let confine = || {
        // Only now, because the C library installs a handler when it starts its first thread.
        kernel::reset_signals()?;
        run_profile::files(spec).restrict().map_err(io::Error::other)?;
        inherited.filters.run.iter().try_for_each(|filter| filter.apply())
    };
    let RunSpec { recipe, variables, locations, .. } = spec;
    let (preload, scratch) = (file_tree::PRELOAD.as_ref(), file_tree::SECOND_RUN.as_ref());
    Sandboxed {
        recipe,
        variables,
        locations,
        hides_rust_src: spec.hides_rust_src,
        layout: &layout,
        sysroot: system_prefix.unwrap_or(&copy),
        preload,
        memo: &memo,
        scratch,
        confine: &confine,
    }
    .run()
    .map_err(Failure::of_recipe)
}

/// Covers a spawner that died before [`die_with_the_spawner`] took effect.
fn has_hung_up(helper: &Channel) -> io::Result<bool> {
    let socket = &mut [PollFd::new(helper, PollFlags::RDHUP)];
    Ok(rustix::event::poll(socket, Some(&Timespec::default()))? > 0)
}

fn report(helper: &Channel, step: Step, descriptors: &[BorrowedFd<'_>]) -> Result<(), Failure> {
    Ok(helper.send(&Report::Ok(step), descriptors)?)
}

fn send_outputs(
    helper: &Channel,
    spec: &RunSpec,
    record: &Record,
    limits: &Limits,
) -> Result<(), Failure> {
    let document = document::seal(record).map_err(|error| {
        Failure::of_recipe(format!("what the run did cannot be written down: {error}"))
    })?;
    report(helper, Step::Recorded, &[document.as_fd()])?;
    let folder = File::open(spec.path(&spec.recipe.outputs().folder))?;
    let paths = Vec::from_iter(record.result.files.keys());
    let (pack, lengths) = outputs::pack(&folder, &paths, limits)?;
    let unpacked = paths.iter().zip(&lengths).filter(|(_, length)| length.is_none());
    let files =
        unpacked.map(|(path, _)| outputs::open(&folder, path)).collect::<Result<Vec<_>, _>>()?;
    let lengths = document::seal(&lengths)?;
    let sent = [lengths.as_fd(), pack.as_fd()].into_iter().chain(files.iter().map(AsFd::as_fd));
    report(helper, Step::Opened, &Vec::from_iter(sent))
}

fn report_and_exit(helper: &Channel, outcome: Result<(), Failure>) -> ! {
    if let Err(failure) = outcome {
        // If this fails too, the helper has given the run up.
        let _ = helper.send(&Report::Err(failure), &[]);
    }
    kernel::exit()
}
