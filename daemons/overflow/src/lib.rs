//! `shippy-overflow` carries blobs between the store and S3-compatible storage, so that the store
//! needs no network.
//!
//! It sees only the files that the store passes it. The store believes nothing that it brings back.

#![forbid(unsafe_code)]

mod bucket;
pub mod profile;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use shippy_daemon::{Daemon, Socket, Startup};
use shippy_ipc::overflow::{Reply, Request};
use shippy_wire::{Channel, text::Escaped};

use bucket::Bucket;

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Overflow, serve)
}

fn serve(Startup { config, accounts, mut sockets, readiness }: Startup) -> Result<()> {
    let socket = sockets.take(Socket::Overflow)?;
    let bucket =
        Arc::new(Bucket::open(&config.overflow.context("the configuration has no [overflow]")?)?);
    profile::confinement(bucket.port).apply()?;
    let store = (socket, accounts.uid(Daemon::Store)?);
    shippy_daemon::serve_peer(store, readiness, |store| answer(bucket.clone(), store))
}

async fn answer(bucket: Arc<Bucket>, store: Channel) {
    let Ok(Some((request, mut attached))) = store.recv().await else { return };
    let mut attached = || attached.pop().context("no descriptor came with the request");
    let work = async {
        match request {
            Request::Put { blob } => bucket.put(blob, attached()?).await,
            Request::Get { blob } => bucket.get(blob, attached()?).await,
            Request::Delete { blob } => bucket.delete(blob).await,
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = store.closed() => return,
    };
    let reply = outcome.unwrap_or_else(|error| Reply::Failed {
        reason: format!("{:.500}", Escaped(&format!("{error:#}")).to_string()),
    });
    let _ = store.send(&reply, &[]).await;
}
