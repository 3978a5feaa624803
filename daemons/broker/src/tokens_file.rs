//! The registry on disk. A change is seen by nobody until it would survive a crash, and readers
//! never wait for a writer.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shippy_api::Token;
use shippy_daemon::layout;
use shippy_ipc::{control::TokenSummary, principal::Caller};
use shippy_wire::ijson;
use tokio::sync::{Mutex, watch};

use crate::refusal::Refusal;
use crate::registry::Registry;
use crate::token::TokenRecord;
use crate::{now, token};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents<R> {
    format: u32,
    registry: R,
}

/// The registry at one moment, indexed so that checking a token is one hash and one look-up.
pub struct Snapshot {
    pub registry: Arc<Registry>,
    /// Each token's caller and expiry, by the token's hash.
    bearers: HashMap<String, (Caller, Option<u64>)>,
}

impl Snapshot {
    fn of(registry: Registry) -> Self {
        let bearers = registry.bearers();
        let bearers = bearers.map(|(token, caller)| (token.hash.clone(), (caller, token.expires)));
        Self { bearers: bearers.collect(), registry: Arc::new(registry) }
    }
}

pub struct TokensFile {
    current: watch::Sender<Snapshot>,
    /// Held for the whole of a change. Writers get it in the order that they asked.
    writing: Arc<Mutex<()>>,
    /// When each token was last used, by its hash, if that is not yet in the file. Checking one writes nothing.
    uses: std::sync::Mutex<HashMap<String, u64>>,
}

impl TokensFile {
    pub fn open() -> anyhow::Result<Self> {
        let path = layout::TOKENS;
        let registry = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Registry::default(),
            bytes => parse(&bytes.with_context(|| format!("cannot read {path}"))?).with_context(|| {
                format!(
                    "the tokens file {path} is damaged, and has been left as it is. Restore it from \
                     a backup, or move it away to start with no principals"
                )
            })?,
        };
        Ok(Self {
            current: watch::Sender::new(Snapshot::of(registry)),
            writing: Arc::default(),
            uses: Default::default(),
        })
    }

    pub fn registry(&self) -> Arc<Registry> {
        self.current.borrow().registry.clone()
    }

    pub fn watch(&self) -> watch::Receiver<Snapshot> {
        self.current.subscribe()
    }

    pub fn bearer(&self, token: &Token) -> Option<Caller> {
        let current = self.current.borrow();
        let (hash, now) = (token::hash(token), now());
        let (caller, _) = current.bearers.get(&hash).filter(|it| token::is_live(it.1, now))?;
        self.uses().insert(hash, now.as_secs());
        Some(caller.clone())
    }

    fn uses(&self) -> MutexGuard<'_, HashMap<String, u64>> {
        self.uses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn summary(&self, token: &TokenRecord) -> TokenSummary {
        token.summary(self.uses().get(&token.hash).copied())
    }

    /// Every update saves the times of use too. A failure has been logged.
    pub async fn save_uses(self: &Arc<Self>) {
        if !self.uses().is_empty() {
            let _ = self.update(|_| Ok(())).await;
        }
    }

    /// Applies `change` to a copy, saves that and only then makes it current. If any of it fails,
    /// nothing has changed.
    pub async fn update<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Registry) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (file, writing) = (self.clone(), self.writing.clone().lock_owned().await);
        let work = tokio::task::spawn_blocking(move || {
            let _writing = writing;
            let mut registry = Registry::clone(&file.registry());
            registry.expire(now());
            let outcome = change(&mut registry)?;
            let uses = file.uses().clone();
            for token in registry.all_mut().flat_map(|it| &mut it.tokens) {
                token.last_used = uses.get(&token.hash).copied().or(token.last_used);
            }
            save(&registry).map_err(|error| {
                let why = format!(
                    "the change is not saved: cannot write the tokens file {}: {error}",
                    layout::TOKENS
                );
                log::error!("{why}");
                Refusal::unavailable(why)
            })?;
            file.current.send_replace(Snapshot::of(registry));
            file.uses().retain(|hash, time| uses.get(hash) != Some(time));
            Ok(outcome)
        });
        work.await.map_err(Refusal::unavailable)?
    }
}

/// The format is checked first, since a later one may have another kind of registry.
fn parse(bytes: &[u8]) -> anyhow::Result<Registry> {
    let Contents { format, registry } = ijson::from_slice::<Contents<&RawValue>>(bytes)?;
    ensure!(format == FORMAT, "its format is {format}, and this version reads {FORMAT}");
    let registry: Registry = serde_json::from_str(registry.get())?;
    ensure!(registry.is_consistent(), "its principals' ids clash");
    Ok(registry)
}

fn save(registry: &Registry) -> anyhow::Result<()> {
    let bytes = ijson::to_vec(&Contents { format: FORMAT, registry })?;
    // An account's name comes from NSS unchecked, and must not make the file unreadable.
    ijson::validate(&bytes)?;
    let unfinished = format!("{}.new", layout::TOKENS);
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    fs::rename(unfinished, layout::TOKENS)?;
    Ok(File::open(layout::BROKER)?.sync_all()?)
}
