//! Signing in with an SSH key.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use shippy_api::sign_in::{Challenge, IssuedToken, SshProof, statement};
use shippy_ipc::control::Origin;
use shippy_ipc::signin::SshKey;

use crate::directory::{Listing, Person};
use crate::refusal::Refusal;
use crate::registry::Registry;
use crate::token::{self, TokenRecord};
use crate::{Broker, now, signin};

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
    // The signature is checked against the key inside it before the principal is looked at, so that
    // one who lacks the private key learns nothing about who lists it.
    let key = signin::signer(statement(&principal, &url, &challenge), signature).await?;
    let (registry, listing) =
        (broker.tokens.registry(), Listing::of_principal(broker, &principal).await);
    let known = registry.get(&principal).ok();
    let lists_here = known.is_some_and(|it| it.lists(&key));
    let was_in_directory = known.is_some_and(|it| it.entry.is_some());
    let person = match listing {
        // An outage does not lock out an account that the directory has never had.
        Listing::Unknown(_) if lists_here && !was_in_directory => None,
        Listing::Absent if was_in_directory => return Err(unlisted(&principal, &key)),
        _ => listing.person()?.cloned(),
    };
    // Where only a group may use the box, a person's first visit is to the control socket, which checks that.
    let may_be_new = access.user_group.is_none();
    let is_listed = match &person {
        Some(person) => {
            person.keys.iter().any(|it| SshKey::encoded(&it.line) == SshKey::encoded(&key.line))
                && (known.is_some() || may_be_new)
        }
        None => lists_here,
    };
    if !is_listed {
        return Err(unlisted(&principal, &key));
    }
    broker.challenges.spend(&challenge, now()).ok_or_else(|| {
        Refusal::denied("the challenge has expired, has been used or is not from this box")
    })?;

    let (lifetime, fingerprint) = (Some(access.sign_in_seconds.get()), &key.fingerprint);
    let (token, mut record) =
        TokenRecord::mint(format!("sign-in {fingerprint}"), lifetime, false, now())?;
    record.key = Some(fingerprint.clone());
    let done = format!(
        "{principal} signed in with the key {fingerprint} and got the token {}",
        record.id()
    );
    let issued =
        IssuedToken { principal: principal.clone(), token, expires: record.expires.unwrap_or(0) };
    let (id, _guard) = (known.map(|it| it.id), broker.sign_in_lock.lock().await);
    let kept = broker.tokens.update(move |registry| {
        // The principal may have been replaced, or the key dropped, while this waited to write.
        let found = registry.get(&principal).ok();
        if found.map(|it| it.id) != id && found.is_none_or(|it| it.origin != Origin::Directory {}) {
            return Err(unlisted(&principal, &key));
        }
        person.iter().try_for_each(|it| enrol(registry, &principal, it, may_be_new))?;
        match registry.get_mut(&principal) {
            Ok(found) if found.lists(&key) => found.add_token(record),
            _ => Err(unlisted(&principal, &key)),
        }
    });
    kept.await?;
    crate::SIGN_INS.log(format_args!("{done}"));
    Ok(issued)
}

/// Gives a person in the directory a principal with their present keys.
fn enrol(
    registry: &mut Registry,
    name: &str,
    person: &Person,
    may_be_new: bool,
) -> Result<(), Refusal> {
    if registry.get(name).is_ok() {
        registry.follow(name, Some(person))?;
    }
    if registry.get(name).is_err() && may_be_new {
        registry.add(name, now())?.origin = Origin::Directory {};
        registry.follow(name, Some(person))?;
    }
    Ok(())
}

/// The same refusal whether or not the principal exists.
fn unlisted(principal: &str, key: &SshKey) -> Refusal {
    Refusal::denied(format!("no principal {principal:?} lists the key {}", key.fingerprint))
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
