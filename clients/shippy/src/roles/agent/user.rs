//! The user's agent, which gives plain cargo the box in the folders that `shippy setup --share` has named.
//!
//! The first wrapper that needs it starts it, and it leaves when no build has needed it for a while. Each
//! cargo that joins gets services and a socket of its own, as if an agent had started it. Its settings are
//! the share's: cargo's variables only describe the build, and can hold uploads back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use shippy_unit::Digest;
use shippy_wire::{Address, Channel, Listener, blocking};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};

use super::DRAIN_TIMEOUT;
use super::server::Server;
use super::services::Services;
use crate::cargo::{self, CargoProcess};
use crate::logging::{self, OrLog};
use crate::prefetch::PlanInputs;
use crate::remote::protocol::{self, Message, Reply};
use crate::report::{Fault, Report};
use crate::session::{self, Session};
use crate::settings::{Settings, Upload};
use crate::{cache, history::Build, prime, process};
use crate::{repository::Repository, shares::Shares};

pub const ROLE: &str = "--serve-plain-cargo";
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a wrapper tries to reach the agent before it does without, and the agent waits for a request.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// An upgraded shippy has an agent of its own, and so has a container, where paths mean something else.
fn address(cargo_home: &Path) -> Result<Address> {
    let (program, mounts) =
        (std::fs::metadata("/proc/self/exe")?, std::fs::read_link("/proc/self/ns/mnt")?);
    let identity = (program.dev(), program.ino(), program.mtime(), mounts, cargo_home.as_os_str());
    let name = Digest::of_value("user's agent", &identity).to_string();
    Ok(Address::named(format!("shippy-user-{}-{name:.32}", geteuid().as_raw())))
}

