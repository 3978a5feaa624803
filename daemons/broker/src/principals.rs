//! The requests about principals and their tokens.

use shippy_ipc::control::{Answer, Origin};

use crate::account::Account;
use crate::refusal::Refusal;
use crate::registry::{Changes, Principal, Registry};
use crate::requests::Session;
use crate::token::TokenRecord;
use crate::{now, store};

/// This many of the longest summaries fit a datagram.
const PRINCIPALS_PER_PAGE: usize = 50;

impl Session<'_> {
    /// The principal that a request about tokens is for, or `None` for the caller's own.
    pub fn named_principal(&self, named: Option<String>) -> Option<String> {
        let is_taken = |name: &str| self.broker.tokens.registry().get(name).is_ok();
        named.filter(|name| self.account.admin && (*name != self.account.name || is_taken(name)))
    }

    pub async fn change(
        &self,
        other: Option<String>,
        trusted: Option<bool>,
        name: Option<String>,
        pubkeys: Option<Vec<String>>,
    ) -> Result<Answer, Refusal> {
        let changes = Changes::checked(trusted, name, pubkeys)?;
        let done = format!("changed {}: {changes}", describe(other.as_deref()));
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
        let removed = self.update(&done, move |registry, account| match other {
            Some(other) => registry.remove(&other).map(Some),
            None if registry.own(account).is_some() => registry.remove(&account.name).map(Some),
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
        let live = holder.iter().flat_map(|holder| holder.live_tokens(now()));
        Ok(Answer::Tokens { tokens: live.map(TokenRecord::summary).collect() })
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
        principal => Ok(principal),
    }
}
