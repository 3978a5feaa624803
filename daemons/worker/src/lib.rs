//! `shippy-worker` leases runs from a box, and has this machine's sandbox helper carry them out.
//!
//! It holds a token that is good for its own leases and nothing else, and a cache of their inputs. It
//! listens on no socket and executes nothing.

#![forbid(unsafe_code)]

mod cache;
mod lease;
pub mod profile;
mod slot;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use shippy_api::work::MAX_SLOTS;
use shippy_daemon::{Config, Daemon, Startup, layout};
use shippy_http::Connection;
use shippy_stage::Image;
use shippy_toolchain::{Inventory, Sysroot};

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
    inventory: Inventory,
    /// The last logged reason why the worker gets no runs.
    idle_reason: RefCell<Option<String>>,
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
    shippy_blobs::release_large_buffers();
    shippy_daemon::raise_descriptor_limit()?;
    profile::confinement(connections[0].port()).apply()?;

    shippy_stage::clear()?;
    let cache = Cache::new(settings.cache_bytes.as_u64(), config.limits.blob_bytes.as_u64())?;
    let image = Image::new()?;
    let (inventory, idle_reason) = Default::default();
    let worker = Worker { slots, cache, image, inventory, idle_reason };
    let slots = connections.into_iter().map(|connection| Slot { worker: &worker, connection });
    let slots = Vec::from_iter(slots);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let terminated = shippy_daemon::termination()?;
        slots[0].register().await?;
        readiness.announce();
        tokio::select! {
            _ = join_all(slots.iter().map(Slot::work)) => Ok(()),
            () = terminated => Ok(()),
        }
    });
    runtime.shutdown_background();
    outcome
}
