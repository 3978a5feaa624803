//! `shippy-frontend` holds the box's listening socket and speaks HTTP.
//!
//! It believes nothing that a caller sends and decides nothing about callers: each request's token
//! and body go to the store unparsed, a list of blobs aside, and the store's answer comes back. It opens
//! no file but its certificate and key. Blobs pass through it in chunks. It decompresses JSON
//! for the store, and blobs for a caller that does not ask for them compressed.

#![forbid(unsafe_code)]

mod body;
mod bundle;
mod coding;
mod connection_table;
mod connections;
mod download;
mod files;
pub mod profile;
mod response;
mod routes;
mod store;
mod tls;

use std::process::ExitCode;
use std::time::Duration;

use shippy_daemon::{Daemon, Socket, Startup};
use tokio::signal::unix::{SignalKind, signal};

/// How long a caller may take over a request's headers, pause in a body, leave a response unread or
/// keep a connection unused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Frontend, serve)
}

fn serve(mut startup: Startup) -> anyhow::Result<()> {
    let listeners =
        startup.sockets.take_all(Socket::Http)?.into_iter().map(std::net::TcpListener::from);
    let listeners = Vec::from_iter(listeners);
    listeners.iter().try_for_each(|it| it.set_nonblocking(true))?;
    shippy_blobs::release_large_buffers();
    shippy_daemon::raise_descriptor_limit()?;
    let routes = routes::all(startup.config.limits.blob_bytes.as_u64());
    let tls = startup.config.tls.clone();
    profile::confinement(tls.as_ref())?.apply()?;
    let certificate = tls.map(tls::Certificate::load).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let listeners = listeners
            .into_iter()
            .map(tokio::net::TcpListener::from_std)
            .collect::<Result<_, _>>()?;
        let terminated = shippy_daemon::termination()?;
        // systemd reloads with SIGHUP, which must not end a frontend that has no certificate.
        let _hang_up = signal(SignalKind::hangup())?;
        let tls = certificate.map(tls::Certificate::serve).transpose()?;
        startup.readiness.announce();
        connections::serve(listeners, tls, routes, terminated).await;
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}
