//! `shippy-sandbox` runs recipes for the store, each in namespaces of its own.
//!
//! It holds no privilege: all that it mounts, it mounts in a run's own user namespace. It believes
//! the store about what to run and the kernel about who the store is. It believes nothing that a
//! run leaves behind, and no link in a stage.
//!
//! ```text
//! store ─▶ helper ─▶ spawner ─▶ first process (PID 1) ─▶ compiler or script
//! ```
//!
//! | Process | Job | Modules |
//! |---|---|---|
//! | helper | answers the store, and ends runs | `serve`, `run`, `cgroups`, `self_test`, `profile` |
//! | spawner | has one thread, so that it can clone | `spawner` |
//! | first process | builds the sandbox, then observes the run | `first_process`, `file_tree`, `mounts`, `limits`, `outputs`, `run_profile` |
//!
//! `protocol` is what helper and first process say to each other. All `unsafe` is in `kernel`.

mod cgroups;
mod file_tree;
mod first_process;
mod kernel;
mod limits;
mod mounts;
mod outputs;
pub mod profile;
mod protocol;
mod run;
mod run_profile;
mod self_test;
mod serve;
mod spawner;

use std::process::ExitCode;

use anyhow::Context;
use shippy_daemon::{Daemon, Socket};

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Sandbox, |mut startup| {
        let socket = startup.sockets.take(Socket::Sandbox)?;
        // Before the fork, so that the spawner moves out of the subtree's top too.
        let cgroups = cgroups::Subtree::take();
        let unsafe_setting = self_test::unsafe_setting();
        let spawner = spawner::fork(&startup.config.limits).context("cannot start the spawner")?;
        profile::confinement(cgroups.as_ref().ok().map(cgroups::Subtree::path)).apply()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(serve::until_terminated(startup, socket, spawner, cgroups, unsafe_setting))
    })
}
