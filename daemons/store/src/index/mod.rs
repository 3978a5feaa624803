//! The redb index: its tables, and reading them. [`Change`] writes them.

pub mod claims;
pub mod listings;
pub mod results;
pub mod rights;
mod writer;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition};
use shippy_daemon::layout;

pub use writer::Change;
use writer::Writer;

/// Raised whenever a table's meaning changes.
const FORMAT: u64 = 1;
/// The kernel caches the file as well.
const CACHE_BYTES: usize = 8 << 20;

/// A digest or a key.
type Hash = &'static [u8; 32];
type Principal = u64;
/// Counts up through all that is recorded, and so orders it.
type Sequence = u64;
type Json = &'static [u8];
type Table<K, V> = TableDefinition<'static, K, V>;
/// The digests of a result's files, and the result.
type StoredResult = (Vec<Hash>, Json);
/// Who is shown it, the recipe, and the principal that it counts against.
type ListingName = (Principal, Hash, Principal);
/// Whether that principal was trusted, when it last changed, and manifests with their hints.
type StoredListing = (bool, Sequence, Vec<(Hash, Vec<Hash>)>);

const NUMBERS: Table<&str, u64> = Table::new("numbers");
/// Each blob's size, and how many rights and public results hold it.
const BLOBS: Table<Hash, (u64, u64)> = Table::new("blobs");
const RIGHTS: Table<(Principal, Hash), ()> = Table::new("rights");
const PUBLIC: Table<Hash, StoredResult> = Table::new("public results");
const PROVENANCE: Table<Hash, Json> = Table::new("provenance");
const CLAIMS: Table<(Principal, Hash), StoredResult> = Table::new("claims");
const PENDING: Table<(Principal, Sequence), Json> = Table::new("pending claims");
const VERDICTS: Table<(Principal, Sequence), Json> = Table::new("verdicts");
const STAND_INS: Table<(Principal, Hash), Json> = Table::new("stand-ins");
const LISTINGS: Table<ListingName, StoredListing> = Table::new("listings");
const MANIFESTS: Table<(ListingName, Hash), Json> = Table::new("manifests");
const FORGOTTEN: Table<Principal, ()> = Table::new("forgotten principals");

const LEAST: Hash = &[0; 32];
const GREATEST: Hash = &[0xff; 32];

pub struct Index {
    database: Arc<Database>,
    writer: Writer,
}

impl Index {
    pub fn open() -> Result<Self> {
        let path = Path::new(layout::STORE).join("index.redb");
        let open = || {
            let database = Database::builder().set_cache_size(CACHE_BYTES).create(&path)?;
            prepare(&database).map(|()| Arc::new(database))
        };
        let database = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { writer: Writer::start(database.clone())?, database })
    }

    /// The index as of the last commit. It waits for no writer.
    pub fn read(&self) -> Result<Snapshot> {
        Ok(Snapshot(self.database.begin_read()?))
    }

    /// Makes a change, and returns once it is on disk. Changes that wait together share a commit,
    /// and an error undoes them all: return a refusal as a value, before changing anything.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Change) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(change).await
    }

    /// Finishes the changes under way.
    pub fn stop_writing(&self) {
        self.writer.stop();
    }
}

fn prepare(database: &Database) -> Result<()> {
    let transaction = database.begin_write()?;
    let found = transaction.open_table(NUMBERS)?.insert("format", FORMAT)?.map(|old| old.value());
    if let Some(other) = found.filter(|&found| found != FORMAT) {
        bail!("it has format {other}, and this version of shippy reads only format {FORMAT}");
    }
    transaction.open_table(BLOBS)?;
    transaction.open_table(RIGHTS)?;
    transaction.open_table(PUBLIC)?;
    transaction.open_table(PROVENANCE)?;
    transaction.open_table(CLAIMS)?;
    transaction.open_table(PENDING)?;
    transaction.open_table(VERDICTS)?;
    transaction.open_table(STAND_INS)?;
    transaction.open_table(LISTINGS)?;
    transaction.open_table(MANIFESTS)?;
    transaction.open_table(FORGOTTEN)?;
    Ok(transaction.commit()?)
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
