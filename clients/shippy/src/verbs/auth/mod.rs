//! `shippy auth`: obtains a token from the box, by proving an SSH key or a CI job's identity, or as a guest.
//!
//! `ssh-keygen` makes the signature, so passphrases, ssh-agent and security keys work as they do for
//! ssh, and no private key is ever in this process.

mod job;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shippy_api::sign_in::{self, Challenge, IssuedToken, OidcProof, SshProof};
use shippy_http::{Connection, StatusCode, status_of};

use crate::output::say;
use crate::settings::Settings;
use crate::token::{self, Receipt, TokenFile};

/// How long a sign-in waits for a box that is busy.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The key files in `~/.ssh` that are tried after the keys in ssh-agent.
const USUAL_KEYS: [&str; 5] = ["id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk"];

/// Sign in to the box named by SHIPPY_SERVER, and save the token for later builds.
///
/// The principal must list your public key: see `shippyctl change --pubkeys`.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("temporary").args(["guest", "oidc"]))]
pub struct Arguments {
    /// Who to sign in as [default: your account's name]
    principal: Option<String>,
    /// A private key, or the public key of one in ssh-agent [default: each key in ssh-agent, then
    /// ~/.ssh/id_*]
    #[arg(long, short = 'i', value_name = "FILE")]
    key: Option<PathBuf>,
    /// Become a short-lived guest, if the box admits them; needs no key
    #[arg(long, conflicts_with_all = ["principal", "key"])]
    guest: bool,
    /// Sign in as this CI job, with the token in SHIPPY_OIDC_TOKEN or else one from GitHub Actions
    #[arg(long, conflicts_with_all = ["principal", "key", "guest"])]
    oidc: bool,
    /// The audience to ask GitHub for [default: the box's URL]
    #[arg(long, requires = "oidc")]
    audience: Option<String>,
    /// Print the token instead of saving it
    #[arg(long)]
    print: bool,
    /// Let a guest's or a job's token take the place of a personal one
    #[arg(long, requires = "temporary", conflicts_with = "print")]
    replace: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let settings = Settings::of_this_process()?;
    let file = (!arguments.print).then(|| token_file(&settings)).transpose()?;
    let client = SignInClient::open(&settings)?;
    let old = file.map_or(SavedToken::Nothing, SavedToken::in_file);
    let is_temporary = arguments.guest || arguments.oidc;
    if let Some((file, saved)) = file.zip(old.personal()).filter(|_| is_temporary) {
        ensure!(
            arguments.replace,
            "{} holds {saved}, and a {}'s would take its place: use --print, or --replace",
            file.0.display(),
            if arguments.guest { "guest" } else { "job" }
        );
    }
    let issued: IssuedToken = match arguments.guest {
        true => client.post(sign_in::GUEST_PATH, &())?,
        false if arguments.oidc => {
            let audience = arguments.audience.as_deref().unwrap_or(client.connection.url());
            let token = client.runtime.block_on(job::identity(audience))?;
            client.post(sign_in::OIDC_PATH, &OidcProof { token })?
        }
        false => client.sign_in(&arguments.principal.map_or_else(own_name, Ok)?, arguments.key)?,
    };

    let token = issued.token.reveal();
    let is_plain = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_plain, "the box sent something that is not a token");
    let Some(file) = file else { return Ok(writeln!(std::io::stdout(), "{token}")?) };
    let receipt = Receipt {
        token: token::digest(token),
        server: client.connection.url().into(),
        principal: issued.principal.clone(),
        is_guest: arguments.guest,
        is_a_jobs: arguments.oidc,
        expires: issued.expires,
    };
    let saved = file.save(token, receipt);
    saved.with_context(|| format!("cannot save the token in {}", file.0.display()))?;
    let until = super::timestamp(system_time(issued.expires));
    let (principal, file) = (issued.principal, file.0.display());
    say(format_args!("signed in as {principal} until {until}; the token is in {file}"));
    match old {
        SavedToken::Known(old) if old.is_guest || old.is_a_jobs => {}
        SavedToken::Known(old)
            if old.principal == principal && client.connection.address().is(&old.server) => {}
        SavedToken::Known(old) => say(format_args!("it takes the place of {}", describe(&old))),
        SavedToken::Unknown => say("it takes the place of the token that was there"),
        SavedToken::Nothing => {}
    }
    Ok(())
}

fn token_file(settings: &Settings) -> Result<TokenFile<'_>> {
    let source = settings.token.as_ref();
    let file = source.context("the token has no place: set HOME or SHIPPY_TOKEN_FILE")?.file();
    let file = file.context(
        "SHIPPY_TOKEN, or `token` in your configuration, would hide a saved token: remove it, or use \
         --print",
    )?;
    ensure!(
        !shippy_wire::tokens::is_in(file.0),
        "SHIPPY_TOKEN_FILE, or `token_file` in your configuration, holds a token and not a file's name"
    );
    Ok(file)
}

fn system_time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(u64::from(u32::MAX)))
}

fn describe(receipt: &Receipt) -> String {
    format!("the token of {} at {}", receipt.principal, receipt.server)
}

