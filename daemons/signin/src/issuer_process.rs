//! Starting each issuer's process, and asking it about a token.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::process::exit;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::{ForkResult, fork};
use shippy_api::Token;
use shippy_wire::{Channel, blocking};
use tokio::sync::{OnceCell, Semaphore};

use crate::issuer::{Issuer, Verdict};
use crate::{Issuers, profile};

/// An issuer that does not answer holds no more of the broker's sign-ins than this, and the rest only briefly.
const MAX_CHECKS: usize = 8;
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

/// A request is a token, and comes with a socket for its [`Verdict`].
pub struct IssuerProcess {
    socket: blocking::Channel,
    /// The same socket, once there is a runtime.
    channel: OnceCell<Channel>,
    turns: Semaphore,
}

/// No child keeps `ours`, or the way to another child. The caller must not have started a thread.
pub fn start_all<T>(urls: BTreeSet<&str>, ours: T) -> Result<(T, Issuers)> {
    let mut started = Issuers::new();
    for url in urls {
        let (socket, theirs) = blocking::Channel::pair()?;
        // SAFETY: this process has one thread, so no lock is held by a thread that the child lacks.
        if let ForkResult::Child = unsafe { fork() }.context("cannot start a process")? {
            drop((ours, started, socket));
            exit(
                serve(url, theirs)
                    .inspect_err(|error| log::error!("{url}: {error:#}"))
                    .is_err()
                    .into(),
            );
        }
        drop(theirs);
        if socket.recv::<()>()?.is_none() {
            bail!("the process for the issuer {url} did not start");
        }
        started.insert(
            url.into(),
            IssuerProcess { socket, channel: OnceCell::new(), turns: Semaphore::new(MAX_CHECKS) },
        );
    }
    Ok((ours, started))
}

/// Ends when the first process does.
fn serve(url: &str, parent: blocking::Channel) -> Result<()> {
    let issuer = Rc::new(Issuer::new(url)?);
    profile::for_issuer(issuer.port()).apply()?;
    parent.send(&(), &[])?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        let parent = Channel::from_fd(parent.into())?;
        while let Some((token, mut attached)) = parent.recv::<Token>().await? {
            let (issuer, reply) = (issuer.clone(), attached.pop().context("no socket came")?);
            let reply = Channel::from_fd(reply)?;
            tokio::task::spawn_local(
                async move { reply.send(&issuer.check(&token).await, &[]).await },
            );
        }
        Ok(())
    });
    // A name look-up that hangs must not hold the exit.
    runtime.shutdown_background();
    outcome
}

impl IssuerProcess {
    /// A process that has died ends the daemon, which its supervisor then starts again.
    pub async fn check(&self, token: Token) -> Verdict {
        let ask = async {
            let turn = tokio::time::timeout(TURN_TIMEOUT, self.turns.acquire()).await;
            let _turn = turn.context("its issuer is slow")?;
            let open = async || Channel::from_fd(self.socket.as_fd().try_clone_to_owned()?);
            let (ours, theirs) = blocking::Channel::pair()?;
            match self.channel.get_or_try_init(open).await?.send(&token, &[theirs.as_fd()]).await {
                Err(shippy_wire::Error::Io(error))
                    if error.kind() == std::io::ErrorKind::BrokenPipe =>
                {
                    log::error!("an issuer's process has died");
                    exit(1)
                }
                sent => sent?,
            }
            drop(theirs);
            anyhow::Ok(Channel::from_fd(ours.into())?.recv().await?.context("it broke off")?.0)
        };
        ask.await.unwrap_or_else(|error| {
            Verdict::Unavailable(format!("cannot check the token: {error:#}"))
        })
    }
}
