//! Reads that do not count: they steer how a program runs, and not what it makes.

use std::path::Path;

/// Each with all that is below it.
const PATHS: &[&str] = &[
    // Devices without content.
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
    // Core counts and memory, for thread pools and allocators.
    "/etc/malloc.conf",
    "/etc/_rjem_malloc.conf",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/stat",
    "/proc/sys/vm",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
    // The kernel's limits, which `sysconf` and shells ask for.
    "/proc/sys/fs/nr_open",
    "/proc/sys/fs/pipe-max-size",
    "/proc/sys/kernel/cap_last_cap",
    "/proc/sys/kernel/ngroups_max",
    "/proc/sys/kernel/pid_max",
    "/proc/sys/kernel/threads-max",
    // libselinux and libgcrypt, as they start.
    "/etc/selinux",
    "/proc/filesystems",
    "/proc/sys/crypto",
    "/selinux",
    "/sys/fs/selinux",
    // The loader's search path, which GNU ld consults too.
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    "/etc/ld.so.preload",
    // The locale and the time zone.
    "/etc/locale.alias",
    "/etc/localtime",
    "/usr/lib/locale",
    "/usr/share/locale",
    "/usr/share/locale-langpack",
    "/usr/share/zoneinfo",
];

/// In a process's own folder in `/proc`.
const OF_A_PROCESS: &[&str] = &[
    "auxv",
    "cgroup",
    "cwd",
    "exe",
    "fd",
    "maps",
    "mountinfo",
    "mounts",
    "stat",
    "statm",
    "status",
];

/// `path` has had its links resolved.
pub fn is_harmless(path: &Path) -> bool {
    let Some(text) = path.to_str() else { return false };
    let is_within = |folder: &&str| {
        text.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let of_a_process = || {
        let mut names = text.strip_prefix("/proc/")?.split('/');
        names.next().filter(|id| id.parse::<u32>().is_ok())?;
        let name = names.next();
        let name = if name == Some("task") { names.nth(1) } else { name };
        Some(name.is_none_or(|name| OF_A_PROCESS.contains(&name)))
    };
    PATHS.iter().any(is_within)
        || matches!(text, "/dev" | "/proc" | "/sys")
        || of_a_process() == Some(true)
        || text.starts_with("/usr/lib") && text.contains("/gconv/")
}
