//! People whose records are in LDAP: asking `shippy-directory`, and noticing who has left.
//!
//! The registry keeps a copy of each one's name and keys, for lists and to revoke the tokens of a removed key.
//! No sign-in goes by that copy.

use std::sync::Arc;
use std::time::Duration;

use shippy_daemon::Socket;
use shippy_ipc::control::Origin;
use shippy_ipc::directory::{Answer, Request};
use shippy_ipc::signin::SshKey;
use shippy_wire::{Channel, text::checked};

use crate::refusal::Refusal;
use crate::registry::{Changes, MAX_NAME_BYTES, Principal};
use crate::{Broker, signin};

/// Longer than that daemon waits for the directory.
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Debug)]
pub struct Person {
    /// The id of the person's entry.
    pub entry: String,
    pub name: String,
    pub keys: Vec<SshKey>,
}

/// What the directory says of an account.
#[derive(Clone, Debug, Default)]
pub enum Listing {
    /// There is no directory, or the account is root's.
    #[default]
    NotAsked,
    Absent,
    Listed(Person),
    /// The directory cannot be asked, for this reason.
    Unknown(String),
}

pub struct Directory(Channel);

fn unavailable(why: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(format!("the directory is unavailable: {why}"))
}

impl Directory {
    pub async fn open() -> Result<Self, Refusal> {
        Channel::connect(Socket::Directory.path()).await.map(Self).map_err(unavailable)
    }

    /// An entry with another uid than `uid` is somebody else's, and counts as none.
    async fn ask(&self, request: Request, uid: Option<u32>) -> Result<Option<Person>, Refusal> {
        let called = tokio::time::timeout(TIMEOUT, self.0.call(&request, &[])).await;
        let entry = match called.map_err(unavailable)?.map_err(unavailable)?.0 {
            Answer::Found { entry } => entry,
            Answer::Refused { msg } => {
                return Err(Refusal::denied(format!("the directory refuses that: {msg}")));
            }
            Answer::Unavailable { msg } => return Err(unavailable(msg)),
        };
        let Some(entry) =
            entry.filter(|it| it.uid.zip(uid).is_none_or(|(theirs, ours)| theirs == ours))
        else {
            return Ok(None);
        };
        Ok(Some(Person {
            entry: checked("entry's id", entry.id, MAX_NAME_BYTES).map_err(unavailable)?,
            name: checked("name", entry.name, MAX_NAME_BYTES).unwrap_or_default(),
            keys: signin::usable_keys(entry.keys).await?,
        }))
    }

    pub async fn find(&self, user: &str, uid: Option<u32>) -> Result<Option<Person>, Refusal> {
        self.ask(Request::Find { user: user.into() }, uid).await
    }

    /// Writes the name and the keys among `changes`, and returns the person as they are then.
    pub async fn change(
        &self,
        user: &str,
        entry: &str,
        changes: &Changes,
    ) -> Result<Person, Refusal> {
        let (user, entry, name) = (user.to_owned(), entry.to_owned(), changes.name.clone());
        let keys =
            changes.keys.as_ref().map(|keys| keys.iter().map(|it| it.line.clone()).collect());
        let changed = self.ask(Request::Change { user, entry, name, keys }, None).await?;
        changed.ok_or_else(|| unavailable("the entry went as it was changed"))
    }

    pub async fn delete(&self, user: &str, entry: &str) -> Result<(), Refusal> {
        self.ask(Request::Delete { user: user.into(), entry: entry.into() }, None).await.map(drop)
    }
}

async fn account_named(name: String) -> std::io::Result<Option<u32>> {
    let user = tokio::task::spawn_blocking(move || nix::unistd::User::from_name(&name)).await??;
    Ok(user.map(|it| it.uid.as_raw()))
}

