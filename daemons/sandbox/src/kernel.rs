//! The calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::unistd::ForkResult;
use rustix::mount::MountAttrFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// From `linux/sched.h`. The `libc` crate's constant is too narrow to hold it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Proof that this process has one thread, so that a copy of it holds no lock that nobody will
/// release. Whoever has one starts no thread.
pub struct OnlyThread(());

impl OnlyThread {
    pub fn check() -> io::Result<Self> {
        let refusal = || io::Error::other("a thread has already been started");
        shippy_confine::has_one_thread()?.then_some(Self(())).ok_or_else(refusal)
    }

    /// Runs `child` in a copy of this process in which only `keep` is open. `child` must use no
    /// other descriptor of this process, so it must not log.
    pub fn fork(self, keep: &[BorrowedFd<'_>], child: impl FnOnce(Self)) -> io::Result<()> {
        // SAFETY: with one thread, the child may do all that the parent could.
        match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { .. } => Ok(()),
            ForkResult::Child => be_child(keep, || child(self)),
        }
    }

    /// As [`fork`](Self::fork), into new namespaces. Starting in a cgroup is much quicker than moving
    /// there, but needs `clone3`, which containers commonly forbid.
    pub fn clone_into(
        &self,
        namespaces: CloneFlags,
        cgroup: Option<OwnedFd>,
        keep: &[BorrowedFd<'_>],
        child: impl FnOnce(),
    ) -> io::Result<()> {
        assert!(!namespaces.intersects(CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES));
        let (flags, signal) = (u64::from(namespaces.bits().cast_unsigned()), libc::SIGCHLD as u64);
        // SAFETY: given no stack and no CLONE_VM, both calls return twice as `fork` does, and the
        // child has its own copy of all memory. With one thread, no lock in that copy is held.
        let process = Errno::result(unsafe {
            match &cgroup {
                Some(cgroup) => {
                    let (flags, cgroup) = (flags | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
                    let arguments = libc::clone_args {
                        flags,
                        exit_signal: signal,
                        cgroup,
                        ..std::mem::zeroed()
                    };
                    libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments))
                }
                None => libc::syscall(
                    libc::SYS_clone,
                    flags | signal,
                    0_usize,
                    0_usize,
                    0_usize,
                    0_usize,
                ),
            }
        })?;
        if process == 0 { be_child(keep, child) } else { Ok(()) }
    }
}

fn be_child(keep: &[BorrowedFd<'_>], child: impl FnOnce()) -> ! {
    let mut kept: Vec<_> = keep.iter().map(|kept| kept.as_raw_fd().cast_unsigned()).collect();
    kept.extend([0, 1, 2, u32::MAX]);
    kept.sort_unstable();
    for gap in kept.windows(2).filter(|gap| gap[0] + 1 < gap[1]) {
        // SAFETY: the owners of these descriptors are in the parent's frames, to which this
        // function neither returns nor unwinds, and `child` does not use them.
        if unsafe { libc::syscall(libc::SYS_close_range, gap[0] + 1, gap[1] - 1, 0) } != 0 {
            exit();
        }
    }
    let _ = catch_unwind(AssertUnwindSafe(child));
    exit()
}

/// Ends a child, all threads at once, without running what its parent arranged for its own exit.
/// Nobody reads the status.
pub fn exit() -> ! {
    // SAFETY: it takes no pointer and does not return.
    unsafe { libc::_exit(0) }
}

pub fn ignore(signal: Signal) -> io::Result<()> {
    // SAFETY: no handler is installed, and the previous one is not called.
    unsafe { nix::sys::signal::signal(signal, SigHandler::SigIgn) }?;
    Ok(())
}

/// Gives every signal its default action, and unblocks all on this thread. The C library's
/// `sigaction` would refuse to touch the handlers that it installs for itself.
pub fn reset_signals() -> io::Result<()> {
    const MASK_BYTES: usize = 8;
    // The kernel's handler, flags, restorer and mask. All zero is SIG_DFL.
    let default = [0_u64; 4];
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the kernel reads 32 bytes and writes none. The C library needs its handlers only
        // to cancel a thread or to change ids, and this program does neither.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0_usize, MASK_BYTES)
        })?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Adds `attributes` to a mount and to all below it. Unlike a remount, this leaves alone the flags
/// that a user namespace may not change.
pub fn restrict_mounts(top: impl AsFd, attributes: MountAttrFlags) -> io::Result<()> {
    let attr_set = attributes.bits().into();
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (top, flags) = (top.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    let size = size_of_val(&change);
    // SAFETY: the kernel reads an empty C string and `size` bytes of `change`, and writes nothing.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, top, c"".as_ptr(), flags, &raw const change, size)
    })?;
    Ok(())
}

/// Lets the runtime wait until `descriptor` is readable.
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one description open under one number for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}
