//! The build's agent: runs cargo with shippy as its wrapper, and serves the wrappers until cargo ends.

mod ahead;
mod child;
mod manner;
mod progress;
mod refill;
mod remote;
mod report;
mod server;
mod uploads;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, rc::Rc};

use anyhow::{Context, Result};
use shippy_run::Environment;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::LocalSet;

use crate::cargo;
use crate::history::{Build, Verified};
use crate::session::{self, Session};
use crate::settings::{Exec, Settings, Verify};
use crate::{primer, relay, say, store::Store};
use crate::{process, protocol::Fault, repository::Repository};
use ahead::{Ahead, Invocation};
use manner::Manner;
pub use remote::PATIENCE;
use remote::Remote;
use report::Report;
use server::{Server, WithBox};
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
        let wrapper = wrapper.context("cannot find shippy's own path")?;
        // Without the relay, each hit takes two milliseconds more.
        cargo.env(
            cargo::wrapper_variable(&wrapper),
            relay::install(&settings.cargo_home, &wrapper).unwrap_or(wrapper),
        );
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut environment = environment.clone();
        environment.extend(repository.env.iter().map(|(name, value)| (name.into(), value.into())));
        let (arguments, cargo_home) = (arguments.into(), settings.cargo_home.clone());
        let invocation = Invocation { arguments, environment, directory, project, cargo_home };
        let agent = Agent { settings, repository: &repository, invocation };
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
    invocation: Invocation,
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
        let Invocation { arguments, directory, project, cargo_home, .. } = &self.invocation;
        let report = Rc::new(Report::new(Manner::of(arguments, directory, cargo_home)));
        let store = Rc::new(Store::open(&self.settings.store)?);
        let connection = self.settings.connection(|why| report.warn(Fault::Box, why));
        let connection = connection.unwrap_or_else(|error| {
            report.warn(Fault::Box, format_args!("{error:#}; building without the box"));
            None
        });
        let max_bytes = self.settings.max_size.as_u64();
        let (mut with_box, mut afterwards) = (None, None);
        if let Some(connection) = connection {
            let remote = Rc::new(Remote::new(connection, store.clone(), max_bytes, report.clone()));
            let uploads = Uploads::start(remote.clone(), &store, report.clone())?;
            let ahead = Rc::new(Ahead::new(remote.clone(), store.clone(), self.invocation.clone()));
            with_box = Some(WithBox {
                remote: remote.clone(),
                ahead: ahead.clone(),
                uploads: uploads.sender(),
            });
            afterwards = Some((uploads, ahead, remote));
        }
        let name = Server::new_name();
        let session = Session {
            agent: Some(name.clone()),
            has_box: afterwards.is_some(),
            prime: self.settings.prime,
            exec: (self.settings.exec == Exec::Always).then(|| project.clone()),
            verify: self.settings.verify != Verify::Off,
            ..Session::new(&self.settings, self.repository, arguments, directory)
        };
        cargo
            .env(session::VARIABLE, serde_json::to_string(&session)?)
            .env(relay::agreed::VARIABLE, &name);
        let server = Server::start(name, session, with_box, report.clone())?;
        let mut stops = Stops {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        };

        let watched = afterwards.as_ref().filter(|_| report.manner == Manner::Lively);
        let ended = tokio::select! {
            ended = child::run(cargo, &mut stops) => ended,
            never = progress::beside_cargo(watched.map(|(.., remote)| &remote.traffic)) => match never {},
        };
        let (status, was_stopped) = match ended {
            Ok(ended) => ended,
            Err(error) => return Ok(Err(error)),
        };
        server.finish().await;
        if let Some((uploads, ahead, _)) = afterwards {
            ahead.stop_fetching();
            let stop = async {
                if !was_stopped {
                    stops.next().await;
                }
            };
            if uploads.finish(stop).await && !was_stopped {
                tokio::select! {
                    _ = ahead.leave_plan() => {}
                    _ = stops.next() => {}
                }
            }
        }
        if self.settings.prime
            && !was_stopped
            && let Err(error) = primer::start(&store, &self.settings.store)
        {
            let advice = "SHIPPY_PRIME=off turns priming off";
            report.warn(Fault::Priming, format_args!("cannot prime: {error:#}; {advice}"));
        }
        report.remember(
            &store,
            &Build::of(project, std::process::id()),
            cargo::is_a_build(arguments),
        );
        report.close(&self.settings);
        let is_refuted =
            self.settings.verify == Verify::Strict && report.count_verified(Verified::Differed) > 0;
        Ok(Ok(if is_refuted && status.success() {
            ExitStatus::from_raw(i32::from(FAILURE) << 8)
        } else {
            status
        }))
    }
}
