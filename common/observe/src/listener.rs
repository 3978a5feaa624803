//! The observing filter and its listener. No library installs a filter that notifies, so these are
//! the raw calls.

#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use crate::calls;

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS` and its one flag, since Linux 6.6.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// Where a filtered process's calls wait. Once it is closed, those calls fail.
pub struct Listener(OwnedFd);

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: usize, jf: usize| sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: jf as u8,
        k,
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let count = calls::numbers().count();
    // Every jump lands on the last instruction, which notifies.
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ, calls::ARCHITECTURE, 0, count + 3),
        load(offset_of!(seccomp_data, nr)),
        step(BPF_JMP | BPF_JGE, calls::FIRST_FOREIGN_NUMBER, count + 1, 0),
    ];
    program.extend(
        calls::numbers()
            .enumerate()
            .map(|(at, number)| step(BPF_JMP | BPF_JEQ, number, count - at, 0)),
    );
    program.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF]
            .map(|action| step(BPF_RET, action, 0, 0)),
    );
    program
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

    /// Lets the call go ahead, or fails it with `refusal`.
    pub(crate) fn answer(&self, call: &seccomp_notif, refusal: Option<i32>) {
        let (error, flags) =
            refusal.map_or((0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32), |errno| (-errno, 0));
        let mut answer = seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the request reads this struct. It fails only if the caller has been killed.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// Lets every call go ahead unobserved, until the last filtered process has ended.
    pub fn wave_through(self) {
        loop {
            let mut ready = [PollFd::new(&self, PollFlags::IN)];
            if poll(&mut ready, None).is_ok() && !ready[0].revents().contains(PollFlags::IN) {
                return;
            }
            if let Some(call) = self.receive() {
                self.answer(&call, None);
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
