//! Which job runs next, and on which runner. There is no I/O here, and the time is an argument.

mod auditors;
mod kinds;
pub mod queue;
pub mod slots;

/// The queue as tasks share it. Each change wakes those that have subscribed.
pub type SharedQueue = tokio::sync::watch::Sender<queue::Queue>;
