//! `shippy-broker`: knows who everyone is.
//!
//! It holds the tokens file (principals, and the hashes of their tokens) and the control socket. It
//! believes the kernel about who a local caller is, and NSS about that uid's name. It believes
//! nothing in any message, the store's included: the store only passes on what a caller sent. It
//! believes `shippy-signin` about who signed, and `shippy-directory` about people's keys.
//!
//! | File | Job |
//! |---|---|
//! | `account` | who is on the control socket |
//! | `control` | that socket's connections and limits |
//! | `requests`, `refusal` | who may ask what there, and how a request fails |
//! | `principals`, `workers` | what the requests about those do |
//! | `callers` | the store's socket: who bears a token, and guests |
//! | `ssh`, `oidc` | who a signature, or a job's identity, signs in as |
//! | `signin`, `directory` | asking the daemons that parse those, and that speak LDAP |
//! | `registry`, `token` | principals and the rules about them, with no I/O |
//! | `tokens_file` | keeping the registry on disk |
//! | `profile` | the files and system calls that it keeps |
//! | `store` | asking the store, and finishing deletions there |

mod account;
mod callers;
mod control;
mod directory;
mod oidc;
mod principals;
pub mod profile;
mod refusal;
mod registry;
mod requests;
mod signin;
mod ssh;
mod store;
mod token;
mod tokens_file;
mod workers;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shippy_daemon::logging::RateLimited;
use shippy_daemon::{Accounts, Config, Daemon, PeerListener, Socket, Startup};
use shippy_wire::Listener;
use tokio::sync::{Mutex, Semaphore};

use crate::ssh::Challenges;
use crate::tokens_file::TokensFile;

/// The sign-ins of each kind that are checked at once.
const MAX_SIGN_INS: usize = 32;
/// How often tokens' times of last use are saved.
const USES_INTERVAL: Duration = Duration::from_secs(10 * 60);

static SIGN_INS: RateLimited = RateLimited::new();

/// What every task shares.
struct Broker {
    config: Config,
    accounts: Accounts,
    tokens: Arc<TokensFile>,
    challenges: Challenges,
    /// Held by guests and sign-ins, so that together they have one request waiting for the tokens file.
    sign_in_lock: Mutex<()>,
    ssh_sign_ins: Semaphore,
    job_sign_ins: Semaphore,
}

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Broker, |startup| {
        shippy_daemon::raise_descriptor_limit()?;
        profile::confinement().apply()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(serve(startup));
        // Connections that outlasted shutdown still use the runtime, and end with the process.
        std::mem::forget(runtime);
        outcome
    })
}

async fn serve(startup: Startup) -> anyhow::Result<()> {
    let Startup { config, accounts, mut sockets, readiness } = startup;
    let control = Listener::from_fd(sockets.take(Socket::Control)?)?;
    let store = PeerListener::new(sockets.take(Socket::Broker)?, accounts.uid(Daemon::Store)?)?;
    let tokens = Arc::new(TokensFile::open()?);
    let (challenges, sign_in_lock) = (Challenges::new()?, Mutex::default());
    let [ssh_sign_ins, job_sign_ins] = [MAX_SIGN_INS; 2].map(Semaphore::new);
    let broker = Arc::new(Broker {
        config,
        accounts,
        tokens: tokens.clone(),
        challenges,
        sign_in_lock,
        ssh_sign_ins,
        job_sign_ins,
    });
    oidc::apply_rules(&broker).await.map_err(|refusal| anyhow::anyhow!(refusal.msg))?;

    tokio::spawn(directory::follow_forever(broker.clone()));
    tokio::spawn(callers::serve(store, broker.clone()));
    tokio::spawn(store::finish_deletions(broker.tokens.clone()));
    let terminated = shippy_daemon::termination()?;
    readiness.announce();
    let saving_uses = async {
        loop {
            tokio::time::sleep(USES_INTERVAL).await;
            tokens.save_uses().await;
        }
    };
    tokio::select! {
        () = control::serve(control, broker, terminated) => tokens.save_uses().await,
        () = saving_uses => {}
    }
    Ok(())
}

/// The time since 1970.
fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
