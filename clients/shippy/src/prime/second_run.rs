//! A second run in idle time. It is killed before any call that would have an effect outside its folder.

use std::{thread, time::Duration};

use anyhow::{Result, bail, ensure};
use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_observe::PRELOAD;
use shippy_record::{Execution, Timing, Verdict};
use shippy_unit::{Key, Read};

use crate::local::{Origin, Postponed, Store};
use crate::{cache, logging::OrLog, process};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Makes one postponed second run. False if none is left.
pub fn make_next(store: &Store) -> Result<bool> {
    while store.is_busy() && store.next_postponed().is_some() {
        thread::sleep(POLL_INTERVAL);
    }
    let Some(path) = store.next_postponed() else { return Ok(false) };
    // After a failure the unit's next miss makes the second run, and its report says what came of that.
    if let Some(postponed) = store.take_postponed(&path)? {
        confirm(store, &postponed).or_log("a postponed second run failed");
    }
    Ok(true)
}

fn confirm(store: &Store, postponed: &Postponed) -> Result<()> {
    let Postponed { recipe, record, second_run, rustc, unkeyed_arguments, variables, roots } =
        postponed;
    let layout = &Layout::new(roots.clone())?;
    let environment: &Environment =
        &variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let here =
        BuildContext { layout, environment, files: &store.memo, base: recipe.directory.root };
    // The script is in the target directory. It must be the one that was keyed, with the same files.
    let readings = record.readings.confirmed();
    for (read, value) in readings.0.iter().filter(|(read, _)| !matches!(read, Read::Names(_))) {
        ensure!(here.value(read)? == *value, "its inputs have changed");
    }
    let (_library, preload) = &process::memory_file(PRELOAD)?;
    let observer = cache::observer(preload, 0);
    let first = Execution { recipe, here, observer, rustc, unkeyed_arguments };
    let verdict = second_run.make(&first, record, store.scratch_folder()?.path(), Timing::Deferred);
    let Verdict::Confirmed { record: confirmed, .. } = verdict else {
        bail!("the second run did not give the same")
    };
    let key = Key::new(recipe.digest(), &confirmed.readings);
    store.insert(recipe.digest(), key, &confirmed, Origin::Here)
}
