//! What the helper may do once it has forked the spawner, and why. It opens only its own folder, the kernel's
//! counters and its cgroups: a run's outputs reach it as descriptors.

use std::path::Path;

use libc::*;
use shippy_confine::Allow::{self, Calls};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::layout;

#[rustfmt::skip]
const HELPER: &[Allow] = &[
    // Ending a run.
    Calls(&[SYS_pidfd_send_signal]),
    // Bounding the outputs that are on their way to the store.
    Allow::OneOf { call: SYS_setsockopt, argument: 2, values: &[SO_SNDBUF] },
    // The self-test checks where the state directory is.
    Calls(&[SYS_getcwd]),
];

/// `cgroups` is the delegated subtree, if there is one.
pub fn confinement(cgroups: Option<&Path>) -> Confinement {
    let files = Files::default().allow(Use::Keep, [layout::SANDBOX]).allow(Use::Keep, cgroups);
    let files = files.allow(Use::Read, [crate::limits::KERNEL_COUNTERS]);
    Confinement {
        calls: vec![basics::DAEMON, basics::READS_FILES, basics::WRITES_FILES, HELPER],
        files: files.allow_signals(),
    }
}
