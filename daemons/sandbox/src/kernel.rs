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

/// It has no guard page, so a cloned process does on another thread whatever a client can steer.
const CLONE_STACK_BYTES: usize = 2 << 20;

/// Proof that this process has one thread, so that a copy of it holds no lock that nobody will
/// release. Whoever has one starts no thread.
pub struct OnlyThread(());

impl OnlyThread {
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(())),
            _ => Err(io::Error::other("a thread has already been started")),
        }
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

    /// As [`fork`](Self::fork), into new namespaces.
    pub fn clone_into(
        &self,
        namespaces: CloneFlags,
        keep: &[BorrowedFd<'_>],
        child: impl Fn(),
    ) -> io::Result<()> {
        assert!(!namespaces.intersects(CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES));
        let mut stack = vec![0; CLONE_STACK_BYTES];
        let child = Box::new(|| be_child(keep, &child));
        // SAFETY: without CLONE_VM the child has its own copy of the stack and of all that the
        // closure borrows, and with one thread no lock in that copy is held.
        unsafe { nix::sched::clone(child, &mut stack, namespaces, Some(libc::SIGCHLD)) }?;
        Ok(())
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
