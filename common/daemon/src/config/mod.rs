//! The box's configuration: one TOML file that every daemon reads.

mod ldap;
mod oidc;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use shippy_unit::ImageId;

pub use ldap::Ldap;
pub use oidc::{ClaimValue, OidcRule};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub access: Access,
    pub exec: Exec,
    pub limits: Limits,
    pub pools: BTreeMap<String, Pool>,
    pub worker: Worker,
    pub overflow: Option<Overflow>,
    pub tls: Option<Tls>,
    pub ldap: Option<Ldap>,
}

/// How far the workers in a pool are believed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    /// The principals whose runs its workers get, with `guests:` for all guests. By default, everyone.
    pub sees: Option<Vec<String>>,
    /// Whether one worker's run is published. If not, a second runner must agree.
    pub publishes_alone: bool,
    /// The share of its workers' runs that another runner repeats.
    pub audit_percent: Percent,
    /// A mismatch is settled by runners with higher trust. The box's own sandbox has the highest.
    pub trust: u8,
}

impl Pool {
    /// The pool that exists without being configured.
    pub const DEFAULT: &str = "default";
}

impl Default for Pool {
    fn default() -> Self {
        Self { sees: None, publishes_alone: true, audit_percent: Percent(5), trust: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
pub struct Percent(pub u8);

impl TryFrom<i64> for Percent {
    type Error = &'static str;

    fn try_from(number: i64) -> Result<Self, Self::Error> {
        let percent = u8::try_from(number).ok().filter(|it| *it <= 100);
        percent.map(Self).ok_or("expected a whole number from 0 to 100")
    }
}

/// The settings of a machine that runs recipes for a box.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Worker {
    /// The box's URL.
    pub url: Option<String>,
    pub token_file: Option<PathBuf>,
    /// CA certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Whether the token may go unencrypted to a host that is not this one.
    pub allow_plain_http: bool,
    /// The size of the cache of inputs that the worker keeps between runs.
    pub cache_bytes: ByteSize,
    /// Whether other machines have the same token. Each is then known by its host name.
    pub replicas: bool,
    /// How long runs may go on after SIGTERM, before they are given back.
    pub drain_seconds: Seconds,
}

impl Default for Worker {
    fn default() -> Self {
        let cache_bytes = ByteSize::gib(20);
        Self {
            url: None,
            token_file: None,
            ca_file: None,
            allow_plain_http: false,
            cache_bytes,
            replicas: false,
            drain_seconds: Seconds(20),
        }
    }
}

/// The S3-compatible storage that takes public blobs for which the disk has no room.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Overflow {
    pub endpoint: String,
    pub bucket: String,
    pub region: Option<String>,
    /// Begins every object's name.
    #[serde(default)]
    pub prefix: String,
    /// TOML, with `access_key_id` and `secret_access_key`.
    pub credentials_file: PathBuf,
    /// Whether blobs may go unencrypted to a host that is not this one.
    #[serde(default)]
    pub allow_plain_http: bool,
}

/// The frontend's certificate. Without one, the frontend speaks plain HTTP.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificate and then its chain, in PEM.
    pub certificate: PathBuf,
    /// The private key, in PEM.
    pub key: PathBuf,
}

/// Who may use the box.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// The group whose members administer the box, besides root.
    pub admin_group: String,
    /// If set, only this group's members and administrators may use the control socket.
    pub user_group: Option<String>,
    /// Whether a request without a token may read public results.
    pub anonymous_reads: bool,
    /// Whether a caller without a token may obtain a short-lived guest principal.
    pub guests: bool,
    /// How long a guest lasts.
    pub guest_seconds: Seconds,
    /// How many guests there can be at once.
    pub max_guests: usize,
    /// Each URL by which clients reach this box. A sign-in made out to any other is refused.
    pub urls: Vec<String>,
    /// How long the token from an SSH sign-in lasts.
    pub sign_in_seconds: Seconds,
    /// The principals whose tokens may read the metrics over HTTP.
    pub metrics_readers: Vec<String>,
    /// How long the token from a job's sign-in lasts.
    pub oidc_seconds: Seconds,
    /// Which jobs may sign in, and as whom. The first rule that matches decides.
    pub oidc: Vec<OidcRule>,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            admin_group: "shippy-admin".to_owned(),
            user_group: None,
            anonymous_reads: false,
            guests: false,
            guest_seconds: Seconds(2 * 60 * 60),
            max_guests: 1000,
            urls: Vec::new(),
            sign_in_seconds: Seconds(30 * 24 * 60 * 60),
            metrics_readers: Vec::new(),
            oidc_seconds: Seconds(2 * 60 * 60),
            oidc: Vec::new(),
        }
    }
}

/// Where and how many recipes run.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    /// Whether this machine runs client code at all.
    pub local: bool,
    /// How many runs this machine has under way at once. The default is one for each core.
    pub slots: NonZero<usize>,
    /// How long a worker may stay silent before it loses a run.
    pub lease_seconds: Seconds,
    /// The system image that runs must have, if it is not this machine's.
    pub image: Option<ImageId>,
}

impl Default for Exec {
    fn default() -> Self {
        Self {
            local: true,
            slots: std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN),
            lease_seconds: Seconds(15),
            image: None,
        }
    }
}

