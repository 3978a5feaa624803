//! Principals, and the rules about them. Nothing here does I/O or reads the clock.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shippy_ipc::control::{Origin, PrincipalSummary};
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::records::ShareSummary;
use shippy_ipc::signin::SshKey;

use crate::account::Account;
use crate::directory::{Listing, Person};
use crate::refusal::Refusal;
use crate::token::TokenRecord;

pub const MAX_NAME_BYTES: usize = 256;
/// This many summaries fit a datagram.
pub const MAX_TOKENS: usize = 100;
/// Every job that runs at once under a rule has a token. One job's identity gets only a few, so that showing it
/// again and again pushes out no other's.
const MAX_JOB_TOKENS: usize = 2000;
const MAX_TOKENS_FOR_A_JOB: usize = 8;

/// Share ids have three ranges: the guests' share, then one for each uid, then principals' own ids.
const FIRST_UID_SHARE: u64 = 1 << 32;
const FIRST_ID: u64 = 1 << 33;

/// Everything that the broker remembers.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    last_id: u64,
    principals: BTreeMap<String, Principal>,
    /// Principals that are gone from here, but perhaps not yet from the store. One enters in the
    /// same write that removes it, so no crash loses half of a deletion.
    pub to_forget: BTreeSet<PrincipalId>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Principal {
    pub id: PrincipalId,
    pub origin: Origin,
    pub trusted: bool,
    pub name: String,
    pub pubkeys: Vec<String>,
    /// Set only for a worker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The id of the person's entry in the directory, once it has been seen there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
    /// The digests of the OIDC rules that name it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rules: BTreeSet<String>,
    /// Oldest first.
    pub tokens: Vec<TokenRecord>,
}

impl Registry {
    pub fn get(&self, name: &str) -> Result<&Principal, Refusal> {
        self.principals.get(name).ok_or_else(|| no_such_principal(name))
    }

