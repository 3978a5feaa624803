//! Fakes the host, the user and the time in the system calls of a second run. The preloaded library does the
//! same for clocks that need no system call, and for files' timestamps and owners.

use std::io;
use std::time::SystemTime;

use libc::c_long;
use rustix::process::{getegid, geteuid};

use crate::listener::Response;
use crate::process::Process;
use crate::protocol::{CLOCK_OFFSET_SECONDS, spoofed_id};

pub const WALL_CLOCKS: [libc::clockid_t; 4] = [
    libc::CLOCK_REALTIME,
    libc::CLOCK_REALTIME_COARSE,
    libc::CLOCK_REALTIME_ALARM,
    libc::CLOCK_TAI,
];

/// The length of each field of a `utsname`.
const UTSNAME_FIELD_BYTES: usize = 65;

/// The faked response to a call, or `None` if the call is not spoofed.
pub fn respond(call: &libc::seccomp_notif) -> Option<Response> {
    let (process, arguments) = (Process(call.pid), call.data.args);
    let [uid, gid] = [geteuid().as_raw(), getegid().as_raw()].map(spoofed_id);
    let fill = |places: &[u64], bytes: &[u8], value| {
        let mut places = places.iter().filter(|address| **address != 0);
        places.try_for_each(|address| process.write(*address, bytes)).map(|()| value)
    };
    let now =
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs() as i64) - CLOCK_OFFSET_SECONDS;
    let timestamp = [now, 0].map(i64::to_ne_bytes).concat();
    let value: io::Result<i64> = match c_long::from(call.data.nr) {
        libc::SYS_getuid | libc::SYS_geteuid => Ok(uid.into()),
        libc::SYS_getgid | libc::SYS_getegid => Ok(gid.into()),
        libc::SYS_getresuid => fill(&arguments[..3], &uid.to_ne_bytes(), 0),
        libc::SYS_getresgid => fill(&arguments[..3], &gid.to_ne_bytes(), 0),
        libc::SYS_getgroups if arguments[0] as i32 == 0 => Ok(1),
        libc::SYS_getgroups => fill(&arguments[1..2], &gid.to_ne_bytes(), 1),
        libc::SYS_uname => fill(&arguments[..1], &fake_utsname(), 0),
        libc::SYS_clock_gettime => fill(&arguments[1..2], &timestamp, 0),
        libc::SYS_gettimeofday => fill(&arguments[..1], &timestamp, 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_time => fill(&arguments[..1], &now.to_ne_bytes(), now),
        // `tar` and `posix_spawn` pass the spoofed ids to these calls, which would fail if they were really made.
        libc::SYS_setuid | libc::SYS_setreuid | libc::SYS_setresuid => Ok(0),
        libc::SYS_setgid | libc::SYS_setregid | libc::SYS_setresgid => Ok(0),
        libc::SYS_fchown | libc::SYS_fchownat => Ok(0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown | libc::SYS_lchown => Ok(0),
        _ => return None,
    };
    Some(value.map_or(Response::Fail(libc::EFAULT), Response::Return))
}

/// A `utsname` with the real system and architecture, and no part of the real host's or kernel's names.
fn fake_utsname() -> Vec<u8> {
    let real = rustix::system::uname();
    let has_a_domain = real.nodename().to_bytes().contains(&b'.');
    let host: &[u8] = if has_a_domain { b"another-host" } else { b"another-host.invalid" };
    let (system, machine) = (real.sysname().to_bytes(), real.machine().to_bytes());
    let names = [system, host, b"4.19.999-other", b"#0 another build", machine, b"invalid"];
    names
        .iter()
        .flat_map(|name| {
            name.iter().copied().chain([0; UTSNAME_FIELD_BYTES]).take(UTSNAME_FIELD_BYTES)
        })
        .collect()
}
