//! Paths that are not keyed, because they affect how a program runs and not what it outputs. The more a file
//! reveals that an output could contain, the fewer kinds of program it is harmless for.

use std::path::Path;

use shippy_inputs::FileView;

use super::programs::Origin;

/// What is in these differs from run to run.
pub const KERNELS_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Harmless for any code. In each of these lists, a path includes everything below it.
const FOR_ALL: &[&str] = &[
    // Devices without content.
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
    "/etc/locale.alias",
];

/// Harmless for installed programs: the system's libraries read these on their own.
const FOR_TOOLS: &[&str] = &[
    "/proc/stat",
    "/proc/mounts",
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
    // libuv, to learn which system calls the kernel has.
    "/proc/version_signature",
    // The time zone, which a second run changes.
    "/etc/localtime",
    "/usr/share/zoneinfo",
];

/// Harmless only for rustc, the C toolchain and the loader.
const FOR_COMPILERS: &[&str] = &[
    // Processors and memory, for thread pools and allocators.
    "/etc/malloc.conf",
    "/etc/_rjem_malloc.conf",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/sys/vm",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
    // The loader's search path, which GNU ld consults too.
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    "/etc/ld.so.preload",
    // The language of their messages.
    "/usr/lib/locale",
    "/usr/share/locale",
    "/usr/share/locale-langpack",
];

/// The greatest [`Origin`] for which this canonical path is harmless, when `thread` accesses it.
pub fn harmless_up_to(path: &Path, thread: u32, files: &dyn FileView) -> Option<Origin> {
    let text = path.to_str()?;
    // Compare strings, because this runs for every call and comparing `Path`s is slow.
    let is_in = |list: &[&str]| {
        list.iter()
            .filter_map(|it| text.strip_prefix(it))
            .any(|it| it.is_empty() || it.starts_with('/'))
    };
    match () {
        () if is_in(FOR_ALL) => Some(Origin::Build),
        () if is_cpu_count_file(path) => Some(Origin::Tool),
        () if text.starts_with("/usr/lib") && text.contains("/gconv/") => Some(Origin::Build),
        () if is_in(FOR_TOOLS) => Some(Origin::Tool),
        () if is_in(FOR_COMPILERS) => Some(Origin::Compiler),
        () => proc_self_harmless_up_to(text, thread, files),
    }
}

/// Whether this tells of processors and memory, and of nothing private.
pub fn describes_hardware(path: &Path) -> bool {
    const PATHS: &[&str] = &[
        "/proc/cpuinfo",
        "/proc/loadavg",
        "/proc/meminfo",
        "/proc/stat",
        "/proc/sys/vm",
        "/sys/devices/system/cpu",
        "/sys/devices/system/node",
        "/sys/kernel/mm",
    ];
    PATHS.iter().any(|it| path.starts_with(it))
}

/// Whether libc or Rust's standard library reads this to count CPUs. A second run changes that count.
pub fn is_cpu_count_file(path: &Path) -> bool {
    let (text, name) =
        (path.to_string_lossy(), path.file_name().unwrap_or_default().to_string_lossy());
    let is_quota = |rest: &str| {
        rest.starts_with("cpu") || name.starts_with("cpu.") || name == "cgroup.controllers"
    };
    text.strip_prefix("/sys/fs/cgroup/").is_some_and(is_quota)
        || text.starts_with("/proc/") && matches!(&*name, "cgroup" | "mountinfo")
        || text.starts_with("/sys/devices/system/cpu")
            && matches!(&*name, "cpu" | "online" | "possible")
}

/// Whether this harmless path also exists in the sandbox, or system libraries probe it on their own. Testing
/// for any other would let a run tell the sandbox from a client.
pub fn may_be_probed(path: &Path) -> bool {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    is_in(&["/usr"])
        || is_in(&["/dev"]) && path != Path::new("/dev/tty")
        || path
            .strip_prefix("/proc")
            .is_ok_and(|rest| rest.to_string_lossy().starts_with(|it: char| it.is_ascii_digit()))
}

fn proc_self_harmless_up_to(path: &str, thread: u32, files: &dyn FileView) -> Option<Origin> {
    let mut names = path.strip_prefix("/proc/")?.split('/');
    let is_self =
        |id: u32| id == thread || files.exists(format!("/proc/{id}/task/{thread}").as_ref());
    names.next()?.parse().ok().filter(|id| is_self(*id))?;
    let name = names.next();
    match if name == Some("task") { names.nth(1) } else { name } {
        None | Some("auxv" | "cwd" | "exe" | "fd" | "maps") => Some(Origin::Build),
        Some("mounts") => Some(Origin::Tool),
        Some("stat" | "statm" | "status") => Some(Origin::Compiler),
        Some(_) => None,
    }
}