/// Upper limits. A size is a number of bytes, or text such as `"8 GiB"`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The size of one uploaded blob.
    pub blob_bytes: ByteSize,
    /// The size of the store. Past it, what was used least recently goes.
    pub store_bytes: ByteSize,
    /// What object storage holds, if there is any.
    pub overflow_bytes: ByteSize,
    /// An untrusted principal's share of the store, unless an administrator set another.
    pub share_bytes: ByteSize,
    /// How long the store keeps what nobody uses.
    pub unused_seconds: Seconds,
    /// The `/v1/exec` requests of one share that are running or waiting.
    pub exec_requests: NonZero<u32>,
    /// The memory of one run.
    pub run_memory_bytes: ByteSize,
    /// What one run may write.
    pub run_write_bytes: ByteSize,
    /// The elapsed time of one run.
    pub run_seconds: Seconds,
    /// The processor time of one run.
    pub run_cpu_seconds: Seconds,
    /// The processes and threads of one run.
    pub run_processes: u64,
    /// The open descriptors of each process of a run.
    pub run_descriptors: u64,
    /// How long a caller on the control socket may stay silent, or leave an answer unread.
    pub control_idle_seconds: Seconds,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            blob_bytes: ByteSize::gib(4),
            store_bytes: ByteSize::gib(100),
            overflow_bytes: ByteSize::tib(1),
            share_bytes: ByteSize::gib(10),
            unused_seconds: Seconds(14 * 24 * 60 * 60),
            exec_requests: const { NonZero::new(32).unwrap() },
            run_memory_bytes: ByteSize::gib(8),
            run_write_bytes: ByteSize::gib(4),
            run_seconds: Seconds(30 * 60),
            run_cpu_seconds: Seconds(60 * 60),
            run_processes: 512,
            run_descriptors: 4096,
            control_idle_seconds: Seconds(5 * 60),
        }
    }
}

/// A time: a number of seconds, or text such as `"30m"` or `"2 hours"`. It is never zero.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Seconds(u32);

impl Seconds {
    pub fn get(self) -> u32 {
        self.0
    }
}

impl From<Seconds> for Duration {
    fn from(Seconds(seconds): Seconds) -> Self {
        Self::from_secs(seconds.into())
    }
}

impl TryFrom<toml::Value> for Seconds {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let written = |text: &str| humantime::parse_duration(text).ok()?.as_secs().try_into().ok();
        let seconds = value.as_integer().or_else(|| written(value.as_str()?));
        let seconds = seconds.and_then(|it| u32::try_from(it).ok()).filter(|it| *it > 0);
        seconds
            .map(Self)
            .ok_or(r#"expected a time of a second or more, such as 90 or "30 minutes""#)
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&Self::read(path)?, path)
    }

    /// The text of the file at `path`.
    pub fn read(path: &Path) -> anyhow::Result<String> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "{} is over {MAX_FILE_BYTES} bytes",
            path.display()
        );
        Ok(text)
    }

    /// `origin` names the file in errors, and relative paths start from its folder.
    pub fn parse(text: &str, origin: &Path) -> anyhow::Result<Self> {
        let mut config: Self = toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = before.split(|&byte| byte == b'\n').count();
            let message = nearest_key(error.message()).unwrap_or_else(|| {
                error
                    .message()
                    .replace("expected parsable string", r#"expected a size such as "8 GiB""#)
            });
            anyhow!("{}, line {line}: {message}", origin.display())
        })?;
        let tls = config.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        let credentials = config.overflow.iter_mut().map(|it| &mut it.credentials_file);
        let Worker { token_file, ca_file, .. } = &mut config.worker;
        let ldap = config.ldap.iter_mut().flat_map(|it| [&mut it.password_file, &mut it.ca_file]);
        for path in tls.chain(credentials).chain(token_file).chain(ca_file).chain(ldap.flatten()) {
            *path = origin.with_file_name("").join(&path);
        }
        ensure!(
            config.exec.image.is_none() || !config.exec.local,
            "{}: exec.image needs exec.local = false, since this machine's runs have its own image",
            origin.display()
        );
        let checked = oidc::check(&config.access.oidc);
        let checked = checked.and_then(|()| config.ldap.as_ref().map_or(Ok(()), Ldap::check));
        checked.with_context(|| origin.display().to_string())?;
        Ok(config)
    }

    pub fn pool(&self, name: &str) -> Option<Pool> {
        self.pools.get(name).cloned().or_else(|| (name == Pool::DEFAULT).then(Pool::default))
    }
}

/// A URL's scheme and its host in lower case. `None` unless it is plainly `SCHEME://HOST[:PORT][/PATH]`, which
/// every parser reads alike.
fn scheme_and_host(url: &str) -> Option<(&str, String)> {
    let (scheme, rest) = url.split_once("://")?;
    let authority = rest.split('/').next()?;
    let host = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = host.map_or(authority, |(host, _)| host);
    let is_name = host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
    let address = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let is_plain = url.chars().all(|it| it.is_ascii_graphic() && !"@?#\\".contains(it))
        && !host.is_empty()
        && (is_name || address.is_some_and(|it| it.parse::<std::net::Ipv6Addr>().is_ok()));
    is_plain.then(|| (scheme, address.unwrap_or(host).to_ascii_lowercase()))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|it: std::net::IpAddr| it.is_loopback())
}

/// Rewrites serde's error for an unknown key, in which the valid ones follow it in backticks.
fn nearest_key(message: &str) -> Option<String> {
    let (unknown, valid) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    let valid = valid.split('`').skip(1).step_by(2);
    let similarity = |key: &str| strsim::jaro_winkler(unknown, key);
    let nearest = valid.max_by(|one, other| similarity(one).total_cmp(&similarity(other)))?;
    Some(format!("unknown key `{unknown}`; the nearest valid key here is `{nearest}`"))
}
