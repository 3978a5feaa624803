//! The listening sockets. The box keeps them open, so callers queue while a daemon restarts.

use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::Context;
use rustix::fs::Mode;
use shippy_daemon::{Daemon, Socket, layout};
use shippy_wire::Address;

use crate::uids::Uids;

pub struct Sockets {
    listening: Vec<(Socket, OwnedFd)>,
    /// The URLs by which this machine reaches the HTTP socket. A worker has none.
    pub urls: Vec<String>,
}

impl Sockets {
    /// Binds the sockets that `daemons` serve.
    pub fn bind(
        daemons: &[Daemon],
        http: SocketAddr,
        tls: bool,
        uids: Uids,
    ) -> anyhow::Result<Self> {
        let mut sockets = Self { listening: Vec::new(), urls: Vec::new() };
        for socket in Socket::ALL.into_iter().filter(|socket| daemons.contains(&socket.server())) {
            let path = socket.path();
            let bound = match socket {
                Socket::Http => sockets.bind_tcp(http, if tls { "https" } else { "http" })?,
                _ => bind_for(socket.client(), &path, uids, || Address::from(&path).listen())?,
            };
            sockets.listening.push((socket, bound));
        }
        Ok(sockets)
    }

    fn bind_tcp(&mut self, http: SocketAddr, scheme: &str) -> anyhow::Result<OwnedFd> {
        let tcp = TcpListener::bind(http).with_context(|| format!("cannot listen on {http}"))?;
        // The standard library's backlog is short for a fleet of CI jobs.
        rustix::net::listen(&tcp, i32::MAX)?;
        let mut address = tcp.local_addr()?;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        self.urls.push(format!("{scheme}://{address}"));
        if address.ip().is_loopback() {
            self.urls.push(format!("{scheme}://localhost:{}", address.port()));
        }
        Ok(tcp.into())
    }

    pub fn served_by(&self, daemon: Daemon) -> Vec<(Socket, BorrowedFd<'_>)> {
        let served = self.listening.iter().filter(|(socket, _)| socket.server() == daemon);
        served.map(|(socket, descriptor)| (*socket, descriptor.as_fd())).collect()
    }
}

/// The socket on which `daemon` says that it is ready, and its path.
pub fn bind_notification(daemon: Daemon, uids: Uids) -> anyhow::Result<(UnixDatagram, String)> {
    let path = format!("{}/{}.notify", layout::RUN, daemon.name());
    let socket = bind_for(Some(daemon), &path, uids, || UnixDatagram::bind(&path))?;
    socket.set_nonblocking(true)?;
    Ok((socket, path))
}

/// Makes a socket file that only `client` can connect to, or anyone if there is none.
fn bind_for<T>(
    client: Option<Daemon>,
    path: &str,
    uids: Uids,
    bind: impl FnOnce() -> std::io::Result<T>,
) -> anyhow::Result<T> {
    let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let socket = bind().with_context(|| format!("cannot listen on {path}"));
    rustix::process::umask(umask);
    let socket = socket?;
    match client {
        Some(client) => uids.chown(Path::new(path), client, client)?,
        None => fs::set_permissions(path, Permissions::from_mode(0o666))?,
    }
    Ok(socket)
}
