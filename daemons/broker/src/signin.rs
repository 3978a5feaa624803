//! What the broker asks of `shippy-signin`. That daemon reads strangers' input, so each answer is held to what
//! the broker can check without parsing that itself.

use std::time::Duration;

use serde_json::{Map, Value};
use shippy_api::Token;
use shippy_daemon::Socket;
use shippy_ipc::signin::{Answer, Request, SshKey};
use shippy_wire::{Channel, text::checked};

use crate::refusal::Refusal;

/// Longer than a fetch of an issuer's keys, and shorter than the store's patience with the broker.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_LINE_BYTES: usize = 1400;
const MAX_FINGERPRINT_BYTES: usize = 64;

async fn ask(request: Request) -> Result<Answer, Refusal> {
    let call = async { Channel::connect(Socket::Signin.path()).await?.call(&request, &[]).await };
    let called = tokio::time::timeout(TIMEOUT, call).await;
    let called = called.map_err(|_| Refusal::unavailable("shippy-signin does not answer"))?;
    match called
        .map_err(|error| Refusal::unavailable(format!("cannot ask shippy-signin: {error}")))?
        .0
    {
        Answer::Refused { msg } => Err(Refusal::invalid(msg)),
        Answer::Unavailable { msg } => Err(Refusal::unavailable(msg)),
        answer => Ok(answer),
    }
}

fn unfitting() -> Refusal {
    Refusal::unavailable("the answer of shippy-signin does not fit")
}

fn is_printable(SshKey { line, fingerprint }: &SshKey) -> bool {
    checked("key", line.clone(), MAX_LINE_BYTES).is_ok()
        && checked("fingerprint", fingerprint.clone(), MAX_FINGERPRINT_BYTES).is_ok()
}

/// Only a key that the caller has written can come back, so a broken daemon cannot add its own.
fn keys_among(given: &[String], answer: Answer) -> Result<Vec<SshKey>, Refusal> {
    let was_given = |key: &SshKey| {
        let mut words = given.iter().flat_map(|it| it.split_whitespace());
        is_printable(key) && words.any(|it| it == SshKey::encoded(&key.line))
    };
    match answer {
        Answer::Keys { keys }
            if keys.len() <= SshKey::MAX_FOR_A_PRINCIPAL && keys.iter().all(was_given) =>
        {
            Ok(keys)
        }
        _ => Err(unfitting()),
    }
}

pub async fn parse_keys(pasted: Vec<String>) -> Result<Vec<SshKey>, Refusal> {
    match pasted.is_empty() {
        // Keys can be taken away while that daemon is down.
        true => Ok(Vec::new()),
        false => keys_among(&pasted, ask(Request::Keys { pasted: pasted.clone() }).await?),
    }
}

pub async fn usable_keys(lines: Vec<String>) -> Result<Vec<SshKey>, Refusal> {
    keys_among(&lines, ask(Request::UsableKeys { lines: lines.clone() }).await?)
}

/// The key that has signed the statement.
pub async fn signer(statement: String, signature: String) -> Result<SshKey, Refusal> {
    match ask(Request::Ssh { statement, signature }).await? {
        Answer::Signer { key } if is_printable(&key) => Ok(key),
        Answer::Signer { .. } => Err(Refusal::invalid("the key is too long")),
        _ => Err(unfitting()),
    }
}

/// The issuer that has signed a job's token, and its claims.
pub async fn job(token: Token) -> Result<(String, Map<String, Value>), Refusal> {
    match ask(Request::Oidc { token }).await? {
        Answer::Job { issuer, claims } => Ok((issuer, claims)),
        _ => Err(unfitting()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_the_caller_did_not_write_is_refused() {
        let answer = |line: &str| Answer::Keys {
            keys: vec![SshKey { line: line.into(), fingerprint: "f".into() }],
        };
        let given = ["ssh-ed25519  AAAAmine\r\n".to_owned()];
        assert!(keys_among(&given, answer("ssh-ed25519 AAAAmine")).is_ok());
        assert!(keys_among(&given, answer("ssh-ed25519 AAAAtheirs AAAAmine")).is_err());
    }
}
