//! Signals by number, so that the real-time ones count too. `nix` has names only for the others.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, mem, ptr};

use nix::libc::{self, c_int};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signal::{sigaction, signal};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;

/// A signal that was taken while it was blocked.
pub struct Received(libc::siginfo_t);

impl Received {
    /// Waits for any signal. `None` once the time has run out.
    pub fn next(timeout: Option<Duration>) -> Option<Self> {
        Self::next_in(SigSet::all().as_ref(), timeout)
    }

    pub fn with_number(number: c_int, timeout: Duration) -> Option<Self> {
        Self::next_in(&only(number), Some(timeout))
    }

    fn next_in(set: &libc::sigset_t, timeout: Option<Duration>) -> Option<Self> {
        let timeout = timeout.map(TimeSpec::from_duration);
        let timeout = timeout.as_ref().map_or(ptr::null(), |it| it.as_ref());
        loop {
            // SAFETY: all zeros is a valid `siginfo_t`, and each pointer is to a live value or null.
            unsafe {
                let mut info = mem::zeroed();
                if libc::sigtimedwait(set, &mut info, timeout) > 0 {
                    return Some(Self(info));
                }
            }
            // Being stopped and continued ends the wait early.
            (io::Error::last_os_error().kind() == io::ErrorKind::Interrupted).then_some(())?;
        }
    }

    pub fn number(&self) -> c_int {
        self.0.si_signo
    }

    /// The process that sent it. `None` for the kernel, as with Ctrl-C or a child's end.
    pub fn sender(&self) -> Option<Pid> {
        let is_sent = matches!(self.0.si_code, libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL);
        // SAFETY: with these codes the kernel has filled in the sender.
        is_sent.then(|| Pid::from_raw(unsafe { self.0.si_pid() }))
    }

    /// Sends the same signal to a process, with its value if it has one.
    pub fn forward_to(&self, process: Pid) {
        // SAFETY: the kernel has filled in the value of a queued signal, and nothing follows it as a
        // pointer.
        unsafe {
            match self.0.si_code {
                libc::SI_QUEUE => {
                    libc::sigqueue(process.as_raw(), self.number(), self.0.si_value())
                }
                _ => libc::kill(process.as_raw(), self.number()),
            }
        };
    }
}

fn only(number: c_int) -> libc::sigset_t {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the set is initialised, and a number that is no signal leaves it empty.
    unsafe { libc::sigaddset(&mut set, number) };
    set
}

pub fn is_ignored(number: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets a signal have its default effect on this process, even if it is blocked, caught or ignored.
pub fn take_default_action(number: c_int) {
    // SAFETY: the default action runs no code of ours, and the sets are live and initialised.
    unsafe {
        let mut mask = *SigSet::empty().as_ref();
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only(number), &mut mask);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
    }
}

/// The signals as this process had them when it started.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: SigSet,
    on_child: SigHandler,
}

/// Blocks every signal, to be [`Received`] instead. Call it before any thread starts.
pub fn block_all() -> io::Result<Inherited> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // While SIGCHLD is ignored, the kernel discards the status of a child that ends.
    // SAFETY: the default action runs no code of ours.
    Ok(Inherited { mask, on_child: unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }? })
}

impl Inherited {
    pub fn pass_to(self, command: &mut Command) {
        // SAFETY: the action is no code of ours, since this program has no handler for this signal. The
        // hook makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                signal(Signal::SIGCHLD, self.on_child)?;
                Ok(self.mask.thread_set_mask()?)
            });
        }
    }
}

static WAS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// While this lives, the signals that are sent to a whole process group to end it do not end this
/// process. A program that it starts has them as usual.
pub struct SignalGuard(Vec<(Signal, SigAction)>);

impl SignalGuard {
    pub fn install() -> Self {
        use Signal::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

        extern "C" fn note(_: c_int) {
            WAS_CAUGHT.store(true, Ordering::Relaxed);
        }
        let action =
            SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
        let signals = [SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
        // A child inherits that a signal is ignored, and would not inherit it past a handler.
        let signals = signals.filter(|it| !is_ignored(*it as c_int));
        // SAFETY: the handler only stores to an atomic.
        Self(signals.filter_map(|it| Some((it, unsafe { sigaction(it, &action) }.ok()?))).collect())
    }

    /// Restores the earlier actions, and says whether one of the signals came.
    pub fn finish(self) -> bool {
        drop(self);
        WAS_CAUGHT.swap(false, Ordering::Relaxed)
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        for (signal, action) in &self.0 {
            // SAFETY: this action was in force before.
            let _ = unsafe { sigaction(*signal, action) };
        }
    }
}
