//! What the frontend may do, and why. It opens no file but its certificate and key, and connects to
//! nothing but the store and syslog.

use std::path::Path;

use anyhow::{Context, ensure};
use libc::*;
use shippy_confine::Allow::{self, Calls, Without};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::config::Tls;

const FRONTEND: &[Allow] = &[
    basics::CONNECTS_ONLY_LOCALLY,
    // A connection's delay and time-out.
    Calls(&[SYS_setsockopt]),
    // An upload goes to the store through a pipe.
    Calls(&[SYS_pipe2]),
    // A download is read without waiting for the disk, if it can be.
    Calls(&[SYS_preadv2]),
];

const WITH_TLS: &[Allow] = &[
    // Reading the certificate and key again when they change.
    Without { call: SYS_openat, argument: 2, flags: O_WRONLY | O_RDWR | O_CREAT | O_TRUNC },
];

/// Landlock knows a file by its inode, and a renewed certificate has another. So the right is to the
/// folders that hold the two files, and to those that their links lead to.
pub fn confinement(tls: Option<&Tls>) -> anyhow::Result<Confinement> {
    let (state, mut folders) = (std::env::current_dir()?, Vec::new());
    for path in tls.into_iter().flat_map(|tls| [&tls.certificate, &tls.key]) {
        let cannot = || format!("cannot find {}", path.display());
        let target =
            path.read_link().map_or(path.clone(), |link| path.with_file_name("").join(link));
        for folder in [path, &target].map(|file| file.with_file_name(".")) {
            let holds_state =
                |folder: &Path| folder.canonicalize().is_ok_and(|it| state.starts_with(it));
            folder.metadata().with_context(cannot)?;
            ensure!(
                !holds_state(&folder),
                "the frontend can read all that is beside {}: give it a folder of its own",
                path.display()
            );
            folders.push(folder);
        }
    }
    let calls = [basics::DAEMON, FRONTEND].into_iter().chain(tls.map(|_| WITH_TLS)).collect();
    Ok(Confinement { calls, files: Files::default().allow(Use::Open, folders) })
}
