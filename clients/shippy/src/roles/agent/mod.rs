//! The build's agent: runs cargo with shippy as its wrapper, and serves the wrappers until cargo ends.

mod child;
mod demands;
mod documentation;
mod handler;
mod relayed;
pub mod sentinel;
mod server;
mod services;
pub mod user;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail};
use shippy_inputs::Environment;
use shippy_unit::{Digest, RecipeId};
use tokio::task::LocalSet;

use crate::cargo::{self, Hooks, Invocation, Wrapper, WrapperOverride};
use crate::history::{Build, Verified};
use crate::logging::{self, OrLog};
use crate::prefetch::PlanInputs;
use crate::remote::progress;
use crate::report::{Fault, Report, Verbosity};
use crate::session::{self, Deferral, Session};
use crate::settings::{Exec, Fetch, REQUIRE_BOX, Settings, Verify};
use crate::{
    cache, local::Store, output::say, prime, process, relay, repository::Repository, verbs,
};
use child::Cargo;
use documentation::Documentation;
use server::Server;
use services::Services;

/// The exit code of a build that could not start, which is cargo's too.
const FAILURE: u8 = 101;
/// How long a wrapper that outlives cargo is waited for.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Set by an agent that starts again without deferring files, to say whether the box can still be used.
const RESTARTED: &str = "SHIPPY_RESTARTED";
const WITHOUT_BOX: &str = "without-box";

pub fn run(arguments: &[OsString]) -> ExitCode {
    let mut environment: Environment = env::vars_os().collect();
    let shippy = env::current_exe();
    logging::init_on_stderr();
    process::hide_token();
    Session::remove_from(&mut environment);
    let directory = env::current_dir().unwrap_or_default();
    let restarted = environment.remove(OsStr::new(RESTARTED));
    let mut invocation = Invocation::new(arguments, &environment, &directory);
    let settings =
        Settings::read_for(&invocation.typed_project, &environment, &directory).map(|settings| {
            match &restarted {
                Some(how) => Settings {
                    fetch: Fetch::All,
                    server: settings.server.clone().filter(|_| how != WITHOUT_BOX),
                    ..settings
                },
                None => settings,
            }
        });
    let mut again = Command::new("/proc/self/exe");
    again
        .arg0(env::args_os().next().unwrap_or_default())
        .args(arguments)
        .env_clear()
        .envs(&environment);
    environment.retain(|name, _| {
        name != "SHIPPY_TOKEN" && name != "SHIPPY_TOKEN_FILE" && name != process::OIDC_TOKEN
    });

    // shippy.toml can change what is built, so going on without it could give a wrong result.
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
    let requires_box = match &settings {
        Ok(settings) => settings.require_box,
        Err(_) => env::var(REQUIRE_BOX).is_ok_and(|it| !["", "off"].contains(&it.trim())),
    };
    let cached = settings.and_then(|settings| {
        if let Some(wrapper) = invocation.wrapper().filter(Wrapper::is_another) {
            bail!(wrapper.conflict());
        }
        let shippy = shippy.context("cannot find shippy's own path")?;
        shippy_blobs::release_large_buffers();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (repository, invocation, environment) = (&repository, &invocation, &environment);
        let agent = Agent {
            names_box: settings.server.is_some()
                || restarted.as_deref() == Some(WITHOUT_BOX.as_ref()),
            settings,
            shippy,
            arguments,
            environment,
            repository,
            invocation,
        };
        let ended = LocalSet::new().block_on(&runtime, agent.run_cargo(again));
        // A name look-up that hangs must not hold the exit.
        runtime.shutdown_background();
        ended
    });
    verbs::add_to_cargo_output(&invocation.arguments);
    let cannot_run = match cached {
        Ok(Ok(status)) => return process::exit_like(status),
        Ok(Err(error)) => error,
        Err(error) => {
            say(format_args!("warning: {error:#}; cargo runs without the cache"));
            match requires_box.then(|| cargo().status()) {
                Some(Ok(status)) => return process::exit_like(without_required_box(status)),
                Some(Err(error)) => error,
                None => cargo().exec(),
            }
        }
    };
    say(format_args!("error: cannot run cargo: {cannot_run}"));
    ExitCode::from(FAILURE)
}

fn failure_unless_failed(status: ExitStatus) -> ExitStatus {
    if status.success() { ExitStatus::from_raw(i32::from(FAILURE) << 8) } else { status }
}

fn without_required_box(status: ExitStatus) -> ExitStatus {
    say(format_args!(
        "error: the build could not use a box, and {REQUIRE_BOX} is on (see shippy doctor)"
    ));
    failure_unless_failed(status)
}

