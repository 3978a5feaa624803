//! Signing in with an SSH key.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use shippy_api::sign_in::{Challenge, IssuedToken, NAMESPACE, SshProof, statement};
use ssh_key::{PublicKey, SshSig};

use crate::refusal::Refusal;
use crate::registry::Registry;
use crate::token::{self, TokenRecord};
use crate::{Broker, now, pubkeys};

/// Long enough to find a security key and type a passphrase.
const CHALLENGE_SECONDS: u64 = 300;

/// A challenge is `EXPIRY.NONCE.MAC`, so that handing one out, which anyone may ask for, uses no
/// memory. The MAC's key ends with this process, and so does the need to remember spent challenges.
pub struct Challenges {
    key: blake3::Hash,
    /// The MAC and the expiry of each challenge that has been used.
    spent: Mutex<HashMap<blake3::Hash, u64>>,
}

impl Challenges {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { key: token::random()?, spent: Mutex::default() })
    }

    pub fn issue(&self, now: Duration) -> Result<Challenge, Refusal> {
        let nonce = token::random().map_err(Refusal::unavailable)?;
        let body = format!("{}.{nonce}", now.as_secs() + CHALLENGE_SECONDS);
        Ok(Challenge { challenge: format!("{body}.{}", self.mac(&body)) })
    }

    fn mac(&self, body: &str) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), body.as_bytes())
    }

    /// Succeeds once for each challenge that was issued here and has not expired.
    fn spend(&self, challenge: &str, now: Duration) -> Option<()> {
        let (body, mac) = challenge.rsplit_once('.')?;
        // Hashes compare in constant time.
        let mac = blake3::Hash::from_hex(mac).ok().filter(|mac| *mac == self.mac(body))?;
        let expires: u64 = body.split_once('.')?.0.parse().ok()?;
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        spent.retain(|_, expires| now.as_secs() < *expires);
        (now.as_secs() < expires && spent.insert(mac, expires).is_none()).then_some(())
    }
}

/// A token for the principal that `proof` names, if one of that principal's keys signed it.
pub async fn verify(broker: &Broker, proof: SshProof) -> Result<IssuedToken, Refusal> {
    let SshProof { principal, url, challenge, signature } = proof;
    let access = &broker.config.access;
    let is_this_box = |own: &String| own.trim_end_matches('/').eq_ignore_ascii_case(&url);
    if !access.urls.iter().any(is_this_box) {
        return Err(Refusal::denied(format!(
            "the sign-in is made out to {url:?}, which this box does not know as its own URL. If it \
             is, an administrator must add it to access.urls"
        )));
    }
    let signature = SshSig::from_pem(signature.trim())
        .map_err(|error| Refusal::invalid(format!("the signature is malformed: {error}")))?;
    let key = pubkeys::fingerprint(signature.public_key());

    // The signature is checked against the key inside it before the principal is looked at, so that
    // one who lacks the private key learns nothing about who lists it.
    let _guard = broker.sign_in_lock.lock().await;
    let signed = statement(&principal, &url, &challenge);
    let verified = tokio::task::spawn_blocking(move || {
        let signer = PublicKey::from(signature.public_key().clone());
        signer.verify(NAMESPACE, signed.as_bytes(), &signature)
    });
    verified.await.map_err(Refusal::unavailable)?.map_err(|_| {
        Refusal::denied("the signature does not cover this principal, URL and challenge")
    })?;
    ensure_listed(&broker.tokens.registry(), &principal, &key)?;
    broker.challenges.spend(&challenge, now()).ok_or_else(|| {
        Refusal::denied("the challenge has expired, has been used or is not from this box")
    })?;

    let lifetime = Some(access.sign_in_seconds.get());
    let (token, mut record) = TokenRecord::mint(format!("sign-in {key}"), lifetime, false, now())?;
    record.key = Some(key.clone());
    let done =
        format!("{principal} signed in with the key {key} and got the token {}", record.id());
    let issued =
        IssuedToken { principal: principal.clone(), token, expires: record.expires.unwrap_or(0) };
    let kept = broker.tokens.update(move |registry| {
        // Again, since the key may have been dropped while this waited to write.
        ensure_listed(registry, &principal, &key)?;
        registry.get_mut(&principal)?.add_token(record)
    });
    kept.await?;
    log::info!("{done}");
    Ok(issued)
}

/// Fails unless `principal` lists `key`, with the same refusal whether or not it exists.
fn ensure_listed(registry: &Registry, principal: &str, key: &String) -> Result<(), Refusal> {
    match registry.get(principal) {
        Ok(found) if pubkeys::fingerprints(&found.pubkeys).contains(key) => Ok(()),
        _ => Err(Refusal::denied(format!("no principal {principal:?} lists the key {key}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_cannot_be_spent_after_it_expires() {
        let challenges = Challenges::new().unwrap();
        let at = |seconds| Duration::from_secs(1000 + seconds);
        let issue = || challenges.issue(at(0)).unwrap().challenge;
        assert!(challenges.spend(&issue(), at(CHALLENGE_SECONDS - 1)).is_some());
        assert!(challenges.spend(&issue(), at(CHALLENGE_SECONDS)).is_none());
    }
}
