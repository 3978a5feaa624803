//! `shippy-broker`: knows who everyone is.
//!
//! It holds the tokens file (principals, and the hashes of their tokens) and the control socket. It
//! believes the kernel about who a local caller is, and NSS about that uid's name. It believes
//! nothing in any message, the store's included: the store only passes on what a caller sent.
//!
//! | File | Job |
//! |---|---|
//! | `account` | who is on the control socket |
//! | `control` | that socket's connections and limits |
//! | `requests`, `refusal` | who may ask what there, and how a request fails |
//! | `principals`, `workers` | what the requests about those do |
//! | `callers` | the store's socket: who bears a token, and guests |
//! | `sign_in` | challenges and SSH signatures |
//! | `registry`, `token`, `pubkeys`, `text` | principals and the rules about them, with no I/O |
//! | `tokens_file` | keeping the registry on disk |
//! | `profile` | the files and system calls that it keeps |
//! | `store` | asking the store, and finishing deletions there |

mod account;
mod callers;
mod control;
mod principals;
pub mod profile;
mod pubkeys;
mod refusal;
mod registry;
mod requests;
mod sign_in;
mod store;
mod text;
mod token;
mod tokens_file;
mod workers;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shippy_daemon::{Accounts, Config, Daemon, PeerListener, Socket, Startup};
use shippy_wire::Listener;
use tokio::sync::Mutex;

use crate::sign_in::Challenges;
use crate::tokens_file::TokensFile;

/// What every task shares.
struct Broker {
    config: Config,
    accounts: Accounts,
    tokens: Arc<TokensFile>,
    challenges: Challenges,
    /// Held by guests and sign-ins, so that together they have one request waiting for the tokens file.
    sign_in_lock: Mutex<()>,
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
    let broker = Arc::new(Broker { config, accounts, tokens, challenges, sign_in_lock });

    tokio::spawn(callers::serve(store, broker.clone()));
    tokio::spawn(store::finish_deletions(broker.tokens.clone()));
    let terminated = shippy_daemon::termination()?;
    readiness.announce();
    control::serve(control, broker, terminated).await;
    Ok(())
}

/// The time since 1970.
fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
