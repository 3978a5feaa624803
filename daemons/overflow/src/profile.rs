//! What the overflow daemon may do, and why. It reaches one port, and opens no file of the box's.

use shippy_confine::{Confinement, Files, basics};

/// `port` is the object storage's.
pub fn confinement(port: u16) -> Confinement {
    Confinement {
        calls: vec![basics::DAEMON, basics::READS_FILES, basics::CONNECTS_OVER_TCP],
        files: Files::default().allow_tcp_port(port),
    }
}
