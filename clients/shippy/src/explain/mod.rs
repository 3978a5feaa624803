//! Why a unit missed. Each completed unit leaves a snapshot of its inputs, and a miss is compared with
//! the nearest one. `shippy explain` shows the causes that this puts in the journal.

mod compare;
mod guess;
mod snapshot;

use crate::cache::{Completed, Context, Product, Unit};
pub use compare::{Diagnosis, diagnose, id_of, variant_of};

/// `diagnosis` is that of the unit's miss, if it had one.
pub fn remember(cx: &Context, unit: &Unit, completed: &Completed, diagnosis: &mut Diagnosis) {
    match &completed.product {
        Product::Stored(stored) => snapshot::save_result(cx, unit, stored),
        Product::Edited if completed.has_succeeded() => {
            snapshot::save_edit(cx, unit, diagnosis.compared_with.take());
        }
        Product::Edited | Product::Unstored => {}
    }
}
