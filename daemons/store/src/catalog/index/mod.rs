//! The redb index and its tables. A [`Snapshot`] reads them, and a [`Change`] writes them.

pub mod claims;
pub mod entry;
pub mod eviction;
pub mod listings;
mod opening;
pub mod overflow;
mod pages;
pub mod payers;
pub mod plans;
pub mod results;
pub mod rights;
pub mod sessions;
pub mod shares;
pub mod substitutes;
mod tombstones;
pub mod withdrawals;
pub mod workers;
mod writer;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shippy_daemon::config::Limits;
use shippy_daemon::layout;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::records::{IndexHealth, Page};
use shippy_unit::{Digest, Key};

use eviction::{Item, Uses};
use pages::Pages;
use tombstones::Fingerprint;
pub use writer::Change;
use writer::Writer;

/// Raised whenever a table's meaning changes.
const FORMAT: u64 = 1;

/// A digest or a key.
type Hash = &'static [u8; 32];
type Principal = u64;
/// From one counter for the whole index, so it orders rows by when they were written.
type Sequence = u64;
type Json = &'static [u8];
type Table<K, V> = TableDefinition<'static, K, V>;
/// A result's system image (if the box made it), its files, and its JSON.
type StoredResult = (Option<Hash>, Vec<Hash>, Json);
/// A listing's audience, its recipe, and the principal that it counts against.
type ListingName = (Principal, Hash, Principal);
/// Whether a listing's principal was trusted, when it last changed, and manifests with their hints.
type StoredListing = (bool, Sequence, Vec<(Hash, Vec<Hash>)>);
type Share = u64;
/// Whether a plan's author was trusted, when it was written, the share that pays, and its size.
type StoredPlan = (bool, Sequence, Option<Share>, u64);
/// A [`tombstones::Lineage`]: the key, the summary, the files that it was built on, and its own.
type StoredTombstone = (Hash, Json, Vec<Fingerprint>, Vec<Fingerprint>);
/// An [`Item`]: its kind, its principal, and its digest or key.
type HoldingName = (u8, Principal, Hash);
/// Microseconds since 1970, never the same twice.
pub type Timestamp = u64;

const NUMBERS: Table<&str, u64> = Table::new("numbers");
/// Each blob's size, and how many rights and public results hold it.
const BLOBS: Table<Hash, (u64, u64)> = Table::new("blobs");
/// The share that pays for each right, and how many claims pin it against eviction.
const RIGHTS: Table<(Principal, Hash), (Option<Share>, u64)> = Table::new("rights");
const PUBLIC: Table<Hash, StoredResult> = Table::new("public results");
const PROVENANCE: Table<Hash, Json> = Table::new("provenance");
const CLAIMS: Table<(Principal, Hash), StoredResult> = Table::new("claims");
const CLAIM_RECORDS: Table<(Principal, Hash), Json> = Table::new("claim records");
const PENDING: Table<(Principal, Sequence), Json> = Table::new("pending claims");
const SUBSTITUTES: Table<(Principal, Hash), Json> = Table::new("stand-ins");
const LISTINGS: Table<ListingName, StoredListing> = Table::new("listings");
const MANIFESTS: Table<Hash, Json> = Table::new("manifests");
/// How many listings have each manifest.
const MANIFEST_USES: Table<Hash, u64> = Table::new("manifest uses");
/// Prefetch plans, by name and author.
const PLANS: Table<(Hash, Principal), StoredPlan> = Table::new("plans");
const PLAN_TEXTS: Table<(Principal, Hash), Json> = Table::new("plan texts");
const FORGOTTEN: Table<Principal, ()> = Table::new("forgotten principals");
/// Each share's holder, the bytes used, and the limit that an administrator set.
const SHARES: Table<Share, (&str, u64, Option<u64>)> = Table::new("shares");
const LAST_USED: Table<HoldingName, Timestamp> = Table::new("last used");
/// What may be evicted, least recently used first.
const BY_AGE: Table<(Timestamp, HoldingName), ()> = Table::new("by age");
/// The share that pays for each item that has one, and whether the item is a bare upload.
const PAYERS: Table<HoldingName, (Share, bool)> = Table::new("payers");
/// What each share may drop, by the time from which it may.
const BY_SHARE: Table<(Share, Timestamp, HoldingName), ()> = Table::new("by share");
/// What may be evicted in each [`payers::Class`], least recently used first.
const BY_CLASS: Table<(u8, Timestamp, HoldingName), ()> = Table::new("by class");
/// Public results whose files are only in object storage, least recently used first.
const COLD: Table<(Timestamp, Hash), ()> = Table::new("cold results");
/// The blobs that have been sent to object storage or are lost, each with its [`overflow::Location`].
const LOCATIONS: Table<Hash, u8> = Table::new("overflown blobs");
/// Objects that object storage may hold, and that no result needs.
const OBJECTS_TO_DELETE: Table<Hash, ()> = Table::new("unwanted objects");
const WORKERS: Table<Principal, Json> = Table::new("workers");
/// Public results that are no longer stored, in the order that they left.
const TOMBSTONES: Table<Sequence, StoredTombstone> = Table::new("departed results");
const SESSIONS: Table<Sequence, u64> = Table::new("sessions");
/// The hints of withdrawn keys. Each withdrawal ends with a row that says how far it reaches.
const WITHDRAWN: Table<Timestamp, Hash> = Table::new("withdrawn");

