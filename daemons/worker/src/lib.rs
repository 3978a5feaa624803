//! `shippy-worker` leases runs from a box, and has this machine's sandbox helper carry them out.
//!
//! It holds a token that is good for its own leases and nothing else, and their inputs and toolchains. It
//! listens on no socket and executes nothing.

#![forbid(unsafe_code)]

mod cache;
mod lease;
mod probes;
pub mod profile;
mod slot;
mod toolchain;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use shippy_api::work::MAX_SLOTS;
use shippy_daemon::{Config, Daemon, Startup, layout};
use shippy_http::Connection;
use shippy_stage::Image;
use shippy_toolchain::{Inventory, Sysroot};
use shippy_unit::PlatformName;
use tokio::sync::{Mutex, watch};

use cache::Cache;
use slot::Slot;

#[derive(clap::Args)]
struct Options {
    /// Copy a toolchain into the state directory, and start nothing
    #[arg(long, value_name = "SYSROOT")]
    add_toolchain: Option<PathBuf>,
}

/// What all slots share.
struct Worker {
    slots: usize,
    cache: Cache,
    image: Image,
    platform: PlatformName,
    replica: Option<String>,
    inventory: Inventory,
    /// Held by the one slot that fetches a toolchain.
    installing: Mutex<()>,
    is_stopping: watch::Sender<bool>,
    drain: Duration,
    /// The last logged reason why the worker gets no runs.
    idle_reason: RefCell<Option<String>>,
}

/// How long after the drain the box has to hear of the runs that are given back.
const GIVE_BACK_TIMEOUT: Duration = Duration::from_secs(5);

impl Worker {
    /// Returns this long after SIGTERM, or after the call if that is later.
    async fn stopped_for(&self, time: Duration) {
        let _ = self.is_stopping.subscribe().wait_for(|it| *it).await;
        tokio::time::sleep(time).await;
    }
}

pub fn main() -> ExitCode {
    shippy_daemon::run_with(Daemon::Worker, |startup, Options { add_toolchain }| {
        // Runs read stages and toolchains under another uid. The folders above them keep others out.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        add_toolchain.map_or_else(|| serve(startup), |sysroot| install(&sysroot))
    })
}

fn install(sysroot: &Path) -> Result<()> {
    let toolchains = Path::new(layout::TOOLCHAINS);
    ensure!(
        toolchains.is_dir(),
        "run this in the worker's state directory, such as /var/lib/shippy-worker"
    );
    println!("{}", shippy_toolchain::install(toolchains, &Sysroot::at(sysroot)?)?.version);
    Ok(())
}

fn serve(Startup { config, readiness, .. }: Startup) -> Result<()> {
    let settings = &config.worker;
    let url = settings.url.as_ref().context("the configuration has no worker.url")?;
    let token = Config::read(settings.token_file.as_ref().context("it has no worker.token_file")?)?;
    let token = Some(token.trim_start_matches('\u{feff}').trim());
    let slots = config.exec.slots.get().min(MAX_SLOTS);
    // Each slot has its own connection, so that no waiting slot is in the way of another's heartbeat.
    let connect = |_| {
        Connection::new(url, token, settings.ca_file.clone(), settings.allow_plain_http)?
            .with_proxy(None, |name| std::env::var(name).ok())?
            .prepared()
    };
    let connections = (0..slots).map(connect).collect::<Result<Vec<_>>>()?;
    let replica = settings
        .replicas
        .then(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
    shippy_blobs::release_large_buffers();
    shippy_daemon::raise_descriptor_limit()?;
    profile::confinement(connections[0].port()).apply()?;

    shippy_stage::clear()?;
    let cache = Cache::new(settings.cache_bytes.as_u64(), config.limits.blob_bytes.as_u64())?;
    let image = Image::new()?;
    if let Err(error) = shippy_toolchain::remove_leftovers(layout::TOOLCHAINS.as_ref()) {
        log::warn!("cannot remove a toolchain that is no longer used: {error}");
    }
    let (inventory, installing, is_stopping, idle_reason) = Default::default();
    let (platform, drain) = (shippy_system::image::platform_name(), settings.drain_seconds.into());
    let worker = Worker {
        slots,
        cache,
        image,
        platform,
        replica,
        inventory,
        installing,
        is_stopping,
        drain,
        idle_reason,
    };
    let slots = connections.into_iter().map(|connection| Slot { worker: &worker, connection });
    let slots = Vec::from_iter(slots);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let terminated = shippy_daemon::termination()?;
        slots[0].register().await?;
        readiness.announce();
        let stop = async {
            terminated.await;
            worker.is_stopping.send_replace(true);
            futures_util::future::join(
                slots[0].leave(),
                worker.stopped_for(drain + GIVE_BACK_TIMEOUT),
            )
            .await
        };
        tokio::select! {
            _ = join_all(slots.iter().map(Slot::work)) => Ok(()),
            _ = stop => Ok(()),
            () = probes::show_alive() => Ok(()),
        }
    });
    runtime.shutdown_background();
    outcome
}
