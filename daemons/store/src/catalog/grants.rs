//! The rights that come from fetching a result by its key.
//!
//! They live in memory, so that a hit writes nothing. One that has lapsed costs its principal a
//! second fetch or an upload.

use std::collections::{HashMap, HashSet};

use shippy_ipc::principal::PrincipalId;
use shippy_unit::BlobId;

/// The most grants of all principals together: a few megabytes.
const MAX_GRANTS: usize = 200_000;
/// A principal keeps at least this many of its latest grants, while there is room. The files of any
/// one result fit.
const GENERATION_SIZE: usize = 32_768;

/// A principal's grants in two generations, so that the older half can be dropped at once.
#[derive(Default)]
struct Generations {
    newer: HashSet<BlobId>,
    older: HashSet<BlobId>,
}

impl Generations {
    /// Drops the older generation, and returns its size.
    fn age(&mut self) -> usize {
        std::mem::replace(&mut self.older, std::mem::take(&mut self.newer)).len()
    }

    fn len(&self) -> usize {
        self.newer.len() + self.older.len()
    }
}

#[derive(Default)]
pub struct Grants {
    principals: HashMap<PrincipalId, Generations>,
    count: usize,
}

impl Grants {
    pub fn add(&mut self, principal: PrincipalId, files: &[BlobId]) {
        while self.count + files.len() > MAX_GRANTS && self.trim_largest() {}
        let own = self.principals.entry(principal).or_default();
        let before = own.len();
        for digest in files {
            own.older.remove(digest);
            own.newer.insert(*digest);
        }
        self.count += own.len() - before;
        if own.newer.len() >= GENERATION_SIZE {
            self.count -= own.age();
        }
    }

    pub fn has(&self, principal: PrincipalId, digest: BlobId) -> bool {
        let own = self.principals.get(&principal);
        own.is_some_and(|own| own.newer.contains(&digest) || own.older.contains(&digest))
    }

    pub fn forget(&mut self, principal: PrincipalId) {
        self.count -= self.principals.remove(&principal).map_or(0, |own| own.len());
    }

    /// Takes from whoever has most, so that a flood of fetches costs only its sender.
    fn trim_largest(&mut self) -> bool {
        let largest = self.principals.iter_mut().max_by_key(|(_, own)| own.len());
        let Some((&principal, own)) = largest else { return false };
        self.count -= own.age();
        if own.older.is_empty() {
            self.principals.remove(&principal);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_fetches_costs_only_its_senders() {
        let digest = |number: usize| BlobId::of_bytes(&number.to_le_bytes());
        let modest = PrincipalId(100);
        let greedy = |number: usize| PrincipalId(number as u64 % 10);
        let mut grants = Grants::default();
        grants.add(modest, &[digest(0)]);
        for number in 1..=2 * MAX_GRANTS {
            grants.add(greedy(number), &[digest(number)]);
        }
        assert!(grants.principals.values().map(Generations::len).sum::<usize>() <= MAX_GRANTS);
        assert!(grants.has(modest, digest(0)));
        assert!(grants.has(greedy(2 * MAX_GRANTS), digest(2 * MAX_GRANTS)));
        assert!(!grants.has(greedy(1), digest(1)) && !grants.has(greedy(0), digest(0)));
    }
}