/// What a row costs beyond its JSON, with the rows that index it. For a blob, its inode too.
const ROW_BYTES: u64 = 512;
/// A page of a list must fit a datagram.
const PAGE_BYTES: usize = 48 << 10;

const MIN_HASH: Hash = &[0; 32];
const MAX_HASH: Hash = &[0xff; 32];

pub struct Index {
    database: Arc<Database>,
    pages: Pages,
    writer: Writer,
    uses: Arc<Uses>,
}

impl Index {
    pub fn open(limits: &Limits) -> Result<Self> {
        let path = Path::new(layout::STORE).join("index.redb");
        let open = || {
            let (database, pages) = opening::open(&path)?;
            prepare(&database).map(|()| (Arc::new(database), pages))
        };
        let (database, pages) =
            open().with_context(|| format!("cannot open {}", path.display()))?;
        let uses = Arc::new(Uses::after(&Snapshot(database.begin_read()?))?);
        let writer = Writer::start(database.clone(), limits.clone(), uses.clone())?;
        Ok(Self { writer, database, pages, uses })
    }

    /// Reads the whole index from the disk, and mends what its mirror can. Mended damage is reported
    /// by every scrub, up to and including one with `repair` set.
    pub fn scrub(&self, repair: bool) -> IndexHealth {
        let health = self.pages.scrub();
        if repair {
            self.pages.clear_mended();
        }
        health
    }

    /// Marks an item as recently used, for eviction. The mark is written with the next change.
    pub fn touch(&self, item: Item) {
        self.uses.note(item);
    }

    /// Takes a public result off its share with the next change, as a trusted principal relies on it.
    pub fn adopt(&self, key: Key) {
        self.uses.note_adoption(key);
    }

    /// Whether an empty change would have work: recording uses, or evicting.
    pub fn needs_housekeeping(&self, limits: &Limits) -> Result<bool> {
        let view = self.read()?;
        Ok(self.uses.are_waiting()
            || view.number(payers::IS_FILLED)? == 0
            || eviction::next(&view, limits)?.is_some())
    }

    /// Whether a read may have to wait for the disk.
    pub fn exceeds_cache(&self) -> bool {
        self.pages.bytes() > opening::CACHE_BYTES as u64
    }

    /// The index as of the last commit. It waits for no writer.
    pub fn read(&self) -> Result<Snapshot> {
        Ok(Snapshot(self.database.begin_read()?))
    }
}

