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
//! | helper | answers the store, ends runs, opens their outputs | `serve`, `run`, `outputs`, `self_test` |
//! | spawner | has one thread, so that it can clone | `spawner` |
//! | first process | builds the sandbox, then observes the run | `first_process`, `file_tree`, `mounts`, `limits`, `file_access`, `filters`, `profile` |
//!
//! `order` is what helper and first process say to each other. All `unsafe` is in `kernel`.

mod file_access;
mod file_tree;
mod filters;
mod first_process;
mod kernel;
mod limits;
mod mounts;
mod order;
mod outputs;
mod profile;
mod run;
mod self_test;
mod serve;
mod spawner;

use std::process::ExitCode;

use anyhow::Context;
use shippy_daemon::{Daemon, Socket};

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Sandbox, |mut startup| {
        let socket = startup.sockets.take(Socket::Sandbox)?;
        let spawner = spawner::fork(&startup.config.limits).context("cannot start the spawner")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(serve::until_terminated(startup, socket, spawner))
    })
}
