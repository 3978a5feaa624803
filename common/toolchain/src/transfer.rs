//! Handing a sysroot to the store, a descriptor at a time, over a socket made for that alone.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use shippy_ipc::store_admin::Toolchain;
use shippy_wire::blocking::Channel;

use crate::Sysroot;
use crate::installed::Installation;

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    /// Carries the file, open for reading.
    File {
        path: String,
    },
    Finish {
        version: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Answer {
    Success {},
    Toolchain(Toolchain),
    Error { msg: String },
}

/// Sends `sysroot` to the store, as `shippyctl`. Returns what the store installed.
pub fn send(socket: OwnedFd, sysroot: &Sysroot) -> anyhow::Result<Toolchain> {
    const LOST: &str = "lost the store while sending the toolchain";
    let store = Channel::from_fd(socket)?;
    for file in sysroot.files() {
        let (path, file) = file?;
        let request = Request::File { path: path.to_owned() };
        if let (Answer::Error { msg }, _) = store.call(&request, &[file.as_fd()]).context(LOST)? {
            bail!(msg);
        }
    }
    match store.call(&Request::Finish { version: sysroot.version.clone() }, &[]).context(LOST)?.0 {
        Answer::Toolchain(toolchain) => Ok(toolchain),
        Answer::Error { msg } => bail!(msg),
        Answer::Success {} => bail!("the store did not name the toolchain"),
    }
}

/// Installs what [`send`] sends, as the store. The sender is told the outcome too, after `on_installed`.
pub fn receive(
    socket: OwnedFd,
    toolchains: &Path,
    on_installed: impl FnOnce(&Toolchain) -> anyhow::Result<()>,
) -> anyhow::Result<Toolchain> {
    let administrator = Channel::from_fd(socket)?;
    let outcome =
        receive_files(&administrator, toolchains).and_then(|it| on_installed(&it).map(|()| it));
    let answer = match &outcome {
        Ok(toolchain) => Answer::Toolchain(toolchain.clone()),
        Err(error) => Answer::Error { msg: format!("{error:#}") },
    };
    // The outcome stands even if the administrator has gone.
    let _ = administrator.send(&answer, &[]);
    outcome
}

fn receive_files(administrator: &Channel, toolchains: &Path) -> anyhow::Result<Toolchain> {
    let mut installation = Installation::begin(toolchains)?;
    loop {
        match administrator.recv()?.context("the toolchain's sender hung up")? {
            (Request::File { path }, mut descriptors) => {
                let file = descriptors.pop().context("a file came without its descriptor")?;
                installation.add(&path, file.into())?;
                administrator.send(&Answer::Success {}, &[])?;
            }
            (Request::Finish { version }, _) => return installation.finish(version),
        }
    }
}
