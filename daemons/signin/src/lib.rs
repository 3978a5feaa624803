//! `shippy-signin` parses what strangers send to sign in, so that the broker need not.
//!
//! It knows no principal and grants nothing: it says which key made a signature, or what an issuer said of a
//! job. Its first process has no network. Each issuer has a process of its own, which alone fetches that
//! issuer's keys and checks its tokens, and whose answers the first process attributes to that issuer.

mod issuer;
mod issuer_process;
mod keys;
pub mod profile;
mod pubkeys;

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;
use shippy_api::{Token, sign_in::NAMESPACE};
use shippy_daemon::{Daemon, Socket, Startup};
use shippy_ipc::signin::{Answer, Request};
use shippy_wire::Channel;
use ssh_key::{PublicKey, SshSig};

use issuer_process::IssuerProcess;

type Issuers = BTreeMap<String, IssuerProcess>;

pub fn main() -> ExitCode {
    shippy_daemon::run(Daemon::Signin, serve)
}

fn serve(Startup { config, accounts, mut sockets, readiness }: Startup) -> Result<()> {
    let broker = (sockets.take(Socket::Signin)?, accounts.uid(Daemon::Broker)?);
    let urls = BTreeSet::from_iter(config.access.oidc.iter().map(|rule| &*rule.issuer));
    let ((broker, readiness), issuers) = issuer_process::start_all(urls, (broker, readiness))?;
    profile::confinement().apply()?;
    let issuers = Arc::new(issuers);
    shippy_daemon::serve_peer(broker, readiness, |broker| answer(issuers.clone(), broker))
}

async fn answer(issuers: Arc<Issuers>, broker: Channel) {
    let Ok(Some((request, _))) = broker.recv().await else { return };
    let answer = match request {
        Request::Keys { pasted } => pubkeys::parse(&pasted).map(|keys| Answer::Keys { keys }),
        Request::UsableKeys { lines } => Ok(Answer::Keys { keys: pubkeys::usable(&lines) }),
        Request::Ssh { statement, signature } => signer(&statement, &signature),
        Request::Oidc { token } => job(&issuers, token).await,
    };
    let _ = broker.send(&answer.unwrap_or_else(|msg| Answer::Refused { msg }), &[]).await;
}

fn signer(statement: &str, signature: &str) -> Result<Answer, String> {
    let signature = SshSig::from_pem(signature.trim())
        .map_err(|error| format!("the signature is malformed: {error}"))?;
    let key = PublicKey::from(signature.public_key().clone());
    key.verify(NAMESPACE, statement.as_bytes(), &signature)
        .map_err(|_| "the signature does not cover this principal, URL and challenge")?;
    Ok(Answer::Signer { key: pubkeys::describe(&key)? })
}

async fn job(issuers: &Issuers, token: Token) -> Result<Answer, String> {
    #[derive(Deserialize)]
    struct Named {
        iss: String,
    }
    // This only chooses the process that checks the token.
    let named = jsonwebtoken::dangerous::insecure_decode::<Named>(token.reveal());
    let issuer =
        named.map_err(|_| "that is not a signed JSON web token with an issuer")?.claims.iss;
    let process =
        issuers.get(&issuer).ok_or_else(|| format!("no rule is for the issuer {issuer:.200?}"))?;
    Ok(match process.check(token).await {
        issuer::Verdict::Valid(claims) => Answer::Job { issuer, claims },
        issuer::Verdict::Refused(msg) => Answer::Refused { msg },
        issuer::Verdict::Unavailable(msg) => Answer::Unavailable { msg },
    })
}