impl Listing {
    pub async fn of(broker: &Broker, user: &str, uid: Option<u32>) -> Self {
        if broker.config.ldap.is_none() || uid == Some(0) {
            return Self::NotAsked;
        }
        match async { Directory::open().await?.find(user, uid).await }.await {
            Ok(person) => person.map_or(Self::Absent, Self::Listed),
            Err(refusal) => Self::Unknown(refusal.msg),
        }
    }

    /// For the principal of this name, which need not exist. One that an administrator added is never a
    /// person in the directory, so whoever can add an entry there cannot become it.
    pub async fn of_principal(broker: &Broker, name: &str) -> Self {
        match broker.tokens.registry().get(name).map(Principal::as_a_person) {
            Ok(Some(uid)) => Self::of(broker, name, uid).await,
            Ok(None) => Self::NotAsked,
            Err(_) if broker.config.ldap.is_none() => Self::NotAsked,
            Err(_) if broker.config.access.metrics_readers.iter().any(|it| it == name) => {
                Self::NotAsked
            }
            // An entry must not take a local account's name before that has a principal.
            Err(_) => match account_named(name.into()).await {
                Ok(uid) => Self::of(broker, name, uid).await,
                Err(error) => Self::Unknown(format!("cannot look up the account: {error}")),
            },
        }
    }

    /// Fails in an outage.
    pub fn person(&self) -> Result<Option<&Person>, Refusal> {
        match self {
            Self::NotAsked | Self::Absent => Ok(None),
            Self::Listed(person) => Ok(Some(person)),
            Self::Unknown(why) => Err(Refusal::unavailable(why)),
        }
    }
}

impl Principal {
    /// If the directory may have this principal's record, the uid that it must have there, if any.
    fn as_a_person(&self) -> Option<Option<u32>> {
        match self.origin {
            Origin::Local { uid: 0 } => None,
            Origin::Local { uid } => Some(Some(uid)),
            Origin::Directory {} => Some(None),
            Origin::Added {} | Origin::Guest { .. } | Origin::Worker {} | Origin::Oidc {} => None,
        }
    }
}

pub async fn follow_forever(broker: Arc<Broker>) {
    let Some(ldap) = &broker.config.ldap else { return };
    let mut rounds = tokio::time::interval(ldap.check_seconds.into());
    rounds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        rounds.tick().await;
        if let Err(refusal) = follow(&broker).await {
            log::warn!("cannot check who has left: {}", refusal.msg);
        }
    }
}

/// One person's trouble, such as a second entry with their name, does not keep the others from being checked.
async fn follow(broker: &Broker) -> Result<(), Refusal> {
    const MAX_FAILURES_IN_A_ROW: u32 = 20;
    let (registry, mut directory) = (broker.tokens.registry(), Directory::open().await?);
    let (mut outcome, mut failures) = (Ok(()), 0);
    for (name, known, uid) in
        registry.all().filter_map(|(name, it)| Some((name, it, it.as_a_person()?)))
    {
        let person = match directory.find(name, uid).await {
            Ok(person) => person,
            Err(refusal) if failures == MAX_FAILURES_IN_A_ROW => return Err(refusal),
            Err(refusal) => {
                // A late answer must not be taken for the next person's.
                (outcome, failures, directory) =
                    (Err(refusal), failures + 1, Directory::open().await?);
                continue;
            }
        };
        failures = 0;
        if known.agrees_with(person.as_ref()) {
            continue;
        }
        let (name, id, keys) = (name.clone(), known.id, known.pubkeys.clone());
        let followed = broker.tokens.update(move |registry| {
            // A change that has been made meanwhile is newer than this answer.
            if registry.get(&name).is_ok_and(|it| it.id == id && it.pubkeys == keys) {
                log::info!(
                    "{name} {}",
                    if person.is_some() {
                        "has a new record in the directory"
                    } else {
                        "has left the directory"
                    }
                );
                registry.follow(&name, person.as_ref())?;
            }
            Ok(())
        });
        followed.await?;
    }
    outcome
}
