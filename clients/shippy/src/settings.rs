//! The user's own settings: variables first, then the user's configuration file. No repository has a say.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use shippy_http::{Address, Connection};
use shippy_inputs::Environment;
use shippy_unit::variables;
use shippy_wire::tokens;

use crate::shares::{Share, Shares};
use crate::token::{Found, Source};
use crate::{config_file::read_toml, git::Git};

pub const REQUIRE_BOX: &str = "SHIPPY_REQUIRE_BOX";
const DEFAULT_MAX_SIZE: ByteSize = ByteSize::gib(20);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct UserFile {
    dir: Option<PathBuf>,
    max_size: Option<ByteSize>,
    server: Option<String>,
    token: Option<String>,
    token_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    #[serde(default)]
    allow_plain_http: bool,
    exec: Option<Exec>,
    fetch: Option<Fetch>,
    prime: Option<bool>,
    require_box: Option<bool>,
    upload: Option<Upload>,
    verify: Option<Verify>,
}

/// Whether each hit is run again and compared.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verify {
    Off,
    On,
    /// A difference fails the build.
    Strict,
}

/// Whether a miss runs on the box.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exec {
    Off,
    Always,
}

/// Which of a hit's files are restored.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fetch {
    All,
    Needed,
}

/// Which units go to the box. The strictest is the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Upload {
    All,
    /// Only those of the public registry's packages.
    Dependencies,
    None,
}

impl Upload {
    pub const VARIABLE: &str = "SHIPPY_UPLOAD";

    /// `None` if the variable is not set.
    pub fn in_environment(environment: &Environment) -> Result<Option<Self>> {
        let text = environment.get(OsStr::new(Self::VARIABLE)).map(|it| it.to_string_lossy());
        Ok(Some(match text.as_deref().unwrap_or_default().trim() {
            "" => return Ok(None),
            "all" => Self::All,
            "dependencies" => Self::Dependencies,
            "none" => Self::None,
            other => bail!("SHIPPY_UPLOAD is {other:?}, which is not all, dependencies or none"),
        }))
    }
}

pub struct Settings {
    /// Where the user's configuration is.
    pub folder: Option<PathBuf>,
    /// The shared folder that the box and the token were saved for, if they come from there.
    pub share: Option<PathBuf>,
    pub store: PathBuf,
    pub max_size: ByteSize,
    pub cargo_home: PathBuf,
    pub server: Option<String>,
    /// Whether the token may go unencrypted to a host that is not this one.
    pub allow_plain_http: bool,
    /// Replaces the system's root certificates.
    pub ca_file: Option<PathBuf>,
    pub token: Option<Source>,
    /// `server` in the user's file, even if a variable overrides it.
    pub configured_server: Option<String>,
    /// The variables that shippy was started with, which name the proxy.
    pub environment: Environment,
    pub git: Git,
    pub exec: Exec,
    pub fetch: Fetch,
    pub prime: bool,
    /// Whether a build fails, once it is over, if it could not use the box.
    pub require_box: bool,
    /// Whether tests are cached. `None` leaves that to the repository.
    pub caches_tests: Option<bool>,
    pub upload: Upload,
    pub verify: Verify,
    pub report: Option<PathBuf>,
    /// Where GitHub Actions collects Markdown for the job's page.
    pub job_summary: Option<PathBuf>,
}

impl Settings {
    /// The token for the configured box. A malformed address gets none.
    pub fn find_token(&self) -> Result<Found> {
        let address = self.server.as_ref().and_then(|url| url.parse::<Address>().ok());
        self.token.as_ref().zip(address).map_or(Ok(Found::Nothing), |(source, address)| {
            source.token_for(&address, self.configured_server.as_deref())
        })
    }

    /// `None` if no box is configured. `warn` is called if a token is withheld from this box.
    pub fn connection(&self, warn: impl FnOnce(String)) -> Result<Option<Connection>> {
        let token = match self.find_token()? {
            Found::Token(token) => Some(token),
            Found::Withheld(why) => {
                warn(why);
                None
            }
            Found::Nothing => None,
        };
        self.connection_with(token.as_deref())
    }

    pub fn connection_with(&self, token: Option<&str>) -> Result<Option<Connection>> {
        let Some(url) = &self.server else { return Ok(None) };
        let configured = crate::cargo::users_proxy(&self.environment, &self.cargo_home)?;
        let variable =
            |name: &str| Some(self.environment.get(OsStr::new(name))?.to_string_lossy().into());
        Connection::new(url, token, self.ca_file.clone(), self.allow_plain_http)?
            .with_proxy(configured, variable)
            .map(Some)
    }

    pub fn of_this_process() -> Result<Self> {
        Self::read(&std::env::vars_os().collect(), &std::env::current_dir()?)
    }

    /// Like [`Self::of_this_process`], with what is saved for a shared folder around the working directory.
    pub fn here() -> Result<Self> {
        let directory = std::env::current_dir()?;
        Self::read_for(&directory, &std::env::vars_os().collect(), &directory)
    }

    /// If nothing else names a box, a shared folder around `project` does, and fills in unset variables.
    /// Its limit on uploads holds with any box.
    pub fn read_for(project: &Path, environment: &Environment, directory: &Path) -> Result<Self> {
        let own = Self::read(environment, directory)?;
        let Some(share) = Shares::read(&own.cargo_home)?.find(project)? else { return Ok(own) };
        if own.server.is_some() {
            let chosen = Upload::in_environment(environment)?
                .or(Upload::in_environment(&share.environment())?);
            return Ok(Self { upload: chosen.unwrap_or(own.upload), ..own });
        }
        let mut merged = share.environment();
        merged.retain(|name, _| name.to_str().is_some_and(variables::is_shippy_setting));
        // A token for some other box must not go to the share's.
        let given = environment.iter().filter(|(name, value)| {
            !value.is_empty() && !name.as_encoded_bytes().starts_with(b"SHIPPY_TOKEN")
        });
        merged.extend(given.map(|(name, value)| (name.clone(), value.clone())));
        Self::of_share(&share, &merged, directory)
    }

