//! The user's own settings: variables first, then the user's configuration file. No repository has a say.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::{ffi::OsStr, fs::File};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::{Deserialize, de::DeserializeOwned};
use shippy_http::Connection;
use shippy_run::Environment;

const DEFAULT_MAX_SIZE: ByteSize = ByteSize::gib(20);
/// The largest settings or token file that is read.
const MOST_BYTES: u64 = 1 << 20;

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
    prime: Option<bool>,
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

pub struct Settings {
    pub store: PathBuf,
    pub max_size: ByteSize,
    pub cargo_home: PathBuf,
    pub server: Option<String>,
    /// Whether the token may go unencrypted to a host that is not this one.
    pub allow_plain_http: bool,
    /// Takes the place of the system's roots.
    pub ca_file: Option<PathBuf>,
    pub token: TokenSource,
    pub exec: Exec,
    pub prime: bool,
    pub verify: Verify,
    pub report: Option<PathBuf>,
    /// Where GitHub Actions collects Markdown for the job's page.
    pub job_summary: Option<PathBuf>,
}

pub enum TokenSource {
    Given(String),
    File(PathBuf),
    /// The file beside the user's configuration, which need not exist.
    Saved(PathBuf),
    None,
}

impl Settings {
    /// `None` if no box is configured.
    pub fn connection(&self) -> Result<Option<Connection>> {
        let Some(url) = &self.server else { return Ok(None) };
        let (token, ca_file) = (self.token.read()?, self.ca_file.clone());
        Connection::new(url, token.as_deref(), ca_file, self.allow_plain_http).map(Some)
    }

    pub fn of_this_process() -> Result<Self> {
        Self::read(&std::env::vars_os().collect(), &std::env::current_dir()?)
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
        let prime = match text("SHIPPY_PRIME").as_deref().map(str::trim) {
            None => file.prime.unwrap_or(true),
            Some("on") => true,
            Some("off") => false,
            Some(other) => bail!("SHIPPY_PRIME is {other:?}, which is neither on nor off"),
        };
        let verify = match text("SHIPPY_VERIFY").as_deref().map(str::trim) {
            None => file.verify.unwrap_or(Verify::Off),
            Some("off") => Verify::Off,
            Some("on") => Verify::On,
            Some("strict") => Verify::Strict,
            Some(other) => bail!("SHIPPY_VERIFY is {other:?}, which is not off, on or strict"),
        };
        let token = (text("SHIPPY_TOKEN").map(TokenSource::Given))
            .or(path("SHIPPY_TOKEN_FILE").map(TokenSource::File))
            .or(file.token.map(TokenSource::Given))
            .or(from_file(file.token_file).map(TokenSource::File))
            .or(folder.as_ref().map(|folder| TokenSource::Saved(folder.join("token"))));
        let store = path("SHIPPY_DIR").or(from_file(file.dir));
        Ok(Self {
            store: store
                .or_else(|| Some(in_home("XDG_CACHE_HOME", ".cache")?.join("shippy")))
                .context("the local store has no place: set SHIPPY_DIR or HOME")?,
            max_size: max_size.transpose()?.or(file.max_size).unwrap_or(DEFAULT_MAX_SIZE),
            cargo_home: path("CARGO_HOME")
                .or_else(|| Some(path("HOME").or_else(std::env::home_dir)?.join(".cargo")))
                .context("cargo's home is unknown: set CARGO_HOME or HOME")?,
            server: text("SHIPPY_SERVER")
                .or(file.server)
                .map(|url| url.trim().to_owned())
                .filter(|url| !url.is_empty()),
            allow_plain_http: file.allow_plain_http,
            ca_file: path("SHIPPY_CA_FILE").or(from_file(file.ca_file)),
            token: token.unwrap_or(TokenSource::None),
            exec,
            prime: prime && variable("CI").is_none(),
            verify,
            report: path("SHIPPY_REPORT"),
            job_summary: path("GITHUB_STEP_SUMMARY"),
        })
    }
}

impl TokenSource {
    pub fn read(&self) -> Result<Option<String>> {
        let token = match self {
            Self::Given(token) => Some(token.clone()),
            Self::File(path) => Some(
                read_text(path)?
                    .with_context(|| format!("the token file {path:?} does not exist"))?,
            ),
            Self::Saved(path) => read_text(path)?,
            Self::None => None,
        };
        Ok(token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned()))
    }
}

/// `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    ensure!(
        text.len() as u64 <= MOST_BYTES,
        "{} is larger than {}",
        path.display(),
        ByteSize(MOST_BYTES)
    );
    Ok(Some(text))
}

/// `None` if there is no such file. An error names the line and does not quote it: it may hold a token.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(text) = read_text(path)? else { return Ok(None) };
    toml::from_str(&text).map(Some).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        anyhow!(
            "{}, line {}: {}",
            path.display(),
            before.split(|&byte| byte == b'\n').count(),
            error
                .message()
                .replace("expected parsable string", r#"expected a size such as "8 GiB""#)
        )
    })
}
