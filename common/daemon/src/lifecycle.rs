//! Telling the supervisor that a daemon serves, and hearing from it when to stop.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

/// The supervisor's `NOTIFY_SOCKET`, connected early so that it still works once confined.
pub struct Readiness(Option<UnixDatagram>);

impl Readiness {
    /// What [`announce`](Self::announce) sends, as `sd_notify(3)` has it.
    pub const MESSAGE: &[u8] = b"READY=1";

    pub(crate) fn connect() -> anyhow::Result<Self> {
        let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(Self(None)) };
        let connect = || {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name)?,
                None => SocketAddr::from_pathname(&name)?,
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address).map(|()| Self(Some(socket)))
        };
        connect().with_context(|| format!("cannot reach NOTIFY_SOCKET {}", name.display()))
    }

    /// Says that the daemon now serves. Call [`termination`] first.
    pub fn announce(self) {
        if let Some(Err(error)) = self.0.map(|socket| socket.send(Self::MESSAGE)) {
            log::warn!("cannot announce readiness: {error}");
        }
    }
}

/// Catches SIGTERM and SIGINT from now on; the future completes at the first of them. Needs a
/// running tokio runtime.
pub fn termination() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Raises the limit on open descriptors as far as it goes, for a daemon that has several for each
/// request under way.
pub fn raise_descriptor_limit() -> anyhow::Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open descriptors")
}
