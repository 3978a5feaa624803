//! `shippy-store` holds the box's blobs and index, decides who may read what, queues claims, and
//! alone decides what becomes public.
//!
//! It believes the broker about who a caller is and what an administrator asked, and the sandbox
//! helper about what a run read and made, and a worker as far as its pool allows. It believes the
//! frontend about nothing: every request brings a token. It executes nothing and has no network.

#![forbid(unsafe_code)]

mod about;
mod admin;
mod blobs;
mod callers;
mod check;
mod damage;
mod exec;
mod fleet;
mod grants;
mod hits;
mod housekeeping;
mod image;
mod index;
mod metrics;
mod offers;
mod overflow;
mod plans;
pub mod profile;
mod pulse;
mod queue;
mod refill;
mod requests;
mod status;
mod turns;
mod uploads;
mod verify;

use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shippy_daemon::{Config, Daemon, PeerListener, Socket, Startup, layout};
use shippy_messages::http::Session;
use shippy_messages::principal::PrincipalId;
use shippy_messages::status::Activity;
use shippy_stage::blocking;
use shippy_unit::Digest;
use tokio::sync::{RwLock, watch};

use callers::Callers;
use fleet::Fleet;
use grants::Grants;
use image::Image;
use index::{Index, View};
use overflow::Overflow;
use pulse::Pulse;
use queue::Queue;
use turns::Turns;

/// An offer takes several times its size in memory while it is parsed.
const MOST_OFFERS_PARSED_AT_ONCE: usize = 2;
const MOST_COMPARISONS_AT_ONCE: usize = 4;
const MOST_EXAMINATIONS_AT_ONCE: usize = 4;
/// How long a stop waits for requests, and then for work on files.
const PATIENCE_AT_STOP: Duration = Duration::from_secs(2);

/// What all of the store's tasks share.
struct Store {
    config: Config,
    index: Index,
    session: Session,
    callers: Callers,
    grants: Mutex<Grants>,
    queue: watch::Sender<Queue>,
    fleet: Arc<Fleet>,
    overflow: Overflow,
    parsers: Turns,
    comparers: Turns,
    /// For looking at blobs' files on a caller's behalf.
    examiners: Turns,
    execs: exec::Waiting,
    pulse: Pulse,
    arriving: uploads::Arriving,
    image: Image,
    /// In memory alone, so that a hit writes nothing.
    activity: Mutex<Activity>,
    /// Each request holds it for reading, so that a stop can wait for them.
    under_way: RwLock<()>,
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
    profile::confinement().apply()?;
    // First, because its lock keeps a second store from clearing away this one's files.
    let index = Index::open(&config.limits)?;
    blobs::prepare()?;
    shippy_stage::clear()?;
    shippy_toolchain::remove_leftovers(layout::TOOLCHAINS.as_ref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let store = Arc::new(Store {
        queue: watch::Sender::new(verify::restore_queue(&index)?),
        fleet: Arc::new(Fleet::new(&config, &index)?),
        execs: exec::Waiting::new(config.limits.exec_requests),
        image: runtime.block_on(Image::new(config.exec.image))?,
        config,
        index,
        session: index::sessions::new(),
        callers: Callers::new(),
        grants: Mutex::default(),
        overflow: Overflow::new(),
        parsers: Turns::new(MOST_OFFERS_PARSED_AT_ONCE),
        comparers: Turns::new(MOST_COMPARISONS_AT_ONCE),
        examiners: Turns::new(MOST_EXAMINATIONS_AT_ONCE),
        arriving: uploads::Arriving::default(),
        pulse: Pulse::default(),
        activity: Mutex::default(),
        under_way: RwLock::default(),
    });

    let outcome = runtime.block_on(async {
        let mut requests = PeerListener::new(requests, accounts.uid(Daemon::Frontend)?)?;
        let mut admin = PeerListener::new(admin, accounts.uid(Daemon::Broker)?)?;
        let mut terminated = std::pin::pin!(shippy_daemon::termination()?);
        tokio::spawn(fleet::dispatch(store.clone()));
        tokio::spawn(fleet::watch_sandbox(store.clone()));
        tokio::spawn(pulse::beat(store.clone()));
        tokio::spawn(overflow::send(store.clone()));
        tokio::spawn(housekeeping::run(store.clone()));
        readiness.announce();
        loop {
            tokio::select! {
                channel = requests.accept() => tokio::spawn(requests::serve(store.clone(), channel)),
                channel = admin.accept() => tokio::spawn(admin::serve(store.clone(), channel)),
                () = &mut terminated => break,
            };
        }
        let _ = tokio::time::timeout(PATIENCE_AT_STOP, store.under_way.write()).await;
        Ok(())
    });
    runtime.shutdown_timeout(PATIENCE_AT_STOP);
    store.index.close(blobs::has_room_to_evict().then_some(store.session));
    outcome
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
