//! `shippy-store` holds the box's blobs and index, decides who may read what, queues claims, and
//! alone decides what becomes public.
//!
//! It believes the broker about who a caller is and what an administrator asked, and the sandbox
//! helper about what a run read and made. It believes the frontend about nothing: every request
//! brings a token. It executes nothing and has no network.

#![forbid(unsafe_code)]

mod admin;
mod blobs;
mod callers;
mod grants;
mod index;
mod offers;
mod queue;
mod requests;
mod uploads;
mod verify;

use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shippy_daemon::{Config, Daemon, PeerListener, Socket, Startup, layout};
use shippy_messages::principal::PrincipalId;
use shippy_unit::Digest;
use tokio::sync::{Semaphore, watch};

use callers::Callers;
use grants::Grants;
use index::{Index, View};
use queue::Queue;

/// An offer takes several times its size in memory while it is parsed.
const MOST_OFFERS_PARSED_AT_ONCE: usize = 2;
/// How long a stop waits for work on files.
const PATIENCE_AT_STOP: Duration = Duration::from_secs(2);

/// What all of the store's tasks share.
struct Store {
    config: Config,
    index: Index,
    callers: Callers,
    grants: Mutex<Grants>,
    queue: watch::Sender<Queue>,
    parsers: Semaphore,
}

impl Store {
    /// The blobs among `wanted` that this principal has no right to.
    fn lacking(
        &self,
        view: &impl View,
        principal: PrincipalId,
        wanted: &[Digest],
    ) -> anyhow::Result<Vec<Digest>> {
        let fetched = |digest| lock(&self.grants).has(principal, digest);
        index::rights::lacking(view, principal, wanted, fetched)
    }
}

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Store, serve)
}

fn serve(startup: Startup) -> anyhow::Result<()> {
    let Startup { config, accounts, mut sockets, readiness } = startup;
    let (requests, admin) = (sockets.take(Socket::Store)?, sockets.take(Socket::StoreAdmin)?);
    shippy_daemon::allow_many_descriptors()?;
    // Runs read stages and toolchains under another uid. The folders above them keep others out.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // First, because its lock keeps a second store from clearing away this one's files.
    let index = Index::open()?;
    blobs::prepare()?;
    verify::clear_stages()?;
    shippy_toolchain::remove_leftovers(layout::TOOLCHAINS.as_ref())?;
    let store = Arc::new(Store {
        queue: watch::Sender::new(verify::restore_queue(&index)?),
        config,
        index,
        callers: Callers::new(),
        grants: Mutex::default(),
        parsers: Semaphore::new(MOST_OFFERS_PARSED_AT_ONCE),
    });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let mut requests = PeerListener::new(requests, accounts.uid(Daemon::Frontend)?)?;
        let mut admin = PeerListener::new(admin, accounts.uid(Daemon::Broker)?)?;
        let mut terminated = std::pin::pin!(shippy_daemon::termination()?);
        tokio::spawn(verify::dispatch(store.clone()));
        readiness.announce();
        loop {
            tokio::select! {
                channel = requests.accept() => tokio::spawn(requests::serve(store.clone(), channel)),
                channel = admin.accept() => tokio::spawn(admin::serve(store.clone(), channel)),
                () = &mut terminated => return Ok(()),
            };
        }
    });
    runtime.shutdown_timeout(PATIENCE_AT_STOP);
    store.index.stop_writing();
    outcome
}

/// Does work that waits for the disk, or is long, where it holds up no look-up.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and is about to drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
