//! The calls by which a test could notice that it is observed. The filter traps them only in a test's run.

use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use crate::calls::is_foreign;
use crate::process::Process;
use crate::{Event, Interaction};

/// The calls that read the descriptor in their first argument, or can copy it.
pub const READS: [libc::c_long; 6] = [
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_splice,
    libc::SYS_copy_file_range,
    libc::SYS_dup,
    libc::SYS_fcntl,
];
/// What `isatty` and its relatives ask.
pub const TERMINAL_REQUESTS: [u32; 3] =
    [libc::TCGETS as u32, libc::TCGETS2 as u32, libc::TIOCGWINSZ as u32];
pub const FILTER_OPTIONS: [u32; 3] =
    [libc::PR_GET_SECCOMP as u32, libc::PR_SET_SECCOMP as u32, libc::PR_GET_NO_NEW_PRIVS as u32];

/// The pipes that stand in for a test's standard streams, by their names in `/proc`. The input comes first.
pub struct StandardStreams([PathBuf; 3]);

impl StandardStreams {
    pub fn of(pipes: [&PipeReader; 3]) -> io::Result<Self> {
        let [input, output, errors] =
            pipes.map(|it| std::fs::read_link(format!("/proc/self/fd/{}", it.as_raw_fd())));
        Ok(Self([input?, output?, errors?]))
    }

    /// The events of one of these calls. `None` for any other.
    pub fn events(&self, call: &libc::seccomp_notif) -> Option<Vec<Event>> {
        let is_among = |streams: &[PathBuf]| {
            let file = Process(call.pid).path_of_fd(call.data.args[0] as i32);
            file.is_ok_and(|it| streams.contains(&it))
        };
        let interaction = match libc::c_long::from(call.data.nr) {
            _ if is_foreign(&call.data) => return None,
            // Shells use the other way of copying, and only to set their input aside.
            libc::SYS_fcntl if call.data.args[1] as i32 != libc::F_DUPFD_CLOEXEC => None,
            number if READS.contains(&number) => {
                is_among(&self.0[..1]).then_some(Interaction::Input)
            }
            libc::SYS_ioctl => is_among(&self.0).then_some(Interaction::Terminal),
            libc::SYS_prctl | libc::SYS_seccomp => Some(Interaction::Seccomp),
            libc::SYS_ptrace => Some(Interaction::Tracing),
            _ => return None,
        };
        Some(Vec::from_iter(interaction.map(|with| Event::Interaction { with, thread: call.pid })))
    }
}
