//! Running a site's crates in an order that cargo could have chosen. rustdoc links to a dependency's pages only
//! if they are there already.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::Result;

use super::Member;

/// The same order for the same crates, whichever order they come in.
pub fn dependencies_first(members: Vec<Member>) -> Vec<Member> {
    fn depth<'a>(
        name: &'a str,
        all: &HashMap<&'a str, &'a Member>,
        known: &mut HashMap<&'a str, usize>,
    ) -> usize {
        let (None, Some(member)) = (known.get(name), all.get(name)) else {
            return known.get(name).copied().unwrap_or(0);
        };
        // A crate can depend on another version of itself.
        known.insert(name, 0);
        let below = member.dependencies().map(|it| depth(it, all, known)).max().unwrap_or(0);
        known.insert(name, below + 1);
        below + 1
    }
    let mut members = members;
    members.sort_by_cached_key(|it| (it.crate_name().to_owned(), it.key));
    let all = HashMap::from_iter(members.iter().map(|it| (it.crate_name(), it)));
    let mut known = HashMap::new();
    let depths = Vec::from_iter(members.iter().map(|it| depth(it.crate_name(), &all, &mut known)));
    let mut ranked = Vec::from_iter(depths.into_iter().zip(members));
    ranked.sort_by_key(|(depth, _)| *depth);
    ranked.into_iter().map(|(_, member)| member).collect()
}

/// Whether any crate depends on another of these.
pub fn has_dependency(members: &[Member]) -> bool {
    let names = std::collections::HashSet::<_>::from_iter(members.iter().map(Member::crate_name));
    members.iter().flat_map(Member::dependencies).any(|it| names.contains(it))
}

/// Starts the crates in their order, each once the earlier ones that it depends on, or that have its name, have ended.
pub fn run_all(members: &[Member], folder: &Path, jobs: usize) -> Result<()> {
    #[derive(Default)]
    struct Runs<'a> {
        started: usize,
        unfinished: Vec<&'a str>,
        failure: Option<anyhow::Error>,
    }
    let (runs, ended) = (Mutex::new(Runs::default()), Condvar::new());
    let lock = || runs.lock().unwrap_or_else(PoisonError::into_inner);
    let work = || {
        loop {
            let is_blocked = |runs: &mut Runs| {
                let next = members.get(runs.started);
                let mut names =
                    next.into_iter().flat_map(|it| it.dependencies().chain([it.crate_name()]));
                names.any(|name| runs.unfinished.contains(&name))
            };
            let mut turn =
                ended.wait_while(lock(), is_blocked).unwrap_or_else(PoisonError::into_inner);
            let Some(member) = members.get(turn.started).filter(|_| turn.failure.is_none()) else {
                return;
            };
            turn.started += 1;
            turn.unfinished.push(member.crate_name());
            drop(turn);
            let failure = member.run_in(folder).err();
            let mut turn = lock();
            turn.unfinished.retain(|it| *it != member.crate_name());
            turn.failure = turn.failure.take().or(failure);
            ended.notify_all();
        }
    };
    std::thread::scope(|scope| {
        (1..jobs.min(members.len())).for_each(|_| drop(scope.spawn(work)));
        work();
    });
    lock().failure.take().map_or(Ok(()), Err)
}