    pub fn get_mut(&mut self, name: &str) -> Result<&mut Principal, Refusal> {
        self.principals.get_mut(name).ok_or_else(|| no_such_principal(name))
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Principal)> {
        self.principals.iter()
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Principal> {
        self.principals.values_mut()
    }

    /// Brings a principal into line with the directory. One who has left loses every key and token. If the
    /// name is now somebody else's, nothing of the principal may pass to them.
    pub fn follow(&mut self, name: &str, person: Option<&Person>) -> Result<(), Refusal> {
        let principal = self.get_mut(name)?;
        match (&principal.entry, person) {
            (Some(known), Some(person)) if *known != person.entry => {
                log::warn!("removed {name}, whose name a new entry in the directory has");
                self.remove(name)?;
            }
            (_, Some(Person { entry, name, keys })) => {
                principal.bind_to(entry);
                principal.apply(Changes {
                    trusted: None,
                    name: Some(name.clone()),
                    keys: Some(keys.clone()),
                });
            }
            (Some(_), None) => (principal.tokens, principal.pubkeys) = Default::default(),
            (None, None) => {}
        }
        Ok(())
    }

    /// The account's principal. Both name and uid must match, since either can be given to someone
    /// else, and one that an administrator added is nobody's.
    pub fn own(&self, account: &Account) -> Option<&Principal> {
        let is_own = |found: &&Principal| match (found.origin, &found.entry, &account.listing) {
            (Origin::Local { uid }, ..) if uid != account.uid => false,
            (Origin::Local { .. } | Origin::Directory {}, Some(entry), Listing::Listed(person)) => {
                *entry == person.entry
            }
            (origin, ..) => matches!(origin, Origin::Local { .. }),
        };
        self.principals.get(&account.name).filter(is_own)
    }

    pub fn own_or_new(
        &mut self,
        account: &Account,
        now: Duration,
    ) -> Result<&mut Principal, Refusal> {
        let Account { uid, name, listing, .. } = account;
        match self.own(account) {
            Some(Principal { entry: Some(_), .. }) if matches!(listing, Listing::Absent) => {
                return Err(Refusal::denied(format!("{name} is no longer in the directory")));
            }
            Some(_) => {}
            None => drop(self.insert(name, Origin::Local { uid: *uid }, now).ok_or_else(|| {
                Refusal::denied(format!(
                    "the principal {name} is not yours: an administrator added it, or another uid left \
                     it. You can have your own once an administrator removes that one"
                ))
            })?),
        }
        let own = self.get_mut(name)?;
        if let Listing::Listed(person) = listing {
            own.bind_to(&person.entry);
        }
        Ok(own)
    }

    pub fn add(&mut self, name: &str, now: Duration) -> Result<&mut Principal, Refusal> {
        shippy_ipc::principal::check_name(name).map_err(Refusal::invalid)?;
        let added = self.insert(name, Origin::Added {}, now);
        added.ok_or_else(|| Refusal::invalid(format!("there is already a principal {name}")))
    }

    /// Returns the name of a new guest that holds `token` and lasts until `expires`.
    pub fn add_guest(&mut self, token: TokenRecord, expires: u64, now: Duration) -> String {
        // Neither an account's name nor one that an administrator chooses can hold a colon.
        let name = format!("guest:{}", self.next_id(now));
        if let Some(guest) = self.insert(&name, Origin::Guest { expires }, now) {
            guest.tokens.push(token);
        }
        name
    }

    /// Ids follow the clock, so that none comes round again even if the tokens file is lost or an
    /// older one restored: the store may still hold private blobs under it.
    fn next_id(&self, now: Duration) -> u64 {
        u64::try_from(now.as_millis()).unwrap_or_default().max(self.last_id + 1).max(FIRST_ID)
    }

    fn insert(&mut self, name: &str, origin: Origin, now: Duration) -> Option<&mut Principal> {
        let id = self.next_id(now);
        let Entry::Vacant(place) = self.principals.entry(name.to_owned()) else { return None };
        self.last_id = id;
        let (id, name, pubkeys, tokens) = (PrincipalId(id), String::new(), Vec::new(), Vec::new());
        Some(place.insert(Principal {
            id,
            origin,
            trusted: false,
            name,
            pubkeys,
            pool: None,
            entry: None,
            rules: BTreeSet::new(),
            tokens,
        }))
    }

    pub fn remove(&mut self, name: &str) -> Result<PrincipalId, Refusal> {
        let removed = self.principals.remove(name).ok_or_else(|| no_such_principal(name))?;
        self.to_forget.insert(removed.id);
        Ok(removed.id)
    }

    /// Revokes a token. A non-administrator is told that somebody else's does not exist.
    pub fn revoke(&mut self, id: &str, account: &Account) -> Result<(), Refusal> {
        let own = self.own(account).map(|own| own.id);
        for holder in self.principals.values_mut() {
            if (account.admin || Some(holder.id) == own)
                && let Some(position) = holder.tokens.iter().position(|token| token.id() == id)
            {
                holder.tokens.remove(position);
                return Ok(());
            }
        }
        Err(Refusal::not_found(format!("there is no token {id:?}: see `shippyctl token list`")))
    }

    /// When each guest expires.
    pub fn guests(&self) -> impl Iterator<Item = u64> {
        self.principals.values().filter_map(|principal| match principal.origin {
            Origin::Guest { expires } => Some(expires),
            _ => None,
        })
    }

    /// Drops the guests and tokens whose time is up.
    pub fn expire(&mut self, now: Duration) {
        self.principals.retain(|_, principal| {
            principal.tokens.retain(|token| token.is_live(now));
            let over =
                matches!(principal.origin, Origin::Guest { expires } if expires <= now.as_secs());
            if over {
                self.to_forget.insert(principal.id);
            }
            !over
        });
    }

    pub fn summaries_after(
        &self,
        after: &str,
        now: Duration,
    ) -> impl Iterator<Item = PrincipalSummary> {
        let following = self.principals.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.map(move |(name, principal)| PrincipalSummary {
            principal: name.clone(),
            id: principal.id,
            origin: principal.origin,
            name: principal.name.clone(),
            trusted: principal.trusted,
            pubkeys: principal.pubkeys.len(),
            tokens: principal.live_tokens(now).count(),
        })
    }

    /// The workers whose names sort after `after`, each with its name and pool.
    pub fn workers_after(
        &self,
        after: &str,
    ) -> impl Iterator<Item = (PrincipalId, String, String)> {
        let following = self.principals.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.filter_map(|(name, it)| it.pool.clone().map(|pool| (it.id, name.clone(), pool)))
    }

    /// Each token, with the caller that it identifies.
    pub fn bearers(&self) -> impl Iterator<Item = (&TokenRecord, Caller)> {
        self.principals.iter().flat_map(|(name, principal)| {
            let (id, trusted, share) = (principal.id, principal.trusted, principal.share());
            principal.tokens.iter().map(move |token| {
                let (name, pool, read_only) =
                    (name.clone(), principal.pool.clone(), token.read_only);
                let job = token.grant.as_ref().map(|it| it.job.clone()).unwrap_or_default();
                (
                    token,
                    Caller {
                        id,
                        name,
                        trusted,
                        read_only,
                        share,
                        pool,
                        token: Some(token.id().into()),
                        job,
                    },
                )
            })
        })
    }

    /// `holder` is a principal's name, or [`ShareSummary::GUESTS`].
    pub fn share_of(&self, holder: &str) -> Result<ShareId, Refusal> {
        match holder {
            ShareSummary::GUESTS => Ok(ShareId::GUESTS),
            name => self.get(name).map(Principal::share),
        }
    }

    /// Whether no two principals have one id, and no id would be given out again.
    pub fn is_consistent(&self) -> bool {
        let mut seen = self.to_forget.clone();
        let possible = FIRST_ID..=self.last_id;
        self.principals.values().all(|each| possible.contains(&each.id.0) && seen.insert(each.id))
    }
}

fn no_such_principal(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no principal {name:?}"))
}

impl Principal {
    fn share(&self) -> ShareId {
        match self.origin {
            Origin::Guest { .. } => ShareId::GUESTS,
            Origin::Local { uid } => ShareId(FIRST_UID_SHARE + u64::from(uid)),
            Origin::Added {} | Origin::Worker {} | Origin::Oidc {} | Origin::Directory {} => {
                ShareId(self.id.0)
            }
        }
    }

