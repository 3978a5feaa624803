//! Listening sockets passed in as `sd_listen_fds(3)` describes.

#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};
use nix::libc;

use crate::Socket;

/// The sockets that this process was started with.
pub struct Sockets(Vec<(String, OwnedFd)>);

impl Sockets {
    /// The number of the first passed descriptor.
    pub const FIRST: RawFd = 3;

    /// Must be called before the process opens anything.
    pub(crate) fn inherit() -> anyhow::Result<Self> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        let variable = |name| std::env::var(name).unwrap_or_default();
        let for_us = variable("LISTEN_PID") == std::process::id().to_string();
        if !for_us || TAKEN.swap(true, Ordering::Relaxed) {
            return Ok(Self(Vec::new()));
        }
        let count: usize = variable("LISTEN_FDS").parse().context("LISTEN_FDS is not a number")?;
        let names = variable("LISTEN_FDNAMES");
        ensure!(
            names.split_terminator(':').count() == count,
            "LISTEN_FDNAMES must name {count} sockets"
        );
        let adopt = |(name, number): (&str, RawFd)| {
            // SAFETY: F_SETFD touches no memory, and fails if the number is not open.
            let open = unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
            ensure!(open, "LISTEN_FDS counts descriptor {number}, which is not open");
            // SAFETY: it is open, and was so before this process opened anything of its own.
            // TAKEN keeps it from being adopted twice.
            Ok((name.to_owned(), unsafe { OwnedFd::from_raw_fd(number) }))
        };
        names
            .split_terminator(':')
            .zip(Self::FIRST..)
            .map(adopt)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Removes and returns `socket`. It is close-on-exec, and may still be blocking.
    pub fn take(&mut self, socket: Socket) -> anyhow::Result<OwnedFd> {
        let only = <[OwnedFd; 1]>::try_from(self.take_all(socket)?);
        only.map(|[it]| it).ok().with_context(|| {
            format!(
                "several sockets named {} were passed, and only one can be served",
                socket.name()
            )
        })
    }

    /// Like [`Self::take`], for a socket that may listen at several addresses.
    pub fn take_all(&mut self, socket: Socket) -> anyhow::Result<Vec<OwnedFd>> {
        let wanted = socket.name();
        let found =
            Vec::from_iter(self.0.extract_if(.., |(name, _)| name == wanted).map(|it| it.1));
        ensure!(
            !found.is_empty(),
            "no socket named {wanted} was passed: start this with systemd or shippy-box"
        );
        Ok(found)
    }
}