/// What the token file holds before a sign-in.
enum SavedToken {
    Nothing,
    Known(Receipt),
    /// Something without a receipt, or that cannot be read.
    Unknown,
}

impl SavedToken {
    fn in_file(file: TokenFile) -> Self {
        // Opening a pipe could wait for ever. Saving refuses one.
        match file.0.is_file().then(|| file.read()) {
            None | Some(Ok(None)) => Self::Nothing,
            Some(token) => {
                let receipt = token.ok().flatten().and_then(|token| file.receipt(&token).ok()?);
                receipt.map_or(Self::Unknown, Self::Known)
            }
        }
    }

    /// Describes the saved token, if it may be a personal token that still works.
    fn personal(&self) -> Option<String> {
        match self {
            Self::Nothing => None,
            Self::Known(old) => {
                (!old.is_guest && !old.is_a_jobs && system_time(old.expires) > SystemTime::now())
                    .then(|| describe(old))
            }
            Self::Unknown => Some("a token that may be a personal one".into()),
        }
    }
}

fn own_name() -> Result<String> {
    let account = nix::unistd::User::from_uid(nix::unistd::getuid())?;
    Ok(account.context("your uid has no name: say which principal to sign in as")?.name)
}

/// The box's routes that need no token.
struct SignInClient {
    runtime: tokio::runtime::Runtime,
    connection: Connection,
}

impl SignInClient {
    fn open(settings: &Settings) -> Result<Self> {
        let connection = settings.connection_with(None)?;
        let connection =
            connection.context("no box is configured: set SHIPPY_SERVER to its URL")?;
        ensure!(
            settings.allow_plain_http || connection.address().is_private(),
            "the token would come unencrypted from {}; set allow_plain_http in your own \
             configuration if that is safe",
            connection.url()
        );
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { runtime, connection })
    }

    fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        let ask = async { self.connection.post(route, body, REQUEST_TIMEOUT).await?.json().await };
        let _limit = self.connection.progress().limit_pauses(MAX_PAUSE);
        let parsed = self.runtime.block_on(ask);
        parsed.with_context(|| format!("cannot sign in at {}", self.connection))
    }

    /// Tries each key until the box takes one.
    fn sign_in(&self, principal: &str, key: Option<PathBuf>) -> Result<IssuedToken> {
        let folder = tempfile::tempdir()?;
        let keys = key.map_or_else(|| find_keys(folder.path()), |key| Ok(vec![key]))?;
        let mut failures = Vec::new();
        for key in keys {
            let Challenge { challenge } = self.post(sign_in::CHALLENGE_PATH, &())?;
            // The box must not be able to add lines to what is signed.
            ensure!(!challenge.contains(char::is_control), "the box's challenge is not plain text");
            let (principal, url) = (principal.to_owned(), self.connection.url().to_owned());
            let failure = match sign(&key, &sign_in::statement(&principal, &url, &challenge)) {
                Ok(signature) => {
                    let proof = SshProof { principal, url, challenge, signature };
                    match self.post(sign_in::SSH_PATH, &proof) {
                        Err(error) if status_of(&error) == Some(StatusCode::UNAUTHORIZED) => error,
                        outcome => return outcome,
                    }
                }
                Err(error) => error,
            };
            failures.push(failure);
        }
        let last = failures.pop();
        failures.iter().for_each(|failure| say(format_args!("{failure:#}")));
        Err(last.context("there is no key in ssh-agent or ~/.ssh: name one with --key")?)
    }
}

/// Files that `ssh-keygen` can sign with. Those that stand for ssh-agent's keys are put in `folder`.
fn find_keys(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = Command::new("ssh-add").arg("-L").output().ok().filter(|run| run.status.success());
    let listed =
        String::from_utf8_lossy(&listed.map(|run| run.stdout).unwrap_or_default()).into_owned();
    let mut keys = Vec::new();
    for (number, line) in listed.lines().enumerate() {
        let path = folder.join(format!("agent-key-{number}.pub"));
        std::fs::write(&path, format!("{line}\n"))?;
        keys.push(path);
    }
    let ssh = std::env::home_dir().map(|home| home.join(".ssh"));
    let usual = ssh.iter().flat_map(|ssh| USUAL_KEYS.map(|name| ssh.join(name)));
    keys.extend(usual.filter(|path| path.exists()));
    Ok(keys)
}

/// Signs through files, because `ssh-keygen` asks for a passphrase on the terminal only if that is its
/// standard input.
fn sign(key: &Path, statement: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let message = folder.path().join("statement");
    std::fs::write(&message, statement)?;
    let status = Command::new("ssh-keygen")
        .args(["-q", "-Y", "sign", "-n", sign_in::NAMESPACE, "-f"])
        .args([key, &message])
        .stdout(std::io::stderr())
        .status()
        .context("cannot run ssh-keygen, which comes with the OpenSSH client")?;
    ensure!(status.success(), "ssh-keygen cannot sign with {}", key.display());
    Ok(std::fs::read_to_string(message.with_extension("sig"))?)
}