    /// Whoever wrote the entry chose its keys, so trust that was given before does not pass to it.
    fn bind_to(&mut self, entry: &str) {
        if self.entry.replace(entry.into()).is_none() && std::mem::take(&mut self.trusted) {
            log::warn!("principal {} is now in the directory, and no longer trusted", self.id.0);
        }
    }

    pub fn live_tokens(&self, now: Duration) -> impl Iterator<Item = &TokenRecord> {
        self.tokens.iter().filter(move |token| token.is_live(now))
    }

    /// Adds a token. At the limit, a sign-in's replaces the oldest sign-in's, since a CI job may sign in
    /// at every run.
    pub fn add_token(&mut self, token: TokenRecord) -> Result<(), Refusal> {
        if self.tokens.len() >= MAX_TOKENS {
            let oldest =
                self.tokens.iter().position(|old| old.key.is_some() && token.key.is_some());
            let full = format!("a principal may have {MAX_TOKENS} tokens: revoke one first");
            self.tokens.remove(oldest.ok_or(Refusal::invalid(full))?);
        }
        self.tokens.push(token);
        Ok(())
    }

    pub fn add_job_token(&mut self, token: TokenRecord) {
        let identity = |it: &TokenRecord| it.grant.as_ref().map(|it| it.identity.clone());
        let own = identity(&token);
        let same =
            Vec::from_iter((0..self.tokens.len()).filter(|at| identity(&self.tokens[*at]) == own));
        if same.len() >= MAX_TOKENS_FOR_A_JOB {
            self.tokens.remove(same[0]);
        } else if self.tokens.len() >= MAX_JOB_TOKENS {
            self.tokens.remove(0);
        }
        self.tokens.push(token);
    }

    pub fn lists(&self, key: &SshKey) -> bool {
        self.pubkeys.iter().any(|line| SshKey::encoded(line) == SshKey::encoded(&key.line))
    }

    /// Whether [`Registry::follow`] would change nothing.
    pub fn agrees_with(&self, person: Option<&Person>) -> bool {
        let Some(Person { entry, name, keys }) = person else {
            return self.entry.is_none() || self.tokens.is_empty() && self.pubkeys.is_empty();
        };
        self.entry.as_ref() == Some(entry)
            && self.name == *name
            && keys.iter().map(|it| &it.line).eq(&self.pubkeys)
    }

    /// Removing an SSH key also revokes the tokens that were obtained with it.
    pub fn apply(&mut self, Changes { trusted, name, keys }: Changes) {
        self.trusted = trusted.unwrap_or(self.trusted);
        if let Some(name) = name {
            self.name = name;
        }
        if let Some(keys) = keys {
            let is_listed = |used: &String| keys.iter().any(|it| it.fingerprint == *used);
            self.tokens.retain(|token| token.key.as_ref().is_none_or(is_listed));
            self.pubkeys = keys.into_iter().map(|it| it.line).collect();
        }
    }
}

/// New values for a principal, every one of them already checked.
pub struct Changes {
    pub trusted: Option<bool>,
    pub name: Option<String>,
    pub keys: Option<Vec<SshKey>>,
}

/// Describes the changes in the log.
impl fmt::Display for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.trusted.map(|trusted| format!("trusted={trusted}")),
            self.name.as_ref().map(|name| format!("name={name:?}")),
            self.keys.as_ref().map(|keys| {
                format!("pubkeys={:?}", Vec::from_iter(keys.iter().map(|it| &it.fingerprint)))
            }),
        ];
        formatter.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(1_800_000_000);

    fn token() -> TokenRecord {
        TokenRecord::mint(String::new(), None, false, NOW).unwrap().1
    }

    #[test]
    fn an_account_that_deletes_itself_returns_with_a_new_id_and_the_same_share() {
        let alice = Account {
            uid: 1000,
            name: "alice".to_owned(),
            admin: false,
            listing: Listing::NotAsked,
        };
        let mut registry = Registry::default();
        // The second time, the clock has been set back.
        let [first, second] = [NOW, Duration::ZERO].map(|now| {
            registry.own_or_new(&alice, now).unwrap().add_token(token()).unwrap();
            let (_, caller) = registry.bearers().next().unwrap();
            registry.remove("alice").unwrap();
            caller
        });
        assert!(second.id > first.id && second.share == first.share);
    }

    #[test]
    fn guests_have_one_share_and_nobody_else_is_in_it() {
        let mut registry = Registry::default();
        registry.add("ci", NOW).unwrap().add_token(token()).unwrap();
        registry.add_guest(token(), u64::MAX, NOW);
        registry.add_guest(token(), u64::MAX, NOW);
        let callers: Vec<_> = registry.bearers().map(|(_, caller)| caller).collect();
        let [ci, one, other] = callers.as_slice() else { panic!("{callers:?}") };
        assert!(one.id != other.id && one.share == other.share && ci.share != one.share);
    }
}
