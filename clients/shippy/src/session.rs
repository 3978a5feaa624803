//! What every wrapper in a build needs to know.

use std::ffi::OsStr;
use std::os::unix::{ffi::OsStrExt, process::parent_id};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_inputs::Environment;
use shippy_unit::Digest;

use crate::cargo::{
    self, Arguments, Call, CargoProcess, Hooks, Invocation, VendorFolders, WrapperOverride,
};
use crate::repository::Repository;
use crate::settings::{Settings, Upload};
use crate::{git::Git, history::Build, logging, process, relay};

/// The agent puts the session in this variable of cargo's.
pub const VARIABLE: &str = "SHIPPY_SESSION";

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub store: PathBuf,
    pub max_bytes: u64,
    pub cargo_home: PathBuf,
    /// The folder in the cargo home that has the packages of the public registry's mirror.
    pub mirror: Option<String>,
    /// The root of the workspace that is built, if its path is UTF-8.
    pub workspace: Option<PathBuf>,
    /// The packages that opt out.
    pub uncached: Vec<String>,
    /// The digest of the `[env]` table that the agent has given to cargo.
    pub env: Digest,
    pub vendor_folders: VendorFolders,
    pub git: Git,
    /// The abstract name of the agent's socket.
    pub agent: Option<String>,
    pub wrapper_override: Option<WrapperOverride>,
    /// Present if tests or documentation are cached.
    pub hooks: Option<Hooks>,
    pub documenting: Option<Documenting>,
    /// The packages and test targets whose tests are never cached.
    pub always_run: Vec<String>,
    pub has_box: bool,
    pub upload: Upload,
    /// Whether the agent has kept `CARGO_INCREMENTAL=0` from cargo. Cargo would name the workspace's units
    /// otherwise than on a laptop, so that neither could use the other's.
    pub hides_incremental_off: bool,
    /// Whether a unit that the target directory has seen before is built afresh, so that it can be shared.
    pub is_ci: bool,
    /// Whether plain cargo runs this build, and the agent is the user's.
    pub is_joined: bool,
    /// `None` without a box, and for a tool that has cargo built in.
    #[serde(skip)]
    pub cargo: Option<UnitsCargo>,
    /// Whether a primer follows this build.
    pub prime: bool,
    /// The project's folder, if misses run on the box.
    pub exec: Option<PathBuf>,
    /// Whether each hit is run again.
    pub verify: bool,
    /// Present if hits may leave their files out until they are read.
    pub deferral: Option<Deferral>,
    /// The filter in `SHIPPY_LOG`.
    pub log: Option<String>,
    /// Under plain cargo, the build whose journal the wrappers write.
    #[serde(skip)]
    pub journal: Option<Build>,
}

/// What a build that caches documentation knows besides.
#[derive(Clone, Serialize, Deserialize)]
pub struct Documenting {
    /// The agent's scratch folder, in which the runs of rustdoc keep track of one another. It is removed if
    /// that fails, and the agent then has plain cargo complete the documentation.
    pub progress: PathBuf,
    /// How many units cargo runs at once.
    pub jobs: usize,
    /// Whether cargo documents each crate after those that it depends on.
    pub is_in_order: bool,
}

