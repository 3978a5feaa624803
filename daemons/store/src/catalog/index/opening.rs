//! Opening the index. All of it is verified first, and the mirror takes the place of a damaged one.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use redb::{Database, DatabaseError, StorageError};
use shippy_ipc::records::IndexHealth;

use super::pages::Pages;

/// Enough for the inner pages of a million results. The kernel caches the rest.
pub const CACHE_BYTES: usize = 96 << 20;

/// An index that is absent is made anew, whatever its mirror holds: that is how an operator starts over.
pub fn open(path: &Path) -> Result<(Database, Pages)> {
    let open = |path: &Path| {
        File::options().read(true).write(true).create(true).truncate(false).open(path)
    };
    let mirror = open(&path.with_extension("mirror")).context("cannot open its mirror")?;
    if !path.try_exists()? {
        mirror.set_len(0)?;
    }
    let main = open(path)?;
    match main.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another store has it open"),
        locked => locked?,
    }
    let recovery = IndexHealth::RECOVERY;
    let (database, pages) = match verify(&main, &mirror) {
        Err(damage) if is_damage(&damage) => {
            if !holds_a_page(&mirror)? {
                bail!("it is damaged ({damage}), and has no mirror: {recovery}");
            }
            match verify(&mirror, &main) {
                Err(error) if is_damage(&error) => {
                    bail!("it is damaged ({damage}), and so is its mirror: {recovery}")
                }
                // With the two files' roles exchanged, a scrub writes the mirror over the index.
                verified => _ = verified?.1.scrub(),
            }
            let (database, pages) = verify(&main, &mirror).context("cannot mend it")?;
            pages.note_mended("the index");
            (database, pages)
        }
        verified => verified?,
    };
    pages.scrub();
    Ok((database, pages))
}

fn holds_a_page(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.len() >= super::pages::PAGE as u64)
}

/// Opens `main`, and has redb check every page in use against its checksums.
fn verify(main: &File, mirror: &File) -> Result<(Database, Pages), DatabaseError> {
    // redb would take it for a new index.
    if !holds_a_page(main)? && (main.metadata()?.len() > 0 || holds_a_page(mirror)?) {
        return Err(StorageError::Corrupted("it has been cut short".into()).into());
    }
    let (pages, mut builder) = (Pages::new(main, mirror)?, Database::builder());
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    Ok((builder.create_with_backend(pages.clone())?, pages))
}

/// Whether an error shows that the file's content is bad. A full disk, for one, does not.
fn is_damage(error: &DatabaseError) -> bool {
    match error {
        DatabaseError::Storage(StorageError::Io(error)) => {
            matches!(error.raw_os_error(), None | Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN))
        }
        _ => true,
    }
}
