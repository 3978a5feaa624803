//! Makes the incremental state that a restored build lacks, so that its first edit is fast; and the second
//! runs that were too costly for a build to wait for.
//!
//! One process for each local store works through that store's orders, at idle priority, and ends when
//! none is left. It reads no command from a target directory, and never has the token.

mod compiler;
mod second_run;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use shippy_confine::Files;
use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_unit::{Key, Root};

use crate::process;
use crate::store::{Folder, Order, OrderFile, Store};
use compiler::Compilation;

pub const ROLE: &str = "--prime-incremental-state";

/// Starts a primer for the store in `root`, if it has orders.
pub fn start(store: &Store, root: &Path) -> Result<()> {
    let can_prime = if store.has_orders() { Files::can_restrict() } else { Ok(()) };
    if can_prime.is_err() {
        // Without orders, the next build has nothing to warn about unless it restores a crate.
        store.orders().iter().for_each(|it| drop(it.remove()));
    }
    if store.has_orders() || store.next_postponed().is_some() {
        let mut primer = Command::new("/proc/self/exe");
        primer.arg0("shippy").arg(ROLE).arg(root).env_clear().current_dir("/");
        primer.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    }
    can_prime
}

pub fn run(root: &Path) -> ExitCode {
    process::retire_to_the_background();
    work(root).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn work(root: &Path) -> Result<()> {
    let store = Store::open(root)?;
    let Some((workshop, _lock)) = store.workshop() else { return Ok(()) };
    while store.has_orders() || second_run::make_next(&store)? {
        for file in store.orders() {
            // A failure costs the first edit its speed, and nothing else.
            let _ = file.read().map(|order| carry_out(&store, &file, &order, &workshop));
            let _ = fs::remove_dir_all(&workshop);
            match file.remove() {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
    }
    Ok(())
}

fn carry_out(store: &Store, file: &OrderFile, order: &Order, workshop: &Path) -> Result<()> {
    let layout = Layout::new(order.roots.clone())?;
    let environment: Environment =
        order.variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let here = BuildContext {
        layout: &layout,
        environment: &environment,
        files: &store.memo,
        base: order.base,
    };
    // The compiler loads macros from the target directory. They must be the ones that were keyed.
    let manifests = store.manifests(order.recipe)?;
    let mut readings = manifests.iter().filter_map(|(manifest, _)| here.readings(manifest).ok());
    let readings = readings.find(|it| Key::new(order.recipe, it) == order.key);
    let readings = readings.context("its inputs have changed")?;

    let outputs = layout.path(&order.outputs.folder).context("it has no target directory")?;
    let dep_info = outputs.join(order.outputs.dep_info().context("it is no compilation")?);
    let is_wanted = || file.exists() && dep_info.exists();
    let _ = fs::remove_dir_all(workshop);
    let state = Compilation { order, here, readings: &readings, workshop }.run(store, is_wanted)?;
    ensure!(is_wanted(), "it has been compiled or cleaned away meanwhile");

    let target = Folder::at(layout.real(Root::Target).context("it has no target directory")?)?;
    target.make(&order.incremental)?;
    let incremental = target.open(&order.incremental)?;
    for entry in state.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().into_string().ok().context("its state has an odd name")?;
        if entry.file_type()?.is_dir() && !incremental.has(&name) {
            incremental.adopt(&entry.path(), &name)?;
        }
    }
    Ok(())
}
