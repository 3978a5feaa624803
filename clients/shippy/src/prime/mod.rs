//! Makes the incremental state that a restored build lacks, so that its first edit is fast; and the
//! second runs that were too costly for a build to wait for.
//!
//! One process for each local store works through that store's jobs, at idle priority, and ends when
//! none is left. It reads no command from a target directory, and never has the token.

mod compiler;
mod schedule;
mod second_run;

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use shippy_confine::Files;
use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_unit::{Key, Root};

use crate::local::{Folder, JobFile, PrimeJob, Store};
use crate::logging::{self, OrLog};
use crate::process;
use compiler::ConfinedCompilation;
pub use schedule::{cancel, schedule};

pub const ROLE: &str = "--prime-incremental-state";

/// Starts a primer for the store in `root`, if it has work.
pub fn start(store: &Store, root: &Path) -> Result<()> {
    let can_prime = if store.has_prime_jobs() { Files::can_restrict() } else { Ok(()) };
    if can_prime.is_err() {
        // Without jobs, the next build has nothing to warn about unless it restores a crate.
        store.prime_jobs().iter().for_each(|it| _ = it.remove().or_log("cannot cancel priming"));
    }
    if store.has_prime_jobs() || store.next_postponed().is_some() {
        let log = logging::own_filter().map(|filter| (logging::VARIABLE, filter));
        process::own_program("shippy", ROLE).arg(root).envs(log).spawn()?;
    }
    can_prime
}

pub fn run(root: &Path) -> ExitCode {
    process::detach_at_idle_priority();
    logging::own_filter().inspect(|filter| logging::init_in_store(filter, root));
    work(root).or_log("the primer stopped").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn work(root: &Path) -> Result<()> {
    let store = Store::open(root)?;
    let Some((scratch, _lock)) = store.primer_folder() else { return Ok(()) };
    while store.has_prime_jobs() || second_run::make_next(&store)? {
        for file in store.prime_jobs() {
            // A failure costs the first edit its speed, and nothing else.
            if let Some(job) = file.read() {
                prime(&store, &file, &job, &scratch)
                    .or_log(format_args!("did not prime recipe {}", job.recipe));
            }
            let _ = fs::remove_dir_all(&scratch);
            file.remove()?;
        }
    }
    Ok(())
}

fn prime(store: &Store, file: &JobFile, job: &PrimeJob, scratch: &Path) -> Result<()> {
    let layout = &Layout::new(job.roots.clone())?;
    let environment: &Environment =
        &job.variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let here = BuildContext { layout, environment, files: &store.memo, base: job.base };
    // The compiler loads macros from the target directory. They must be the ones that were keyed.
    let manifests = store.manifests(job.recipe)?;
    let mut readings = manifests.iter().filter_map(|(manifest, _)| here.readings(manifest).ok());
    let readings = readings.find(|it| Key::new(job.recipe, it) == job.key);
    let readings = readings.context("its inputs have changed")?;

    let outputs = layout.path(&job.outputs.folder).context("it has no target directory")?;
    let dep_info = outputs.join(job.outputs.dep_info().context("it is no compilation")?);
    let is_wanted = || file.exists() && dep_info.exists();
    let _ = fs::remove_dir_all(scratch);
    let state =
        ConfinedCompilation { job, here, readings: &readings, scratch }.run(store, is_wanted)?;
    ensure!(is_wanted(), "it has been compiled or cleaned away meanwhile");

    let target = Folder::at(layout.real(Root::Target).context("it has no target directory")?)?;
    target.make(&job.incremental)?;
    let incremental = target.open(&job.incremental)?;
    for entry in state.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().into_string().ok().context("its state has an odd name")?;
        if entry.file_type()?.is_dir() && !incremental.has(&name) {
            incremental.adopt(&entry.path(), &name)?;
        }
    }
    Ok(())
}
