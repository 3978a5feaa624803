//! The requests about principals and their tokens.

use shippy_ipc::control::{Answer, Origin};
use shippy_wire::text::checked;

use crate::account::Account;
use crate::directory::{Directory, Listing};
use crate::refusal::Refusal;
use crate::registry::{Changes, MAX_NAME_BYTES, MAX_TOKENS, Principal, Registry};
use crate::requests::Session;
use crate::token::TokenRecord;
use crate::{now, signin, store};

/// This many of the longest summaries fit a datagram.
const PRINCIPALS_PER_PAGE: usize = 50;

impl Session<'_> {
    /// The principal that a request about tokens is for, or `None` for the caller's own.
    pub fn named_principal(&self, named: Option<String>) -> Option<String> {
        let is_taken = |name: &str| self.broker.tokens.registry().get(name).is_ok();
        named.filter(|name| self.account.admin && (*name != self.account.name || is_taken(name)))
    }

    pub async fn checked(
        &self,
        trusted: Option<bool>,
        name: Option<String>,
        pasted: Option<Vec<String>>,
    ) -> Result<Changes, Refusal> {
        let name = name
            .map(|name| checked("name", name, MAX_NAME_BYTES))
            .transpose()
            .map_err(Refusal::invalid)?;
        let Some(pasted) = pasted else { return Ok(Changes { trusted, name, keys: None }) };
        let _guard = self.uid_lock.lock().await;
        Ok(Changes { trusted, name, keys: Some(signin::parse_keys(pasted).await?) })
    }

    pub async fn change(
        &self,
        other: Option<String>,
        mut changes: Changes,
    ) -> Result<Answer, Refusal> {
        let done = format!("changed {}: {changes}", describe(other.as_deref()));
        if changes.name.is_some() || changes.keys.is_some() {
            self.change_directory(other.as_deref(), &mut changes).await?;
        }
        self.update(&done, move |registry, account| {
            match subject(registry, account, other.as_deref())? {
                Principal { pool: Some(_), .. } => {
                    return Err(Refusal::invalid("a worker has no trust, name or keys to change"));
                }
                principal => principal.apply(changes),
            }
            Ok(())
        })
        .await?;
        Ok(Answer::Success {})
    }

    /// If the directory has the subject's record, changes it there, and makes `changes` all that it then holds.
    async fn change_directory(
        &self,
        other: Option<&str>,
        changes: &mut Changes,
    ) -> Result<(), Refusal> {
        let _guard = self.uid_lock.lock().await;
        let (user, listing) = match other {
            None => (&*self.account.name, self.account.listing.clone()),
            Some(name) => (name, Listing::of_principal(self.broker, name).await),
        };
        let Some(person) = listing.person()? else { return Ok(()) };
        // The directory is changed only if the box would then take the change too.
        let mut trial = Registry::clone(&self.broker.tokens.registry());
        if subject(&mut trial, &self.account, other)?
            .entry
            .as_ref()
            .is_some_and(|it| *it != person.entry)
        {
            return Err(Refusal::denied(format!(
                "the directory has given the name {user} to somebody else"
            )));
        }
        let person = Directory::open().await?.change(user, &person.entry, changes).await?;
        (changes.name, changes.keys) = (Some(person.name), Some(person.keys));
        Ok(())
    }

    pub async fn add(&self, principal: String, changes: Changes) -> Result<Answer, Refusal> {
        let done = format!("added the principal {principal}: {changes}");
        self.update(&done, move |registry, _| {
            registry.add(&principal, now())?.apply(changes);
            Ok(())
        })
        .await?;
        Ok(Answer::Success {})
    }

    pub async fn remove(&self, other: Option<String>) -> Result<Answer, Refusal> {
        let done = format!("removed {}", describe(other.as_deref()));
        if other.is_none()
            && self.broker.config.ldap.as_ref().is_some_and(|it| it.delete_entries)
            && let Some(person) = self.account.listing.person()?
        {
            let _guard = self.uid_lock.lock().await;
            Directory::open().await?.delete(&self.account.name, &person.entry).await?;
        }
        let removed = self.update(&done, move |registry, account| match other {
            Some(other) => registry.remove(&other).map(Some),
            None if registry.own(account).is_some() => {
                // One who has left the directory must not come back as an account that it never had.
                registry.own_or_new(account, now())?;
                registry.remove(&account.name).map(Some)
            }
            None => Ok(None),
        });
        if let Some(id) = removed.await? {
            store::wait_until_forgotten(&self.broker.tokens, id).await;
        }
        Ok(Answer::Success {})
    }

    pub async fn new_token(
        &self,
        other: Option<String>,
        label: String,
        seconds: Option<u32>,
        read_only: bool,
    ) -> Result<Answer, Refusal> {
        let (token, record) = TokenRecord::mint(label, seconds, read_only, now())?;
        let (id, expires) = (record.id().to_owned(), record.expires);
        let done = format!("made the token {id} for {}", describe(other.as_deref()));
        self.update(&done, move |registry, account| {
            subject(registry, account, other.as_deref())?.add_token(record)
        })
        .await?;
        Ok(Answer::Token { token, id, expires })
    }

    pub fn list_tokens(&self, other: Option<String>) -> Result<Answer, Refusal> {
        let registry = self.broker.tokens.registry();
        let holder = match other {
            Some(other) => Some(registry.get(&other)?),
            None => registry.own(&self.account),
        };
        let live = Vec::from_iter(holder.iter().flat_map(|holder| holder.live_tokens(now())));
        // Only a rule's principal can have more.
        let newest = live[live.len().saturating_sub(MAX_TOKENS)..].iter();
        Ok(Answer::Tokens { tokens: newest.map(|it| self.broker.tokens.summary(it)).collect() })
    }

    pub async fn revoke_token(&self, id: String) -> Result<Answer, Refusal> {
        let done = format!("revoked the token {id}");
        self.update(&done, move |registry, account| registry.revoke(&id, account)).await?;
        Ok(Answer::Success {})
    }

    pub fn list_principals(&self, after: &str) -> Answer {
        let registry = self.broker.tokens.registry();
        let mut following = registry.summaries_after(after, now());
        let principals = following.by_ref().take(PRINCIPALS_PER_PAGE).collect();
        Answer::Principals { principals, more: following.next().is_some() }
    }
}

/// The subject of a request, for the log.
fn describe(other: Option<&str>) -> String {
    other.map_or_else(|| "its own principal".to_owned(), |name| format!("the principal {name}"))
}

/// The principal that a request is to change: the one that it names, or else the caller's own.
fn subject<'r>(
    registry: &'r mut Registry,
    account: &Account,
    other: Option<&str>,
) -> Result<&'r mut Principal, Refusal> {
    let Some(other) = other else { return registry.own_or_new(account, now()) };
    match registry.get_mut(other)? {
        Principal { origin: Origin::Guest { .. }, .. } => {
            Err(Refusal::invalid("a guest can be removed, but not changed"))
        }
        Principal { origin: Origin::Oidc {}, .. } => Err(Refusal::invalid(
            "its rule in [[access.oidc]] decides its trust and who gets its tokens",
        )),
        principal => Ok(principal),
    }
}
