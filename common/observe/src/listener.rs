//! The observing filter and its listener. No library installs a filter that notifies, so these are
//! the raw calls.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{calls, disguise, harmless, loaders, memory};

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS` and its one flag, since Linux 6.6.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// Where a filtered process's calls wait. Once it is closed, those calls fail.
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

/// Lets the harmless calls pass, and notifies of all others.
fn filter() -> Vec<sock_filter> {
    let [allow, notify] =
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|it| step(BPF_RET, it, 0, 0));
    let low = |argument: usize| load(offset_of!(seccomp_data, args) + 8 * argument);
    let high = |argument: usize| load(offset_of!(seccomp_data, args) + 8 * argument + 4);
    let is_large = |argument| {
        [high(argument), jump(BPF_JEQ, 0, 1, 0), notify, low(argument)]
            .into_iter()
            .chain([jump(BPF_JGE, memory::LARGE, 1, 0), allow])
    };
    // Each of these passes or not by its arguments. Address space without access is only set aside.
    let is_a_wall_clock = disguise::WALL_CLOCKS.map(|it| [jump(BPF_JEQ, it as u32, 0, 1), notify]);
    let by_arguments = [
        (
            libc::SYS_mmap,
            is_large(1).chain([low(2), jump(BPF_JEQ, 0, 0, 1), allow, notify]).collect(),
        ),
        (libc::SYS_mremap, is_large(2).chain([notify]).collect()),
        (libc::SYS_clock_gettime, [&[low(0)], is_a_wall_clock.as_flattened(), &[allow]].concat()),
    ];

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
    let mut numbers = Vec::from_iter(harmless::numbers());
    numbers.sort_unstable();
    for range in numbers.chunk_by(|one, next| one + 1 == *next) {
        let (first, last) = (range[0], range[range.len() - 1]);
        program.extend([jump(BPF_JGE, first, 0, 2), jump(BPF_JGE, last + 1, 1, 0), allow]);
    }
    program.push(notify);
    program
}

/// What becomes of a waiting call.
pub(crate) enum Answer {
    GoAhead,
    /// It is not made, and fails with this `errno`.
    Fail(i32),
    /// It is not made, and returns this.
    Return(i64),
    /// It is not made, and returns a new descriptor for this file.
    Open(File),
}

impl Listener {
    /// Filters the calling thread and all that it starts.
    pub(crate) fn install() -> io::Result<Self> {
        rustix::thread::set_no_new_privs(true)?;
        let mut filter = filter();
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies `program`, and a result that is not -1 is a new descriptor.
        let install = |flags: libc::c_ulong| unsafe {
            match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor as i32))),
            }
        };
        // This filter guards nothing, so it need not cost the run its speculation.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // Since Linux 5.19, a signal need not interrupt a call that the observer has taken up.
        let listener = install(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
            .or_else(|_| install(flags))?;
        // SAFETY: this request takes a number. An older kernel refuses it and is only slower.
        unsafe { libc::ioctl(listener.0.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Ok(listener)
    }

    /// The next waiting call, or `None` if it was interrupted meanwhile.
    pub(crate) fn receive(&self) -> Option<seccomp_notif> {
        // SAFETY: zeroes are valid for this plain struct, which is the one that the request fills.
        unsafe {
            let mut call: seccomp_notif = std::mem::zeroed();
            (libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0)
                .then_some(call)
        }
    }

    pub(crate) fn answer(&self, call: &seccomp_notif, answer: Answer) {
        let (val, error, flags) = match answer {
            Answer::GoAhead => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Fail(errno) => (0, -errno, 0),
            Answer::Return(value) => (value, 0, 0),
            Answer::Open(file) if self.hand_over(call, &file) => return,
            Answer::Open(_) => return self.answer(call, Answer::GoAhead),
        };
        let mut answer = seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the request reads this struct. It fails only if the caller has been killed.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// Whether the call has returned with a descriptor for the file.
    fn hand_over(&self, call: &seccomp_notif, file: &File) -> bool {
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

    /// Lets every call go ahead unobserved, until the last filtered process has ended.
    pub fn wave_through(self) {
        loop {
            let mut ready = [PollFd::new(&self, PollFlags::IN)];
            if poll(&mut ready, None).is_ok() && !ready[0].revents().contains(PollFlags::IN) {
                return;
            }
            if let Some(call) = self.receive() {
                self.answer(&call, loaders::answer_after_the_run(&call).unwrap_or(Answer::GoAhead));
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
