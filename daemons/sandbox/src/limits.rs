//! Holding a run to its limits, whether or not it also has a cgroup.
//!
//! A run that the kernel refuses something may carry on and write a fallback, and rlimits keep no
//! count of refusals. So the kernel's [`ceiling`] stands above each limit, and the first process
//! ends a run that it sees past the limit itself, which is on the way there. It also sums over
//! processes, which rlimits do not. A request for memory that is large enough to reach the ceiling in one
//! step is seen by the observer, and so is a call that fails for want of descriptors, processes or room.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rustix::process::{Resource, Rlimit};
use shippy_daemon::config::Limits;
use shippy_unit::Offer;

use crate::file_tree::TEMPORARY;
use crate::protocol::Failure;

/// How often the first process measures the run.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Files and folders take memory that a tmpfs does not count as bytes. Each input in the output
/// folder takes one too.
pub const MAX_INODES: u64 = 2 * Offer::MAX_INPUTS as u64;

/// Address space that allocators and linkers reserve and never use.
const RESERVED_BYTES: u64 = 16 << 30;
/// The first process's threads count against the run's rlimit.
pub const OWN_THREADS: u64 = 8;
/// Serving look-ups and downloads comes before any run.
pub const NICENESS: i32 = 15;
/// `USER_HZ`, on both architectures.
const MILLISECONDS_PER_TICK: u64 = 10;

/// The point at which the kernel refuses: 1.5 times `limit`. Never zero, which to a tmpfs means no limit.
pub fn ceiling(limit: u64) -> u64 {
    limit.saturating_add(limit / 2 + 1).min(i64::MAX.cast_unsigned())
}

/// Sets this process's rlimits, which the run inherits and cannot raise.
pub fn impose(limits: &Limits) -> anyhow::Result<()> {
    let memory = ceiling(limits.run_memory_bytes.as_u64());
    let ceilings = [
        (Resource::Data, memory),
        (Resource::As, memory + RESERVED_BYTES),
        (Resource::Cpu, ceiling(limits.run_cpu_seconds.get().into())),
        // The kernel counts these for each user namespace apart.
        (Resource::Nproc, ceiling(limits.run_processes) + OWN_THREADS),
        (Resource::Nofile, ceiling(limits.run_descriptors)),
        (Resource::Fsize, ceiling(limits.run_write_bytes.as_u64())),
        (Resource::Core, 0),
    ];
    for (resource, wanted) in ceilings {
        let limit = Some(wanted.min(inherited(resource)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })
            .with_context(|| format!("cannot limit {resource:?}"))?;
    }
    if rustix::process::getpriority_process(None)? < NICENESS {
        rustix::process::setpriority_process(None, NICENESS)?;
    }
    Ok(())
}

fn inherited(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)
}

/// Looks at the run, from its first process, and fails if it is past a limit.
pub fn check(limits: &Limits) -> Result<(), Failure> {
    let usage = Usage::now().context("cannot measure the run")?;
    let measures = [
        ("memory", usage.memory_bytes, limits.run_memory_bytes.as_u64()),
        // Memory that is reserved and never touched leads to the ceiling too.
        ("memory", usage.reserved_bytes, ceiling(limits.run_memory_bytes.as_u64()) / 8 * 7),
        ("processor time", usage.cpu_milliseconds, u64::from(limits.run_cpu_seconds.get()) * 1000),
        ("processes", usage.threads, limits.run_processes),
        ("descriptors", usage.descriptors, limits.run_descriptors),
        ("bytes written", usage.written_bytes, limits.run_write_bytes.as_u64()),
        ("files", usage.inodes, MAX_INODES),
    ];
    measures
        .into_iter()
        .find(|(_, used, limit)| used > limit)
        .map_or(Ok(()), |(on, ..)| Err(exceeded(on)))
}

pub fn exceeded(limit_on: &str) -> Failure {
    Failure::of_recipe(format!("the run met its limit on {limit_on}"))
}

#[derive(Default)]
struct Usage {
    memory_bytes: u64,
    /// The largest data segment of any one process.
    reserved_bytes: u64,
    cpu_milliseconds: u64,
    threads: u64,
    /// The most that any one process has open.
    descriptors: u64,
    written_bytes: u64,
    inodes: u64,
}

impl Usage {
    fn now() -> io::Result<Self> {
        let ended = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        let scratch = rustix::fs::statvfs(TEMPORARY)?;
        let mut usage = Self {
            cpu_milliseconds: (ended.user_time() + ended.system_time())
                .num_milliseconds()
                .cast_unsigned(),
            written_bytes: (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize,
            inodes: scratch.f_files - scratch.f_ffree,
            ..Self::default()
        };
        for entry in std::fs::read_dir("/proc")?.flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.parse().is_ok_and(|pid: u32| pid > 1))
            {
                // Reading fails for a process that has just ended.
                let _ = usage.add_process(&entry.path());
            }
        }
        usage.memory_bytes = usage.memory_bytes.max(ended.max_rss().cast_unsigned() * 1024);
        Ok(usage)
    }

    fn add_process(&mut self, process: &Path) -> io::Result<()> {
        // Not `read_to_string`: a process chooses its own name, and both files hold it.
        let read = |name| {
            std::fs::read(process.join(name))
                .map(|text| String::from_utf8_lossy(&text).into_owned())
        };
        let status = read("status")?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|value| value.split_whitespace().next()?.parse().ok()).unwrap_or(0_u64)
        };
        self.memory_bytes += (field("RssAnon:") + field("RssShmem:") + field("VmSwap:")) * 1024;
        self.reserved_bytes = self.reserved_bytes.max(field("VmData:") * 1024);
        self.threads += field("Threads:");

        // The four times that proc_pid_stat(5) numbers 14 to 17. The name is number 2.
        let stat = read("stat")?;
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
        self.cpu_milliseconds +=
            times.flat_map(str::parse::<u64>).sum::<u64>() * MILLISECONDS_PER_TICK;

        let open = std::fs::read_dir(process.join("fd"))?.count();
        self.descriptors = self.descriptors.max(open as u64);
        Ok(())
    }
}

pub const KERNEL_COUNTERS: &str = "/proc/vmstat";

/// How many processes the kernel has killed for want of memory, in any cgroup of this machine.
pub fn kills_for_memory() -> anyhow::Result<u64> {
    let counters = std::fs::read_to_string(KERNEL_COUNTERS).unwrap_or_default();
    let kills = counters.lines().find_map(|it| it.strip_prefix("oom_kill ")?.parse().ok());
    kills
        .ok_or_else(|| anyhow::anyhow!("without a cgroup, runs need oom_kill in {KERNEL_COUNTERS}"))
}
