//! Starting one daemon: its descriptors, its uid, and none of this process's privileges.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, ForkResult, Gid, Pid, Uid};
use rustix::thread::CapabilitiesSecureBits;
use shippy_daemon::{Daemon, Socket, layout};

use crate::sockets::{self, Sockets};
use crate::uids::Uids;

const FIRST_SOCKET: RawFd = shippy_daemon::Sockets::FIRST;

/// A daemon's executable, with all that it is started with.
pub struct Program<'a> {
    pub daemon: Daemon,
    /// Where the daemon says that it is ready.
    pub notifications: UnixDatagram,
    notification_path: String,
    /// Held open because the daemon's uid may be unable to reach it by path, and so that a restart
    /// after an upgrade does not mix versions.
    executable: File,
    uids: Uids,
    sockets: Vec<(Socket, BorrowedFd<'a>)>,
    options: &'a [String],
}

impl<'a> Program<'a> {
    /// Finds the daemon's executable in the folder of `shippy-box`'s own.
    pub fn find(
        daemon: Daemon,
        uids: Uids,
        sockets: &'a Sockets,
        options: &'a [String],
    ) -> anyhow::Result<Self> {
        let path = std::env::current_exe()?.with_file_name(daemon.program());
        let mut executable = File::open(&path).with_context(|| {
            format!("cannot open {}, which is installed along with shippy-box", path.display())
        })?;
        if uids.are_separate() && executable.metadata()?.mode() & 0o005 != 0o005 {
            // Installed under a strict umask, so the daemon's uid may not run it.
            let copy = PathBuf::from_iter([layout::RUN, daemon.program()]);
            std::io::copy(&mut executable, &mut File::create_new(&copy)?)?;
            fs::set_permissions(&copy, Permissions::from_mode(0o555))?;
            executable = File::open(copy)?;
        }
        let (notifications, notification_path) = sockets::bind_notification(daemon, uids)?;
        let sockets = sockets.served_by(daemon);
        Ok(Self { daemon, notifications, notification_path, executable, uids, sockets, options })
    }

    pub fn start(&self) -> anyhow::Result<Pid> {
        let parent = unistd::getpid();
        // SAFETY: shippy-box has one thread, so no lock is held by a thread that the child lacks.
        match unsafe { unistd::fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => Ok(child),
            ForkResult::Child => {
                let Err(error) = self.become_daemon(parent);
                // Not through the log: its socket's number may have been given to a listener.
                eprintln!("shippy-box: cannot start {}: {error:#}", self.daemon.program());
                // SAFETY: ends the child without running the destructors of the parent's state.
                unsafe { libc::_exit(1) }
            }
        }
    }

    fn become_daemon(&self, parent: Pid) -> anyhow::Result<Infallible> {
        // Away from the terminal: Ctrl-C reaches the box alone, which stops the daemons in order.
        unistd::setsid()?;
        let executable = self.arrange_descriptors()?;
        if self.uids.are_separate() {
            drop_privileges(self.uids.of(self.daemon)).context("cannot drop privileges")?;
        }
        prctl::set_no_new_privs()?;
        // After the change of uid, which clears it.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(unistd::getppid() == parent, "the box has gone");
        SigSet::empty().thread_set_mask()?;

        let names: Vec<_> = self.sockets.iter().map(|(socket, _)| socket.name()).collect();
        let mut environment = vec![
            "PATH=/usr/local/bin:/usr/bin:/bin".to_owned(),
            format!("LISTEN_PID={}", unistd::getpid()),
            format!("LISTEN_FDS={}", names.len()),
            format!("LISTEN_FDNAMES={}", names.join(":")),
            format!("NOTIFY_SOCKET={}", self.notification_path),
        ];
        environment
            .extend(std::env::var("RUST_BACKTRACE").map(|on| format!("RUST_BACKTRACE={on}")));
        // They may hold a password, so only the daemons that use a proxy get them.
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let names = names.filter(|it| {
            matches!(self.daemon, Daemon::Worker | Daemon::Signin)
                && it.to_lowercase().ends_with("_proxy")
        });
        environment
            .extend(names.filter_map(|it| Some(format!("{it}={}", std::env::var(&it).ok()?))));
        let arguments = [&[self.daemon.program().to_owned()], self.options].concat();
        Ok(unistd::fexecve(executable, &c_strings(arguments)?, &c_strings(environment)?)?)
    }

    /// Leaves the daemon standard error and its sockets, and returns the executable's new descriptor.
    fn arrange_descriptors(&self) -> anyhow::Result<OwnedFd> {
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(std::io::stderr())?;
        close_all_on_exec()?;
        // Everything moves clear of the sockets' numbers before any of those is overwritten.
        let clear = FIRST_SOCKET + RawFd::try_from(self.sockets.len())?;
        let move_clear = |descriptor| rustix::io::fcntl_dupfd_cloexec(descriptor, clear);
        let executable = move_clear(self.executable.as_fd())?;
        let moved = self.sockets.iter().map(|&(_, socket)| move_clear(socket));
        for (socket, number) in moved.collect::<Result<Vec<_>, _>>()?.iter().zip(FIRST_SOCKET..) {
            // SAFETY: whatever owned `number` is never used again, as the child executes or exits.
            Errno::result(unsafe { libc::dup2(socket.as_raw_fd(), number) })?;
        }
        Ok(executable)
    }
}

/// Whoever started the box may have left it descriptors that a daemon must not have.
fn close_all_on_exec() -> anyhow::Result<()> {
    // SAFETY: sets a flag, and neither closes a descriptor nor touches memory.
    let done = unsafe {
        libc::syscall(libc::SYS_close_range, FIRST_SOCKET, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
    };
    Ok(Errno::result(done).map(drop)?)
}

/// Becomes `uid`, with no other group and no capability, now or after `exec`, even as root.
fn drop_privileges(uid: u32) -> anyhow::Result<()> {
    shippy_confine::empty_the_bounding_set()?;
    rustix::thread::set_capabilities_secure_bits(
        CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
    )?;
    unistd::setgroups(&[])?;
    unistd::setgid(Gid::from_raw(uid))?;
    unistd::setuid(Uid::from_raw(uid))?;
    Ok(shippy_confine::drop_capabilities()?)
}

fn c_strings(texts: Vec<String>) -> Result<Vec<CString>, std::ffi::NulError> {
    texts.into_iter().map(CString::new).collect()
}
