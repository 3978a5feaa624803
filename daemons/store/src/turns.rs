//! Lets a few pieces of costly work go at once, and only one for any share.

use shippy_daemon::Allowances;
use shippy_messages::principal::ShareId;
use shippy_stage::blocking;
use tokio::sync::Semaphore;

pub struct Turns {
    each: Allowances<ShareId>,
    all: Semaphore,
}

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self { each: Allowances::new(1), all: Semaphore::new(at_once) }
    }

    pub async fn take<T: Send + 'static>(
        &self,
        share: ShareId,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let _turn = (self.each.take(share, 1).await, self.all.acquire().await);
        blocking(work).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use super::*;
    use crate::{MOST_COMPARISONS_AT_ONCE, lock};

    #[tokio::test]
    async fn at_most_four_comparisons_are_under_way_and_one_for_any_principal() {
        let turns = Arc::new(Turns::new(MOST_COMPARISONS_AT_ONCE));
        let under_way = Arc::new(Mutex::new(Vec::new()));
        let mut all = tokio::task::JoinSet::new();
        for share in (0..24).map(|number| ShareId(number / 3)) {
            let (turns, under_way) = (turns.clone(), under_way.clone());
            let work = move || {
                lock(&under_way).push(share);
                std::thread::sleep(Duration::from_millis(5));
                let mut under_way = lock(&under_way);
                let count = under_way.len();
                under_way.retain(|other| *other != share);
                (count, count - under_way.len())
            };
            all.spawn(async move { turns.take(share, work).await });
        }
        assert!(all.join_all().await.iter().all(|&(all, own)| all <= 4 && own == 1));
    }
}
