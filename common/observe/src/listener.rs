//! The seccomp filter, and the descriptor on which its notifications arrive. No crate installs a filter with
//! user notification, so this module makes the raw system calls.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{allowlist, calls, interaction, loaders, memory, spoof};

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS` and its one flag, since Linux 6.6.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// The seccomp notification descriptor. Once it is closed, every call that the filter traps fails.
pub struct Listener(OwnedFd);

fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

/// Skips `jt` instructions if the loaded number passes the test, and `jf` if not.
fn jump(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    step(BPF_JMP | test, k, jt, jf)
}

/// The BPF program: it allows the calls in [`allowlist`], and sends all others to the listener.
fn filter(is_test: bool) -> Vec<sock_filter> {
    let [allow, notify] =
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|it| step(BPF_RET, it, 0, 0));
    let low = |argument: usize| load(offset_of!(seccomp_data, args) + 8 * argument);
    let high = |argument: usize| load(offset_of!(seccomp_data, args) + 8 * argument + 4);
    let is_large = |argument| {
        [high(argument), jump(BPF_JEQ, 0, 1, 0), notify, low(argument)]
            .into_iter()
            .chain([jump(BPF_JGE, memory::LARGE_REQUEST_BYTES, 1, 0), allow])
    };
    // These calls are trapped only for some arguments. A `PROT_NONE` mapping only reserves address space.
    let is_one_of = |argument, values: &[u32]| {
        let tests = values.iter().flat_map(|it| [jump(BPF_JEQ, *it, 0, 1), notify]);
        Vec::from_iter([low(argument)].into_iter().chain(tests).chain([allow]))
    };
    let mut by_arguments = vec![
        (
            libc::SYS_mmap,
            is_large(1).chain([low(2), jump(BPF_JEQ, 0, 0, 1), allow, notify]).collect(),
        ),
        (libc::SYS_mremap, is_large(2).chain([notify]).collect()),
        (libc::SYS_clock_gettime, is_one_of(0, &spoof::WALL_CLOCKS.map(|it| it as u32))),
    ];
    if is_test {
        by_arguments.extend(interaction::READS.map(|call| (call, is_one_of(0, &[0]))));
        by_arguments.extend([
            (libc::SYS_ioctl, is_one_of(1, &interaction::TERMINAL_REQUESTS)),
            (libc::SYS_prctl, is_one_of(0, &interaction::FILTER_OPTIONS)),
            (libc::SYS_seccomp, vec![notify]),
        ]);
    }

    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        jump(BPF_JEQ, calls::ARCHITECTURE, 1, 0),
        notify,
        load(offset_of!(seccomp_data, nr)),
    ];
    for (call, tests) in by_arguments {
        program.push(jump(BPF_JEQ, call as u32, 0, tests.len() as u8));
        program.extend(tests);
    }
    let mut numbers = Vec::from_iter(allowlist::numbers());
    numbers.sort_unstable();
    for range in numbers.chunk_by(|one, next| one + 1 == *next) {
        let (first, last) = (range[0], range[range.len() - 1]);
        program.extend([jump(BPF_JGE, first, 0, 2), jump(BPF_JGE, last + 1, 1, 0), allow]);
    }
    program.push(notify);
    program
}

/// The observer's response to a blocked system call.
pub(crate) enum Response {
    Continue,
    /// The call is skipped, and fails with this `errno`.
    Fail(i32),
    /// The call is skipped, and returns this value.
    Return(i64),
    /// The call is skipped, and returns a new descriptor for this file.
    Open(File),
}

impl Listener {
    /// Installs the filter on the calling thread. Everything that the thread starts inherits it.
    pub(crate) fn install(is_test: bool) -> io::Result<Self> {
        rustix::thread::set_no_new_privs(true)?;
        let mut filter = filter(is_test);
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies `program`, and a result that is not -1 is a new descriptor.
        let install = |flags: libc::c_ulong| unsafe {
            match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor as i32))),
            }
        };
        // The filter is no security boundary, so it does not need the slow speculation mitigations.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // With this flag (Linux 5.19), only a fatal signal interrupts a call that the observer has received.
        let listener = install(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
            .or_else(|_| install(flags))?;
        // A caller and the observer then wake each other on one processor. That would crowd parallel tests onto it.
        if !is_test {
            // SAFETY: this request takes a number. An older kernel refuses it and is only slower.
            unsafe { libc::ioctl(listener.0.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        }
        Ok(listener)
    }

    /// The next blocked call, or `None` if a signal has interrupted it meanwhile.
    pub(crate) fn receive(&self) -> Option<seccomp_notif> {
        // SAFETY: zeroes are valid for this plain struct, which is the one that the request fills.
        unsafe {
            let mut call: seccomp_notif = std::mem::zeroed();
            (libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0)
                .then_some(call)
        }
    }

    pub(crate) fn respond(&self, call: &seccomp_notif, response: Response) {
        let (val, error, flags) = match response {
            Response::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Response::Fail(errno) => (0, -errno, 0),
            Response::Return(value) => (value, 0, 0),
            Response::Open(file) if self.inject_fd(call, &file) => return,
            Response::Open(_) => return self.respond(call, Response::Continue),
        };
        let mut response = seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the request reads this struct. It fails only if the caller has been killed.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Completes the call with a new descriptor for `file`. Returns whether that worked.
    fn inject_fd(&self, call: &seccomp_notif, file: &File) -> bool {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: the request reads this struct.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) >= 0 }
    }

    /// Lets every call continue unobserved, until the last filtered process has exited.
    pub fn pass_through(self) {
        loop {
            let mut ready = [PollFd::new(&self, PollFlags::IN)];
            if poll(&mut ready, None).is_ok() && !ready[0].revents().contains(PollFlags::IN) {
                return;
            }
            if let Some(call) = self.receive() {
                self.respond(
                    &call,
                    loaders::respond_to_orphan(&call).unwrap_or(Response::Continue),
                );
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Listener {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl From<Listener> for OwnedFd {
    fn from(listener: Listener) -> Self {
        listener.0
    }
}