struct Agent<'a> {
    settings: Settings,
    /// Whether the user has named a box, even if this attempt does without.
    names_box: bool,
    /// This program's own path.
    shippy: PathBuf,
    /// Cargo's arguments and variables, and what it makes of them.
    arguments: &'a [OsString],
    environment: &'a Environment,
    invocation: &'a Invocation,
    repository: &'a Repository,
}

impl Agent<'_> {
    fn plan_inputs(&self) -> PlanInputs {
        PlanInputs {
            arguments: self.arguments.into(),
            environment: self.environment.clone(),
            project: self.invocation.project.clone(),
            cargo_home: self.settings.cargo_home.clone(),
            mirror: cargo::mirror_folder(&self.invocation.configuration),
            started: std::time::SystemTime::now(),
        }
    }

    /// Whether a file that the agent writes last may be its standard output, as `/dev/stdout` is.
    fn may_report_on_output(&self) -> bool {
        let mut files = self.settings.report.iter().chain(&self.settings.job_summary);
        files.any(|file| file.starts_with("/dev") || file.starts_with("/proc"))
    }

    /// Whether to keep `CARGO_INCREMENTAL=0` from cargo. It goes by whether a box is named, so that units keep
    /// their names while it is down. A user who sets it in a workspace that was built without it expects cargo
    /// to build afresh, and one who remaps paths expects cargo's bytes.
    fn should_hide_incremental_off(&self, store: &Store, workspace: &Path) -> bool {
        let Some(marks) =
            self.names_box.then(|| store.marks().or_log("cannot open the marks")).flatten()
        else {
            return false;
        };
        let mark = Digest::of_value("incremental off", &workspace.as_os_str());
        let is_new = || !workspace.join("target").exists() && store.journal(workspace).is_none();
        let hides =
            self.environment.get(OsStr::new(cargo::INCREMENTAL)).is_some_and(|it| it == "0")
                && !self.invocation.remaps_paths(self.environment)
                && (session::is_ci(self.environment) || marks.has(mark) || is_new());
        match hides {
            true => marks.set(&[mark], RecipeId(mark.0)),
            false if marks.has(mark) => marks.clear(mark),
            false => {}
        }
        hides
    }

    /// Verifying and running on the box read every input before a unit runs.
    fn deferral(&self) -> Option<Deferral> {
        let Settings { fetch, exec, verify, .. } = self.settings;
        (fetch == Fetch::Needed && exec == Exec::Off && verify == Verify::Off).then_some(())?;
        Deferral::for_command(&self.invocation.arguments)
    }

    /// `None` unless this command runs tests or rustdoc, and they are to be cached. Verifying runs every unit
    /// anyway.
    fn hooks(&self, relay: Option<&Path>) -> Result<Option<Hooks>> {
        let Invocation { arguments, configuration, .. } = self.invocation;
        let caches_tests = self.settings.caches_tests.unwrap_or(self.repository.tests.cache)
            && (arguments.is("test") || arguments.is("nextest"))
            && !arguments.has(&["--no-run"]);
        if self.settings.verify != Verify::Off
            || !caches_tests && !Documentation::is_wanted(self.invocation)
        {
            return Ok(None);
        }
        let relay = relay.context("the cargo home is not writable")?;
        let hooks =
            Hooks::for_rustdoc(configuration, &relay::link_as_rustdoc(relay, &self.shippy)?);
        Ok(Some(if caches_tests { hooks.with_tests(configuration, &self.shippy)? } else { hooks }))
    }

    fn plain_cargo(&self) -> Command {
        let mut cargo = Command::new("cargo");
        cargo.args(self.arguments).env_clear().envs(self.environment);
        cargo
    }

    /// `again` is this program as it was started. The outer error means that cargo has not been tried yet.
    async fn run_cargo(self, mut again: Command) -> Result<std::io::Result<ExitStatus>> {
        let Invocation { arguments, project, configuration, .. } = self.invocation;
        let mut cargo = self.plain_cargo();
        let report = Rc::new(Report::new(Verbosity::of(self.invocation)));
        let (deferral, build) = (self.deferral(), Build::of(project, std::process::id()));
        let (mut services, handler) =
            Services::start(&self.settings, &report, self.plan_inputs(), deferral.is_some())?;
        let (store, remote, demands) =
            (services.store.clone(), services.remote.clone(), services.demands.clone());
        if let Some(remote) = remote.as_ref().filter(|_| arguments.is_a_build()) {
            cache::trigger_if_built_elsewhere(remote, &build.folder).await;
        }
        let hides_incremental_off = self.should_hide_incremental_off(&store, &build.folder);
        if hides_incremental_off {
            cargo.env_remove(cargo::INCREMENTAL);
        }
        let name = Server::new_name();
        let wrapper_override = WrapperOverride::new(configuration, &self.shippy);
        // Without the relay, each hit takes two milliseconds more.
        let relay = relay::install(&self.settings.cargo_home, &self.shippy)
            .or_log("cannot install the relay");
        cargo.env(&wrapper_override.variable, relay.as_ref().unwrap_or(&self.shippy));
        let hooks = self.hooks(relay.as_deref()).unwrap_or_else(|error| {
            report.warn(
                Fault::Tests,
                format_args!("{error:#}, so tests and documentation are not cached"),
            );
            None
        });
        cargo.envs(hooks.iter().flat_map(Hooks::variables));
        let documentation = (hooks.is_some() && Documentation::is_wanted(self.invocation))
            .then(|| {
                Documentation::new(self.invocation, &store).or_log("cannot cache documentation")
            })
            .flatten();
        let session = Session {
            hooks,
            documenting: documentation.as_ref().map(|it| it.options.clone()),
            agent: Some(name.clone()),
            wrapper_override: Some(wrapper_override),
            has_box: remote.is_some(),
            hides_incremental_off,
            is_ci: self.names_box && session::is_ci(self.environment),
            prime: self.settings.prime,
            exec: (self.settings.exec == Exec::Always).then(|| project.clone()),
            verify: self.settings.verify != Verify::Off,
            deferral,
            log: logging::own_filter(),
            ..Session::new(&self.settings, self.repository, self.invocation)
        };
        let session_json = serde_json::to_string(&session)?;
        cargo.env(session::VARIABLE, &session_json);
        cargo.env(relay::agreed::VARIABLE, &name);
        let server = Server::start(name, session, handler)?;
        let mut cargo = match Cargo::start(cargo) {
            Ok(cargo) => cargo,
            Err(error) => return Ok(Err(error)),
        };
        if !self.may_report_on_output() && deferral.is_none() {
            process::release_stdin_and_stdout().or_log("cannot release standard input and output");
        }

        let watched = remote.as_ref().filter(|_| report.verbosity == Verbosity::Progress);
        let (ended, unmet) = tokio::select! {
            biased;
            ended = cargo.wait() => (ended, None),
            why = demands.failure() => {
                cargo.kill(deferral.is_some_and(|it| it.is_indirect));
                (cargo.wait().await, Some(why))
            }
            never = progress::during_cargo(watched.map(|it| &it.traffic)) => match never {},
        };
        let mut status = match ended {
            Ok(status) => status,
            Err(error) => return Ok(Err(error)),
        };
        demands.abandon();
        if let Some(why) = unmet {
            report.warn(
                Fault::Box,
                format_args!("{why:#}; the build starts again and restores every file"),
            );
            // The units that are running store their results for the next attempt.
            tokio::select! {
                () = server.finish(Duration::MAX) => {}
                () = cargo.interrupted() => {}
            }
            if cargo.is_interrupted() {
                return Ok(Ok(ExitStatus::from_raw(nix::libc::SIGINT)));
            }
            let is_down = remote.is_some_and(|it| it.is_down());
            again.env(RESTARTED, if is_down { WITHOUT_BOX } else { "with-box" });
            return Ok(Err(cargo.replace_agent(again)));
        }
        if let Some(documentation) = documentation.as_ref().filter(|_| !cargo.is_interrupted()) {
            match documentation
                .finish(status, &self.shippy, &session_json, self.plain_cargo(), &mut cargo)
                .await
            {
                Ok(finished) => status = finished,
                Err(error) => return Ok(Err(error)),
            }
        }
        server.finish(DRAIN_TIMEOUT).await;
        if let Some(prefetcher) = services.finish_uploads(cargo.interrupted()).await
            && !cargo.is_interrupted()
        {
            tokio::select! {
                _ = prefetcher.upload_plan() => {}
                () = cargo.interrupted() => {}
            }
        }
        let is_a_build = arguments.is_a_build() || report.has_units();
        let lacks_box = self.settings.require_box
            && is_a_build
            && !cargo.is_interrupted()
            && !services.is_box_usable().await;
        if let Some(warning) =
            self.repository.unmatched_warning(&build.folder).filter(|_| is_a_build)
        {
            report.warn(Fault::Repository, warning);
        }
        if self.settings.prime
            && !cargo.is_interrupted()
            && let Err(error) = prime::start(&store, &self.settings.store)
        {
            let advice = "SHIPPY_PRIME=off turns priming off";
            report.warn(Fault::Priming, format_args!("cannot prime: {error:#}; {advice}"));
        }
        report.write_journal(&store, &build, arguments.is_a_build());
        report.close(&self.settings);
        let has_differed =
            self.settings.verify == Verify::Strict && report.count_verified(Verified::Differed) > 0;
        Ok(Ok(match (lacks_box, has_differed) {
            (true, _) => without_required_box(status),
            (false, true) => failure_unless_failed(status),
            (false, false) => status,
        }))
    }
}
