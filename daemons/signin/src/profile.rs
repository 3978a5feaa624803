//! What the sign-in daemon's processes may do, and why.

use shippy_confine::{Confinement, Files, Use, basics};

/// An issuer may keep its keys on another host than its own.
const HTTPS_PORT: u16 = 443;
/// Where distributions keep CA certificates, and what the links in `/etc` lead to.
const CERTIFICATES: [&str; 6] = [
    "/etc/ca-certificates",
    "/etc/pki",
    "/etc/ssl",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
    "/var/lib/ca-certificates",
];

/// The first process opens no file and has no network.
pub fn confinement() -> Confinement {
    Confinement { calls: vec![basics::DAEMON], files: Files::default() }
}

/// An issuer's process reaches that issuer's `port`, and opens no file of the box's.
pub fn for_issuer(port: u16) -> Confinement {
    let files = Files::default().allow_tcp_port(port).allow_tcp_port(HTTPS_PORT);
    Confinement {
        calls: vec![basics::DAEMON, basics::READS_FILES, basics::CONNECTS_OVER_TCP],
        files: files.allow(Use::Read, CERTIFICATES),
    }
}
