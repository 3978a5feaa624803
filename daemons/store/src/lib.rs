//! `shippy-store` holds the box's blobs and index, decides who may read what, queues claims, and
//! alone decides what becomes public.
//!
//! It believes the broker about who a caller is and what an administrator asked, and the sandbox
//! helper about what a run read and made, and a worker as far as its pool allows. It believes the
//! frontend about nothing: every request brings a token. It executes nothing and has no network.
//!
//! Its layers import only to the right, and all may use `error` and `sync`:
//!
//! `api` → `verify` → `runners` → `schedule` → `catalog` → `audit`, `blobs`

#![forbid(unsafe_code)]

mod api;
mod audit;
mod blobs;
mod catalog;
mod error;
pub mod profile;
mod runners;
mod schedule;
mod sync;
mod verify;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use shippy_daemon::{Daemon, PeerListener, Socket, Startup, layout};

use api::{Api, admin, frontend, keepalive};
use catalog::Catalog;
use catalog::index::Index;
use runners::Runners;
use schedule::SharedQueue;
use verify::Verifier;

/// How long a stop waits for requests, and then for work on files.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Store, serve)
}

fn serve(startup: Startup) -> anyhow::Result<()> {
    let Startup { config, accounts, mut sockets, readiness } = startup;
    let (requests, admin) = (sockets.take(Socket::Store)?, sockets.take(Socket::StoreAdmin)?);
    shippy_blobs::release_large_buffers();
    shippy_daemon::raise_descriptor_limit()?;
    // Runs read stages and toolchains under another uid. The folders above them keep others out.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    profile::confinement().apply()?;
    // The index is opened first, because its lock keeps a second store from clearing this one's files.
    let index = Index::open(&config.limits)?;
    blobs::prepare()?;
    shippy_stage::clear()?;
    shippy_toolchain::remove_leftovers(layout::TOOLCHAINS.as_ref())?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (config, queue) = (Arc::new(config), SharedQueue::new(verify::restore_queue(&index)?));
    let catalog = Arc::new(runtime.block_on(Catalog::new(index, &config))?);
    let runners = Arc::new(Runners::new(config.clone(), catalog.clone(), queue.clone())?);
    let verifier = Arc::new(Verifier::new(catalog.clone(), queue.clone(), runners.clone()));
    let api = Arc::new(Api::new(config, catalog.clone(), queue, runners.clone(), verifier.clone()));

    let outcome = runtime.block_on(async {
        let mut requests = PeerListener::new(requests, accounts.uid(Daemon::Frontend)?)?;
        let mut admin = PeerListener::new(admin, accounts.uid(Daemon::Broker)?)?;
        let mut terminated = std::pin::pin!(shippy_daemon::termination()?);
        let verify_claim = move |job| drop(tokio::spawn(verifier.clone().verify_claim(job)));
        tokio::spawn(runners.clone().dispatch(verify_claim));
        tokio::spawn(runners.watch_sandbox());
        tokio::spawn(keepalive::tick_forever(api.clone()));
        tokio::spawn(catalog::overflow::upload_forever(catalog.clone()));
        tokio::spawn(catalog::housekeeping::run(catalog.clone()));
        tokio::spawn(catalog::packing::run(catalog.clone()));
        readiness.announce();
        loop {
            tokio::select! {
                channel = requests.accept() => tokio::spawn(frontend::serve(api.clone(), channel)),
                channel = admin.accept() => tokio::spawn(admin::serve(api.clone(), channel)),
                () = &mut terminated => break,
            };
        }
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, api.drain()).await;
        Ok(())
    });
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    catalog.close();
    outcome
}
