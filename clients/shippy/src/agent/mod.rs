//! The build's agent: runs cargo with shippy as its wrapper, and serves the wrappers until cargo ends.

mod ahead;
mod child;
mod manner;
mod progress;
mod refill;
mod remote;
mod report;
pub mod sentinel;
mod server;
mod uploads;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, path::PathBuf, rc::Rc};

use anyhow::{Context, Result, bail};
use shippy_inputs::Environment;
use tokio::task::LocalSet;

use crate::cargo::{Invocation, Wrapper, WrapperOverride};
use crate::history::{Build, Verified};
use crate::session::{self, Session};
use crate::settings::{Exec, Settings, Verify};
use crate::{primer, relay, say, store::Store, verbs};
use crate::{process, protocol::Fault, repository::Repository};
use ahead::Ahead;
use child::Cargo;
use manner::Manner;
pub use remote::PATIENCE;
use remote::Remote;
use report::Report;
use server::{Server, WithBox};
use uploads::Uploads;

/// As cargo's own, for a build that could not start.
const FAILURE: u8 = 101;

pub fn run(arguments: &[OsString]) -> ExitCode {
    let mut environment: Environment = env::vars_os().collect();
    let shippy = env::current_exe();
    process::hide_token();
    Session::leave(&mut environment);
    let directory = env::current_dir().unwrap_or_default();
    let settings = Settings::read(&environment, &directory);
    environment.retain(|name, _| name != "SHIPPY_TOKEN" && name != "SHIPPY_TOKEN_FILE");

    let mut invocation = Invocation::new(arguments, &environment, &directory);
    // It can change what is built, so going on without it could give a wrong result.
    let repository = match Repository::find(&invocation.project) {
        Ok(repository) => repository,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            return ExitCode::from(FAILURE);
        }
    };
    repository.warning.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if !repository.env.is_empty() {
        // Cargo takes settings from its variables too.
        environment.extend(repository.env.iter().map(|(name, value)| (name.into(), value.into())));
        invocation = Invocation::new(arguments, &environment, &directory);
    }
    let cargo = || {
        let mut cargo = Command::new("cargo");
        cargo.args(arguments).env_clear().envs(&environment);
        cargo
    };
    let cached = settings.and_then(|settings| {
        if let Some(wrapper) = invocation.wrapper().filter(Wrapper::is_another) {
            bail!(wrapper.conflict());
        }
        let shippy = shippy.context("cannot find shippy's own path")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (repository, invocation, environment) = (&repository, &invocation, &environment);
        let agent = Agent { settings, shippy, arguments, environment, repository, invocation };
        let ended = LocalSet::new().block_on(&runtime, agent.attend(cargo()));
        // A name look-up that hangs must not hold the exit.
        runtime.shutdown_background();
        ended
    });
    verbs::add_to_cargos_answer(&invocation.arguments);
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
    /// This program's own path.
    shippy: PathBuf,
    /// Cargo's arguments and variables, and what it makes of them.
    arguments: &'a [OsString],
    environment: &'a Environment,
    invocation: &'a Invocation,
    repository: &'a Repository,
}

impl Agent<'_> {
    fn for_the_plan(&self) -> ahead::Invocation {
        ahead::Invocation {
            arguments: self.arguments.into(),
            environment: self.environment.clone(),
            project: self.invocation.project.clone(),
            cargo_home: self.settings.cargo_home.clone(),
            configuration: self.invocation.configuration.clone(),
        }
    }

    /// Whether a file that the agent writes last may be its standard output, as `/dev/stdout` is.
    fn may_report_on_output(&self) -> bool {
        let mut files = self.settings.report.iter().chain(&self.settings.job_summary);
        files.any(|file| file.starts_with("/dev") || file.starts_with("/proc"))
    }

    /// The outer error means that cargo has not been tried yet.
    async fn attend(self, mut cargo: Command) -> Result<std::io::Result<ExitStatus>> {
        let Invocation { arguments, project, configuration, .. } = self.invocation;
        let report = Rc::new(Report::new(Manner::of(self.invocation)));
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
            let ahead = Rc::new(Ahead::new(remote.clone(), store.clone(), self.for_the_plan()));
            with_box = Some(WithBox {
                remote: remote.clone(),
                ahead: ahead.clone(),
                uploads: uploads.sender(),
            });
            afterwards = Some((uploads, ahead, remote));
        }
        let name = Server::new_name();
        let wrapper_override = WrapperOverride::new(configuration, &self.shippy);
        // Without the relay, each hit takes two milliseconds more.
        let relay = relay::install(&self.settings.cargo_home, &self.shippy);
        cargo.env(&wrapper_override.variable, relay.as_ref().unwrap_or(&self.shippy));
        let session = Session {
            agent: Some(name.clone()),
            wrapper_override: Some(wrapper_override),
            has_box: afterwards.is_some(),
            prime: self.settings.prime,
            exec: (self.settings.exec == Exec::Always).then(|| project.clone()),
            verify: self.settings.verify != Verify::Off,
            ..Session::new(&self.settings, self.repository, self.invocation)
        };
        cargo
            .env(session::VARIABLE, serde_json::to_string(&session)?)
            .env(relay::agreed::VARIABLE, &name);
        let server = Server::start(name, session, with_box, report.clone())?;
        let mut cargo = match Cargo::start(cargo) {
            Ok(cargo) => cargo,
            Err(error) => return Ok(Err(error)),
        };
        if !self.may_report_on_output() {
            let _ = process::give_up_input_and_output();
        }

        let watched = afterwards.as_ref().filter(|_| report.manner == Manner::Lively);
        let ended = tokio::select! {
            ended = cargo.wait() => ended,
            never = progress::beside_cargo(watched.map(|(.., remote)| &remote.traffic)) => match never {},
        };
        let status = match ended {
            Ok(status) => status,
            Err(error) => return Ok(Err(error)),
        };
        server.finish().await;
        if let Some((uploads, ahead, _)) = afterwards {
            ahead.stop_fetching();
            if uploads.finish(cargo.interrupted()).await && !cargo.is_interrupted() {
                tokio::select! {
                    _ = ahead.leave_plan() => {}
                    () = cargo.interrupted() => {}
                }
            }
        }
        if self.settings.prime
            && !cargo.is_interrupted()
            && let Err(error) = primer::start(&store, &self.settings.store)
        {
            let advice = "SHIPPY_PRIME=off turns priming off";
            report.warn(Fault::Priming, format_args!("cannot prime: {error:#}; {advice}"));
        }
        report.remember(&store, &Build::of(project, std::process::id()), arguments.is_a_build());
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