/// For a wrapper: its build's session, if the project is in a shared folder and the agent can be had.
pub fn join(cargo_home: &Path, project: &Path) -> Option<Session> {
    Shares::read(cargo_home).ok()?.folders().find(|folder| project.starts_with(folder))?;
    let (start, mut started) = (Instant::now(), None);
    while start.elapsed() < JOIN_TIMEOUT {
        match blocking::Channel::connect(address(cargo_home).ok()?) {
            // Anyone can take an abstract name.
            Ok(agent) if agent.peer().ok()?.uid != geteuid().as_raw() => return None,
            Ok(agent) => match agent.call::<Reply>(&Message::Join {}, &[]) {
                Ok((_, documents)) => return protocol::decode(documents.first()?).ok(),
                // It was just leaving.
                Err(_) => started = None,
            },
            Err(_) if started.is_some() => {}
            Err(_) => {
                started = Some(process::own_program("shippy", ROLE).arg(cargo_home).spawn().ok()?)
            }
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
    None
}

pub fn run(cargo_home: &Path) -> ExitCode {
    // Hiding the token also hides what the name is made of.
    let address = address(cargo_home);
    process::detach();
    process::hide_token();
    shippy_blobs::release_large_buffers();
    let agent = Rc::new(UserAgent { cargo_home: cargo_home.into(), ..UserAgent::default() });
    let served = address.and_then(|address| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = LocalSet::new().block_on(&runtime, agent.serve(address));
        runtime.shutdown_background();
        served
    });
    served.or_log("the user's agent stopped").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A cargo's process id and start time.
type CargoId = (u32, Option<String>);

#[derive(Default)]
struct UserAgent {
    cargo_home: PathBuf,
    /// The session of each cargo that has joined and still runs. `None` if it cannot use the box.
    sessions: RefCell<HashMap<CargoId, Option<Rc<OwnedFd>>>>,
    /// Builds finish their uploads in turn, since a later one may be built on an earlier one's units.
    finishing: Mutex<()>,
}

/// One cargo's build.
struct Joined {
    settings: Settings,
    session: Session,
    services: Services,
    server: Server,
    build: Build,
    /// An editor's checks have none.
    has_journal: bool,
}

impl UserAgent {
    async fn serve(self: Rc<Self>, address: Address) -> Result<()> {
        // This fails if another agent has started at the same time.
        let (mut listener, mut tasks) = (Listener::bind(address)?, JoinSet::new());
        loop {
            tokio::select! {
                channel = listener.accept() => drop(tasks.spawn_local(self.clone().answer(channel?))),
                Some(outcome) = tasks.join_next() => drop(outcome?.or_log("cannot serve a cargo")),
                () = sleep(IDLE_TIMEOUT), if tasks.is_empty() => return Ok(()),
            }
        }
    }

    /// The task of a cargo's first wrapper goes on to serve the whole build.
    async fn answer(self: Rc<Self>, channel: Channel) -> Result<()> {
        let peer = channel.peer()?;
        ensure!(peer.uid == geteuid().as_raw(), "it is another user's");
        timeout(JOIN_TIMEOUT, channel.recv::<Message>()).await??;
        let cargo = process::parent_of(peer.pid.cast_unsigned()).context("the wrapper has gone")?;
        let id = (cargo, process::start_time(cargo));
        let mut first = None;
        if !self.sessions.borrow().contains_key(&id) {
            let exit = process::exit_of(cargo)?;
            let report = Rc::new(Report::for_cargo(cargo)?);
            let joined = self.start_build(cargo, &report);
            let joined = joined
                .inspect_err(|error| {
                    report.warn(Fault::Box, format_args!("{error:#}; building without the box"))
                })
                .ok();
            let session =
                joined.as_ref().map(|it| protocol::encode(&it.session).map(Rc::new)).transpose()?;
            self.sessions.borrow_mut().insert(id.clone(), session);
            first = Some((exit, report, joined));
        }
        let session = self.sessions.borrow().get(&id).cloned().flatten();
        let sent =
            channel.send(&Reply::Answer {}, session.as_ref().map(AsFd::as_fd).as_slice()).await;
        sent.or_log("cannot answer a wrapper");
        drop(channel);
        let Some((exit, report, joined)) = first else { return Ok(()) };
        exit.readable().await.or_log("cannot wait for cargo");
        self.sessions.borrow_mut().remove(&id);
        if let Some(joined) = joined {
            self.finish_build(joined, &report).await;
        }
        Ok(())
    }

    fn start_build(&self, id: u32, report: &Rc<Report>) -> Result<Joined> {
        let cargo = CargoProcess::with_id(id)?;
        let environment = cargo.environment()?;
        let invocation = cargo.invocation(&environment);
        let project = &invocation.project;
        let share = Shares::read(&self.cargo_home)?
            .find(project)?
            .context("the folder is no longer shared")?;
        let settings = Settings::of_share(&share, &share.environment(), &share.folder)?;
        let upload =
            settings.upload.max(Upload::in_environment(&environment)?.unwrap_or(Upload::All));
        let settings = Settings { cargo_home: self.cargo_home.clone(), upload, ..settings };
        let log = share.variables.get(logging::VARIABLE).cloned();
        log.iter().for_each(|filter| logging::init_in_store(filter, &settings.store));
        let repository = Repository::find(project)?;
        let is_ci = session::is_ci(&environment);
        let plan = PlanInputs {
            arguments: cargo.arguments().into(),
            environment,
            project: project.clone(),
            cargo_home: self.cargo_home.clone(),
            mirror: cargo::mirror_folder(&invocation.configuration),
            // Cargo has read its manifests by now.
            started: process::started_at(id).unwrap_or(SystemTime::UNIX_EPOCH),
        };
        let (services, handler) = Services::start(&settings, report, plan, false)?;
        let name = Server::new_name();
        let session = Session {
            agent: Some(name.clone()),
            has_box: services.remote.is_some(),
            is_ci,
            is_joined: true,
            prime: settings.prime && !is_ci,
            log,
            ..Session::new(&settings, &repository, &invocation)
        };
        let server = Server::start(name, session.clone(), handler)?;
        Ok(Joined {
            settings,
            session,
            services,
            server,
            build: Build::of(project, id),
            has_journal: !invocation.arguments.is_for_a_tool(),
        })
    }

    async fn finish_build(&self, joined: Joined, report: &Report) {
        let Joined { settings, session, mut services, server, build, has_journal } = joined;
        let _turn = self.finishing.lock().await;
        server.finish(DRAIN_TIMEOUT).await;
        if let Some(prefetcher) = services.finish_uploads(std::future::pending()).await {
            prefetcher.upload_plan().await;
        }
        if has_journal {
            report.complete_journal(&services.store, &build);
        }
        if let Some(remote) = &services.remote {
            cache::trigger_if_built_elsewhere(remote, &build.folder).await;
        }
        if session.prime {
            prime::start(&services.store, &settings.store).or_log("cannot prime");
        }
    }
}
