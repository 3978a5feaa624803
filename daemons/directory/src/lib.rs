//! `shippy-directory` reads and changes people's names and SSH keys in LDAP, so that the broker needs no
//! network. It holds the directory's password, and knows no principal or token.

#![forbid(unsafe_code)]

mod people;
pub mod profile;
mod server;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use shippy_daemon::{Daemon, Socket, Startup};
use shippy_ipc::directory::{Answer, Request};
use shippy_wire::{Channel, text::Escaped};

use people::{People, Rejected};
use server::Server;

/// For one request, with connecting and binding.
const TIMEOUT: Duration = Duration::from_secs(5);

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Directory, serve)
}

fn serve(Startup { config, accounts, mut sockets, readiness }: Startup) -> Result<()> {
    let broker = (sockets.take(Socket::Directory)?, accounts.uid(Daemon::Broker)?);
    let server = Arc::new(Server::new(config.ldap.context("the configuration has no [ldap]")?)?);
    profile::confinement(server.port).apply()?;
    shippy_daemon::serve_peer(broker, readiness, |broker| answer(server.clone(), broker))
}

/// Each of the broker's connections has one of its own to the directory.
async fn answer(server: Arc<Server>, broker: Channel) {
    let mut kept = None;
    while let Ok(Some((request, _))) = broker.recv().await {
        let work = async {
            let ldap = match kept.take() {
                Some(ldap) => ldap,
                None => server.connect().await?,
            };
            let mut people = People { ldap, settings: &server.settings };
            let entry = match request {
                Request::Find { user } => people.find(&user).await?,
                Request::Change { user, entry, name, keys } => {
                    people.change(&user, &entry, name, keys).await?
                }
                Request::Delete { user, entry } => {
                    people.delete(&user, &entry).await.map(|()| None)?
                }
            };
            kept = Some(people.ldap);
            anyhow::Ok(entry)
        };
        let outcome =
            tokio::time::timeout(TIMEOUT, work).await.context("it does not answer").flatten();
        let text =
            |error: &anyhow::Error| format!("{:.500}", Escaped(&format!("{error:#}")).to_string());
        let answer = match outcome {
            Ok(entry) => Answer::Found { entry },
            Err(error) if error.is::<Rejected>() => Answer::Refused { msg: text(&error) },
            Err(error) => Answer::Unavailable { msg: text(&error) },
        };
        if broker.send(&answer, &[]).await.is_err() {
            return;
        }
    }
}