/// Writes nothing to an index that has every table, so that a store can start on a full disk.
fn prepare(database: &Database) -> Result<()> {
    let transaction = database.begin_write()?;
    let found = transaction.open_table(NUMBERS)?.get("format")?.map(|format| format.value());
    let tables = transaction.list_tables()?.count();
    match found {
        Some(FORMAT) => {}
        Some(other) => {
            bail!("it has format {other}, and this version of shippy reads only format {FORMAT}")
        }
        None => {
            transaction.open_table(NUMBERS)?.insert("format", FORMAT)?;
            transaction.open_table(NUMBERS)?.insert(payers::IS_FILLED, 1)?;
            transaction.open_table(NUMBERS)?.insert(withdrawals::STORE_ID, fastrand::u64(..))?;
        }
    }
    macro_rules! create {
        ($($table:ident)*) => { $(transaction.open_table($table)?;)* };
    }
    create!(BLOBS RIGHTS PUBLIC PROVENANCE CLAIMS CLAIM_RECORDS PENDING SUBSTITUTES LISTINGS);
    create!(MANIFESTS MANIFEST_USES FORGOTTEN SHARES LAST_USED BY_AGE WITHDRAWN);
    create!(PLANS PLAN_TEXTS COLD LOCATIONS OBJECTS_TO_DELETE WORKERS TOMBSTONES SESSIONS);
    create!(PAYERS BY_SHARE BY_CLASS);
    let is_unchanged = transaction.list_tables()?.count() == tables;
    if is_unchanged { Ok(transaction.abort()?) } else { Ok(transaction.commit()?) }
}

/// Where the next page of a list begins. It holds only half a key, since a whole key is the right to
/// fetch its result.
fn cursor(principal: Principal, key: &[u8; 32]) -> String {
    format!("{principal}/{}", &Digest(*key).to_string()[..32])
}

/// The table key from which to read after a [`cursor`]. Any other text starts at the first row.
fn resume(cursor: &str) -> (Principal, Digest) {
    let parsed = cursor.split_once('/').and_then(|(principal, key)| {
        Some((principal.parse().ok()?, format!("{key:f<64}").parse().ok()?))
    });
    parsed.unwrap_or((0, Digest(*MIN_HASH)))
}

/// As many rows as fit in a page. Each row comes with the cursor of the rows after it.
fn page<T: Serialize>(rows: impl Iterator<Item = Result<(String, T)>>) -> Result<Page<T>> {
    let (mut page, mut bytes) = (Page { rows: Vec::new(), next: None }, 0);
    for row in rows {
        let (after, row) = row?;
        bytes += serde_json::to_vec(&row)?.len() + 1;
        if bytes > PAGE_BYTES {
            return Ok(page);
        }
        page.rows.push(row);
        page.next = Some(after);
    }
    Ok(Page { next: None, ..page })
}

pub struct Snapshot(ReadTransaction);

/// A [`Snapshot`], or a [`Change`] with what it has done so far.
pub trait View {
    fn table<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: Table<K, V>,
    ) -> Result<impl ReadableTable<K, V>>;

    fn number(&self, name: &str) -> Result<u64> {
        Ok(self.table(NUMBERS)?.get(name)?.map_or(0, |number| number.value()))
    }

    /// Decodes a row of a table that holds JSON.
    fn json<K: redb::Key + 'static, T: DeserializeOwned>(
        &self,
        table: Table<K, Json>,
        key: K::SelfType<'_>,
    ) -> Result<Option<T>> {
        Ok(self
            .table(table)?
            .get(key)?
            .map(|row| serde_json::from_slice(row.value()))
            .transpose()?)
    }

    /// The hashes under which a principal has rows in a table.
    fn hashes_of<V: redb::Value + 'static>(
        &self,
        table: Table<(Principal, Hash), V>,
        principal: PrincipalId,
    ) -> Result<Vec<[u8; 32]>> {
        let all = (principal.0, MIN_HASH)..=(principal.0, MAX_HASH);
        self.table(table)?.range(all)?.map(|row| Ok(*row?.0.value().1)).collect()
    }
}

impl View for Snapshot {
    fn table<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: Table<K, V>,
    ) -> Result<impl ReadableTable<K, V>> {
        Ok(self.0.open_table(table)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_of_another_format_is_refused_and_left_as_it_is() {
        let backend = redb::backends::InMemoryBackend::new();
        let database = Database::builder().create_with_backend(backend).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(NUMBERS).unwrap().insert("format", 99).unwrap();
        transaction.commit().unwrap();

        assert!(prepare(&database).unwrap_err().to_string().contains("format 99"));
        assert_eq!(Snapshot(database.begin_read().unwrap()).number("format").unwrap(), 99);
    }
}