/// The cargo that has started a unit, which need not be the one that the agent started.
#[derive(Clone)]
pub struct UnitsCargo {
    pub id: u32,
    /// See [`Invocation::flags`].
    pub flags: Digest,
    pub environment: Environment,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Deferral {
    pub scope: DeferralScope,
    /// The agent's process id.
    agent: u32,
    /// Whether the agent's child starts the cargo that builds, as cargo-clippy does.
    pub is_indirect: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeferralScope {
    Everything,
    /// Cargo starts rustdoc without the wrapper, so all that it can read must be there.
    BesidesRustdoc,
}

impl Deferral {
    /// `None` unless shippy sees all that this command may read. A test or a program can start rustc
    /// on any library, and a tool can open any file that cargo's messages name.
    pub fn for_command(arguments: &Arguments) -> Option<Self> {
        let scope = match arguments.verb().filter(|_| !arguments.is_for_a_tool())? {
            "build" | "check" | "install" | "rustc" => DeferralScope::Everything,
            "clippy" if !arguments.has(&["--fix"]) => DeferralScope::Everything,
            "bench" | "test" if arguments.has(&["--no-run"]) => DeferralScope::Everything,
            "doc" | "rustdoc" => DeferralScope::BesidesRustdoc,
            _ => return None,
        };
        Some(Self { scope, agent: std::process::id(), is_indirect: arguments.is("clippy") })
    }

    /// Whether the agent could start this cargo again. It cannot restart one that a build script started.
    pub fn applies_to(&self, cargo: &CargoProcess) -> bool {
        let parent = process::parent_of(cargo.id());
        let above = if self.is_indirect { parent.and_then(process::parent_of) } else { parent };
        above == Some(self.agent)
    }
}

fn workspace_of(invocation: &Invocation) -> Option<PathBuf> {
    Build::folder_of(&invocation.project).to_str().map(PathBuf::from)
}

pub fn is_ci(environment: &Environment) -> bool {
    environment
        .get(OsStr::new("CI"))
        .is_some_and(|it| !["", "0", "false"].iter().any(|no| it == no))
}

impl Session {
    pub fn new(settings: &Settings, repository: &Repository, invocation: &Invocation) -> Self {
        Self {
            store: settings.store.clone(),
            max_bytes: settings.max_size.0,
            cargo_home: settings.cargo_home.clone(),
            mirror: cargo::mirror_folder(&invocation.configuration),
            workspace: workspace_of(invocation),
            uncached: repository.uncached.clone(),
            env: repository.env_digest(),
            vendor_folders: VendorFolders::of(invocation),
            git: settings.git.clone(),
            agent: None,
            wrapper_override: None,
            hooks: None,
            documenting: None,
            always_run: repository.tests.always_run.clone(),
            has_box: false,
            upload: settings.upload,
            hides_incremental_off: false,
            is_ci: false,
            is_joined: false,
            cargo: None,
            prime: false,
            exec: None,
            verify: false,
            deferral: None,
            log: None,
            journal: None,
        }
    }

    /// Replaces the agent's project settings with a nested cargo's. The user's stay as they are.
    pub fn move_to(&mut self, invocation: &Invocation, repository: Repository) {
        // A tool may build the same packages from a project of its own making, as trybuild does.
        if repository.exists {
            self.uncached = repository.uncached;
        }
        self.vendor_folders.move_to(invocation);
        (self.mirror, self.workspace) =
            (cargo::mirror_folder(&invocation.configuration), workspace_of(invocation));
        self.exec = self.exec.as_ref().map(|_| invocation.project.clone());
    }

    /// For a nested shippy: removes the variables that an outer agent has set.
    pub fn remove_from(environment: &mut Environment) {
        environment.remove(OsStr::new(relay::agreed::VARIABLE));
        let session = environment.remove(OsStr::new(VARIABLE));
        let session = session.and_then(|it| serde_json::from_slice::<Self>(it.as_bytes()).ok());
        if session.as_ref().is_some_and(|it| it.hides_incremental_off) {
            environment.entry(cargo::INCREMENTAL.into()).or_insert("0".into());
        }
        session.iter().flat_map(|it| &it.hooks).for_each(|it| it.undo(environment));
        session.and_then(|it| it.wrapper_override).inspect(|it| it.undo(environment));
    }

    /// Makes a call the one that cargo would have made without the agent's changes to its variables.
    pub fn adapt(&self, call: &mut Call) {
        if self.hides_incremental_off {
            call.turn_incremental_off();
        }
        self.hooks.iter().for_each(|hooks| call.undo_hooks(hooks));
    }

    /// Tells this build from every other.
    pub fn build(&self) -> Digest {
        Digest::of_value("build", &(&self.agent, &self.journal))
    }

    /// A wrapper's session. It comes from cargo's own environment, because a repository's cargo
    /// configuration can put anything in the wrapper's. Under plain cargo, `join` is given the cargo home
    /// and the project, and may get the session from the user's agent.
    pub fn of_cargo(join: impl FnOnce(&Path, &Path) -> Option<Self>) -> Result<Self> {
        let environment = process::environment_of(Path::new(&format!("/proc/{}", parent_id())))?;
        if let Some(session) = environment.get(OsStr::new(VARIABLE)) {
            return Ok(serde_json::from_slice(session.as_bytes())?);
        }
        let cargo = CargoProcess::with_id(parent_id())?;
        let invocation @ Invocation { arguments, project, .. } = &cargo.invocation(&environment);
        // An editor's checks would hide the build that the user wants explained.
        let journal = (!arguments.is_for_a_tool()).then(|| Build::of(project, parent_id()));
        if let Some(session) =
            cargo::home(&environment, cargo.directory()).and_then(|home| join(&home, project))
        {
            let (id, flags) = (cargo.id(), invocation.flags(&environment));
            return Ok(Self {
                journal,
                cargo: Some(UnitsCargo { id, flags, environment }),
                ..session
            });
        }
        let settings = Settings::read(&environment, cargo.directory())?;
        let session = Self::new(&settings, &Repository::find(project)?, invocation);
        let log = environment.get(OsStr::new(logging::VARIABLE)).and_then(|it| it.to_str());
        Ok(Self { journal, log: log.filter(|it| !it.is_empty()).map(Into::into), ..session })
    }
}
