//! Reads that do not count: they steer how a program runs, and not what it makes. The fewer programs a
//! path is harmless to, the more there is in it that a result could hold.

use std::path::Path;

use shippy_inputs::FileView;

use super::programs::Code;

/// To any code. Like the next two lists, each is with all that is below it.
const TO_ALL: &[&str] = &[
    // Devices without content.
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
    "/etc/locale.alias",
];

/// What the system's libraries read in any program, unasked.
const TO_TOOLS: &[&str] = &[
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

/// To rustc, the C toolchain and the loader.
const TO_COMPILERS: &[&str] = &[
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

/// The last kind of code, from compilers to the build's own, to which this path is harmless. It has had its
/// links resolved, and `thread` is the one that asks.
pub fn harmless_up_to(path: &Path, thread: u32, files: &dyn FileView) -> Option<Code> {
    let text = path.to_str()?;
    // As text, since this is asked for each call and comparing paths is slow.
    let is_in = |list: &[&str]| {
        list.iter()
            .filter_map(|it| text.strip_prefix(it))
            .any(|it| it.is_empty() || it.starts_with('/'))
    };
    match () {
        () if is_in(TO_ALL) => Some(Code::Own),
        () if is_for_counting_processors(path) => Some(Code::Tool),
        () if text.starts_with("/usr/lib") && text.contains("/gconv/") => Some(Code::Own),
        () if is_in(TO_TOOLS) => Some(Code::Tool),
        () if is_in(TO_COMPILERS) => Some(Code::Compiler),
        () => of_its_own_process(text, thread, files),
    }
}

/// Whether the C library or Rust's reads this to count the processors, whose number a second run changes.
pub fn is_for_counting_processors(path: &Path) -> bool {
    let (text, name) =
        (path.to_string_lossy(), path.file_name().unwrap_or_default().to_string_lossy());
    let is_a_quota = |rest: &str| {
        rest.starts_with("cpu") || name.starts_with("cpu.") || name == "cgroup.controllers"
    };
    text.strip_prefix("/sys/fs/cgroup/").is_some_and(is_a_quota)
        || text.starts_with("/proc/") && matches!(&*name, "cgroup" | "mountinfo")
        || text.starts_with("/sys/devices/system/cpu")
            && matches!(&*name, "cpu" | "online" | "possible")
}

/// Whether the sandbox has this harmless path too, or the system's libraries look for it unasked. Whether
/// any other exists would tell the sandbox from a client.
pub fn may_be_looked_for(path: &Path) -> bool {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    is_in(&["/usr"])
        || is_in(&["/dev"]) && path != Path::new("/dev/tty")
        || path
            .strip_prefix("/proc")
            .is_ok_and(|rest| rest.to_string_lossy().starts_with(|it: char| it.is_ascii_digit()))
}

fn of_its_own_process(path: &str, thread: u32, files: &dyn FileView) -> Option<Code> {
    let mut names = path.strip_prefix("/proc/")?.split('/');
    let is_its_own =
        |id: u32| id == thread || files.exists(format!("/proc/{id}/task/{thread}").as_ref());
    names.next()?.parse().ok().filter(|id| is_its_own(*id))?;
    let name = names.next();
    match if name == Some("task") { names.nth(1) } else { name } {
        None | Some("auxv" | "cwd" | "exe" | "fd" | "maps") => Some(Code::Own),
        Some("mounts") => Some(Code::Tool),
        Some("stat" | "statm" | "status") => Some(Code::Compiler),
        Some(_) => None,
    }
}
