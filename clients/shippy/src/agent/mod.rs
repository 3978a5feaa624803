//! The build's agent: runs cargo with shippy as its wrapper, and serves the wrappers until cargo ends.

mod cargo;
mod remote;
mod report;
mod server;
mod uploads;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, rc::Rc};

use anyhow::{Context, Result};
use shippy_run::Environment;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::LocalSet;

use crate::session::{self, Session};
use crate::settings::{Exec, Settings};
use crate::{connection::Connection, process, protocol::Fault, repository::Repository};
use crate::{say, store::Store};
use remote::Remote;
use report::Report;
use server::Server;
use uploads::Uploads;

/// As cargo's own, for a build that could not start.
const FAILURE: u8 = 101;

pub fn run(arguments: &[OsString]) -> ExitCode {
    let environment: Environment = env::vars_os().collect();
    let wrapper = env::current_exe();
    process::hide_token();
    let directory = env::current_dir().unwrap_or_default();
    let project = cargo::project_folder(arguments, &directory);
    // It can change what is built, so going on without it could give a wrong result.
    let repository = match Repository::find(&project) {
        Ok(repository) => repository,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            return ExitCode::from(FAILURE);
        }
    };
    repository.warning.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let cargo = || {
        let mut cargo = Command::new("cargo");
        cargo
            .args(arguments)
            .envs(&repository.env)
            .env_remove("SHIPPY_TOKEN")
            .env_remove("SHIPPY_TOKEN_FILE");
        cargo
    };
    let cached = Settings::read(&environment, &directory).and_then(|settings| {
        cargo::refuse_another_wrapper(&directory, &settings.cargo_home)?;
        let mut cargo = cargo();
        cargo.env("RUSTC_WRAPPER", wrapper.context("cannot find shippy's own path")?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let agent =
            Agent { settings, repository: &repository, project, quiet: cargo::is_quiet(arguments) };
        let ended = LocalSet::new().block_on(&runtime, agent.attend(cargo));
        // A name look-up that hangs must not hold the exit.
        runtime.shutdown_background();
        ended
    });
    let cannot_run = match cached {
        Ok(Ok(status)) => return process::end_like(status),
        Ok(Err(error)) => error,
        Err(error) => {
            say(format_args!("warning: {error:#}; cargo runs without the cache"));
            cargo().exec()
        }
    };
    say(format_args!("error: cannot run cargo: {cannot_run}"));
    ExitCode::from(FAILURE)
}

struct Agent<'a> {
    settings: Settings,
    repository: &'a Repository,
    project: PathBuf,
    quiet: bool,
}

/// The signals that stop a build.
struct Stops {
    interrupt: Signal,
    terminate: Signal,
}

impl Stops {
    async fn next(&mut self) -> nix::sys::signal::Signal {
        tokio::select! {
            _ = self.interrupt.recv() => nix::sys::signal::SIGINT,
            _ = self.terminate.recv() => nix::sys::signal::SIGTERM,
        }
    }
}

impl Agent<'_> {
    /// The outer error means that cargo has not been tried yet.
    async fn attend(self, mut cargo: Command) -> Result<std::io::Result<ExitStatus>> {
        let report = Rc::new(Report::default());
        let store = Rc::new(Store::open(&self.settings.store)?);
        let connection = Connection::new(&self.settings).unwrap_or_else(|error| {
            report.warn(Fault::Box, format_args!("{error:#}; building without the box"));
            None
        });
        let max_bytes = self.settings.max_size.as_u64();
        let remote =
            connection.map(|it| Rc::new(Remote::new(it, store.clone(), max_bytes, report.clone())));
        let start_uploads = |remote| Uploads::start(remote, &store, report.clone());
        let uploads = remote.clone().map(start_uploads).transpose()?;
        let server =
            Server::start(remote.zip(uploads.as_ref().map(Uploads::sender)), report.clone())?;
        let session = Session {
            agent: Some(server.name().into()),
            has_box: uploads.is_some(),
            exec: (self.settings.exec == Exec::Always).then_some(self.project),
            ..Session::new(&self.settings, self.repository)
        };
        cargo.env(session::VARIABLE, serde_json::to_string(&session)?);
        let mut stops = Stops {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        };

        let (status, was_stopped) = match cargo::run(cargo, &mut stops).await {
            Ok(ended) => ended,
            Err(error) => return Ok(Err(error)),
        };
        server.finish().await;
        if let Some(uploads) = uploads {
            uploads
                .finish(async {
                    if !was_stopped {
                        stops.next().await;
                    }
                })
                .await;
        }
        report.close(self.settings.report.as_deref(), self.quiet);
        Ok(Ok(status))
    }
}
