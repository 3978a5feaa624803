//! Per-caller quotas, so that a caller who wants more of something waits only for itself.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Quotas<K> {
    each: u32,
    /// An entry is dead once its caller holds and awaits nothing.
    callers: Mutex<HashMap<K, Weak<Semaphore>>>,
}

/// A part of one caller's quota, which is given back when this is dropped.
pub struct QuotaPermit {
    _permit: OwnedSemaphorePermit,
}

impl<K: Hash + Eq> Quotas<K> {
    pub fn new(each: u32) -> Self {
        Self { each, callers: Mutex::default() }
    }

    fn of(&self, caller: K) -> Arc<Semaphore> {
        let mut callers = self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        callers.get(&caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            if callers.len() == callers.capacity() {
                callers.retain(|_, quota| quota.strong_count() > 0);
            }
            let quota = Arc::new(Semaphore::new(self.each as usize));
            callers.insert(caller, Arc::downgrade(&quota));
            quota
        })
    }

    /// Waits until the caller has `amount` left, or its whole quota if that is less.
    pub async fn take(&self, caller: K, amount: u32) -> QuotaPermit {
        let permit = self.of(caller).acquire_many_owned(amount.min(self.each)).await;
        QuotaPermit { _permit: permit.expect("no semaphore is ever closed") }
    }

    /// As [`take`](Self::take), but returns `None` in place of waiting.
    pub fn try_take(&self, caller: K, amount: u32) -> Option<QuotaPermit> {
        let permit = self.of(caller).try_acquire_many_owned(amount.min(self.each));
        permit.ok().map(|permit| QuotaPermit { _permit: permit })
    }
}
