//! What every wrapper in a build needs to know.

use std::ffi::{OsStr, OsString};
use std::os::unix::{ffi::OsStrExt, process::parent_id};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_unit::Digest;

use crate::{cargo, history::Build, process, repository::Repository, settings::Settings};
use crate::{git::Git, vendor::VendorFolders};

/// The agent puts the session in this variable of cargo's.
pub const VARIABLE: &str = "SHIPPY_SESSION";

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub store: PathBuf,
    pub max_bytes: u64,
    pub cargo_home: PathBuf,
    /// The packages that opt out.
    pub uncached: Vec<String>,
    pub vendor_folders: VendorFolders,
    pub git: Git,
    /// The abstract name of the agent's socket.
    pub agent: Option<String>,
    pub has_box: bool,
    /// Whether a primer follows this build.
    pub prime: bool,
    /// The project's folder, if misses run on the box.
    pub exec: Option<PathBuf>,
    /// Whether each hit is run again.
    pub verify: bool,
    /// Under plain cargo, the build whose journal the wrappers write.
    #[serde(skip)]
    pub journal: Option<Build>,
}

impl Session {
    /// For cargo, when it is started in `directory` with these arguments.
    pub fn new(
        settings: &Settings,
        repository: &Repository,
        arguments: &[OsString],
        directory: &Path,
    ) -> Self {
        Self {
            store: settings.store.clone(),
            max_bytes: settings.max_size.0,
            cargo_home: settings.cargo_home.clone(),
            uncached: repository.uncached.clone(),
            vendor_folders: VendorFolders::of(arguments, directory, &settings.cargo_home),
            git: settings.git.clone(),
            agent: None,
            has_box: false,
            prime: false,
            exec: None,
            verify: false,
            journal: None,
        }
    }

    /// Tells this build from every other.
    pub fn build(&self) -> Digest {
        Digest::of_value("build", &(&self.agent, &self.journal))
    }

    /// A wrapper's session. It comes from cargo's own environment, because a repository's cargo
    /// configuration can put anything in the wrapper's.
    pub fn of_cargo() -> Result<Self> {
        let cargo = PathBuf::from(format!("/proc/{}", parent_id()));
        let environment = process::environment_of(&cargo)?;
        if let Some(session) = environment.get(OsStr::new(VARIABLE)) {
            return Ok(serde_json::from_slice(session.as_bytes())?);
        }
        let directory = cargo.join("cwd").read_link()?;
        let arguments = process::strings_in(&cargo.join("cmdline"))?;
        let project = cargo::project_folder(&arguments, &directory);
        let settings = Settings::read(&environment, &directory)?;
        let session = Self::new(&settings, &Repository::find(&project)?, &arguments, &directory);
        // An editor's checks would hide the build that the user wants explained.
        let journal = (!cargo::is_for_a_tool(&arguments)).then(|| Build::of(&project, parent_id()));
        Ok(Self { journal, ..session })
    }
}
