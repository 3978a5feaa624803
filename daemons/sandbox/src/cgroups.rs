//! A cgroup for each run, under the subtree that systemd has delegated to the helper.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use shippy_daemon::config::Limits;

use crate::limits;
use crate::protocol::Failure;

const MOUNT: &str = "/sys/fs/cgroup";
/// The helper moves into this child, since a cgroup that gives its children controllers holds no process.
const OWN_LEAF: &str = "helper";
/// A cgroup can stay busy for a moment after its last process has gone.
const REMOVE_RETRY_DELAY: Duration = Duration::from_millis(5);
const MAX_REMOVE_ATTEMPTS: usize = 2000;

pub struct Subtree {
    path: PathBuf,
    count: AtomicU64,
}

impl Subtree {
    /// Takes charge of this process's cgroup, if that is plainly its own. The error says why not.
    pub fn take() -> anyhow::Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
        let path = Path::new(MOUNT).join(own.unwrap_or_default());
        let offered = fs::read_to_string(path.join("cgroup.controllers"));
        let offered = offered.ok().context("this machine does not use cgroup v2")?;
        let uid = rustix::process::geteuid();
        let is_alone = fs::read_to_string(path.join("cgroup.procs"))?.lines().count() == 1;
        let is_delegated = !uid.is_root() && path.metadata()?.uid() == uid.as_raw() && is_alone;
        ensure!(is_delegated, "none is delegated to the helper, as its systemd unit does");
        let has = |name: &&str| offered.split_whitespace().any(|it| it == *name);
        ensure!(["memory", "pids"].iter().all(has), "memory and pids are not both delegated");

        fs::create_dir_all(path.join(OWN_LEAF))?;
        fs::write(path.join(OWN_LEAF).join("cgroup.procs"), "0")?;
        for controller in ["memory", "pids", "cpu"].into_iter().filter(has) {
            fs::write(path.join("cgroup.subtree_control"), format!("+{controller}"))?;
        }
        Ok(Self { path, count: 0.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn make(&self, limits: &Limits) -> io::Result<Cgroup> {
        let number = self.count.fetch_add(1, Ordering::Relaxed);
        let cgroup = Cgroup(self.path.join(format!("run-{}-{number}", std::process::id())));
        fs::create_dir(&cgroup.0)?;
        // A run writes to a tmpfs, which counts as memory too.
        let memory =
            limits.run_memory_bytes.as_u64().saturating_add(limits.run_write_bytes.as_u64());
        cgroup.set("memory.max", memory)?;
        cgroup.set("pids.max", limits.run_processes.saturating_add(limits::OWN_THREADS))?;
        // A kernel without swap has no such file.
        let _ = cgroup.set("memory.swap.max", 0);
        Ok(cgroup)
    }
}

/// One run's cgroup. Dropping it kills what is in it.
pub struct Cgroup(PathBuf);

impl Cgroup {
    fn set(&self, name: &str, value: u64) -> io::Result<()> {
        fs::write(self.0.join(name), value.to_string())
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(&self.0)
    }

    fn has_counted(&self, file: &str, event: &str) -> io::Result<bool> {
        let counts = fs::read_to_string(self.0.join(file))?;
        Ok(counts
            .lines()
            .filter_map(|it| it.split_once(' '))
            .any(|it| it.0 == event && it.1 != "0"))
    }

    /// Empties and removes it. Fails if that cannot be done, or if the kernel refused the run anything.
    pub async fn end(self) -> Result<(), Failure> {
        self.set("cgroup.kill", 1).context("cannot kill a run's cgroup")?;
        let counters = [("memory.events", "oom", "memory"), ("pids.events", "max", "processes")];
        let mut verdict = Ok(());
        for (file, event, limit) in counters {
            if self.has_counted(file, event)? {
                verdict = Err(limits::exceeded(limit));
            }
        }
        for _ in 0..MAX_REMOVE_ATTEMPTS {
            if fs::remove_dir(&self.0).is_ok() {
                return verdict;
            }
            tokio::time::sleep(REMOVE_RETRY_DELAY).await;
        }
        Err(Failure::of_recipe("the run's cgroup cannot be emptied"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // After `end` the cgroup is gone, and both calls fail.
        let _ = self.set("cgroup.kill", 1);
        let _ = fs::remove_dir(&self.0);
    }
}