    /// `environment` has the share's variables. No token but the share's own goes to its box.
    pub fn of_share(share: &Share, environment: &Environment, directory: &Path) -> Result<Self> {
        let token = share.variables.get("SHIPPY_TOKEN").cloned().map(Source::Variable);
        Ok(Self { share: Some(share.folder.clone()), token, ..Self::read(environment, directory)? })
    }

    /// Relative paths in variables start from `directory`, and those in the file from its own folder.
    pub fn read(environment: &Environment, directory: &Path) -> Result<Self> {
        let variable =
            |name: &str| environment.get(OsStr::new(name)).filter(|value| !value.is_empty());
        let path = |name: &str| variable(name).map(|value| directory.join(value));
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let in_home =
            |name: &str, usual: &str| path(name).or_else(|| Some(path("HOME")?.join(usual)));

        let folder = in_home("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("shippy"));
        let file: UserFile = match &folder {
            Some(folder) => read_toml(&folder.join("config.toml"))?.unwrap_or_default(),
            None => UserFile::default(),
        };
        let from_file = |given: Option<PathBuf>| {
            let given = given?;
            let below_home =
                given.strip_prefix("~").ok().and_then(|rest| Some(path("HOME")?.join(rest)));
            below_home.or_else(|| Some(folder.as_ref()?.join(given)))
        };
        let max_size = text("SHIPPY_MAX_SIZE").map(|size| {
            size.trim().parse().map_err(|_| {
                anyhow!("SHIPPY_MAX_SIZE is {size:?}, which is not a size such as \"20 GiB\"")
            })
        });
        let exec = match text("SHIPPY_EXEC").as_deref().map(str::trim) {
            None => file.exec.unwrap_or(Exec::Off),
            Some("off") => Exec::Off,
            Some("always") => Exec::Always,
            Some(other) => bail!("SHIPPY_EXEC is {other:?}, which is neither off nor always"),
        };
        let fetch = match text("SHIPPY_FETCH").as_deref().map(str::trim) {
            None => file.fetch.unwrap_or(Fetch::All),
            Some("all") => Fetch::All,
            Some("needed") => Fetch::Needed,
            Some(other) => bail!("SHIPPY_FETCH is {other:?}, which is neither all nor needed"),
        };
        let caches_tests = match text("SHIPPY_TESTS").as_deref().map(str::trim) {
            None => None,
            Some("cached") => Some(true),
            Some("run") => Some(false),
            Some(other) => bail!("SHIPPY_TESTS is {other:?}, which is neither cached nor run"),
        };
        let switch = |name: &str| match text(name).as_deref().map(str::trim) {
            None => Ok(None),
            Some("on") => Ok(Some(true)),
            Some("off") => Ok(Some(false)),
            Some(other) => bail!("{name} is {other:?}, which is neither on nor off"),
        };
        let prime = switch("SHIPPY_PRIME")?.or(file.prime).unwrap_or(true);
        let require_box = switch(REQUIRE_BOX)?.or(file.require_box).unwrap_or(false);
        let upload = Upload::in_environment(environment)?.or(file.upload).unwrap_or(Upload::All);
        let verify = match text("SHIPPY_VERIFY").as_deref().map(str::trim) {
            None => file.verify.unwrap_or(Verify::Off),
            Some("off") => Verify::Off,
            Some("on") => Verify::On,
            Some("strict") => Verify::Strict,
            Some(other) => bail!("SHIPPY_VERIFY is {other:?}, which is not off, on or strict"),
        };
        let token = (text("SHIPPY_TOKEN").map(Source::Variable))
            .or(path("SHIPPY_TOKEN_FILE").map(Source::VariableFile))
            .or(file.token.map(Source::Key))
            .or(from_file(file.token_file).map(Source::KeyFile))
            .or(folder.as_ref().map(|folder| Source::DefaultFile(folder.join("token"))));
        let (store, report) = (path("SHIPPY_DIR").or(from_file(file.dir)), path("SHIPPY_REPORT"));
        // Either would make a file with the token for its name.
        for (setting, path) in [("SHIPPY_DIR, or dir,", &store), ("SHIPPY_REPORT", &report)] {
            ensure!(!path.iter().any(tokens::is_in), "{setting} holds a token and not a path");
        }
        let url = |url: String| Some(url.trim().to_owned()).filter(|url| !url.is_empty());
        Ok(Self {
            store: store
                .or_else(|| Some(in_home("XDG_CACHE_HOME", ".cache")?.join("shippy")))
                .context("the local store has no place: set SHIPPY_DIR or HOME")?,
            max_size: max_size.transpose()?.or(file.max_size).unwrap_or(DEFAULT_MAX_SIZE),
            cargo_home: crate::cargo::home(environment, directory)
                .context("cargo's home is unknown: set CARGO_HOME or HOME")?,
            server: text("SHIPPY_SERVER").or(file.server.clone()).and_then(url),
            configured_server: file.server.and_then(url),
            allow_plain_http: file.allow_plain_http,
            ca_file: path("SHIPPY_CA_FILE").or(from_file(file.ca_file)),
            token,
            environment: environment.clone(),
            git: Git::of_user(environment),
            exec,
            fetch,
            prime: prime && variable("CI").is_none(),
            require_box,
            caches_tests,
            upload,
            verify,
            report,
            job_summary: path("GITHUB_STEP_SUMMARY"),
            folder,
            share: None,
        })
    }
}
