//! Hashing content, compressing it and placing it in files, for the box, the worker and the client.
//!
//! Content is written under a temporary name and then renamed, so a file that has a blob's name is
//! whole. Where blobs live, when they are synced and who may read them is left to the caller.

mod allocator;
mod compress;
mod decompress;
mod delta;
pub mod folder_archive;
mod form;
mod metadata;
mod readers;
mod temp;
mod writer;

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use shippy_unit::{Blob, BlobId};

pub use allocator::{release_free_pages, release_large_buffers};
pub use compress::{compress, compress_file, pack};
pub use decompress::{Decompressor, declared_size, decompress, is_bad_content};
pub use delta::{Loaded, MAX_DELTA_BYTES};
pub use form::{Form, Part};
pub use metadata::{ARCHIVE_MAGIC, Metadata};
use readers::Section;
pub use readers::Spliced;
pub use temp::{TempFile, TempPath};
pub use writer::BlobWriter;

/// How much of a blob is in memory at a time.
pub const CHUNK_BYTES: usize = 256 << 10;

pub fn hash(content: impl io::Read) -> io::Result<BlobId> {
    Ok(blake3::Hasher::new().update_reader(content)?.finalize().into())
}

pub fn hash_file(path: &Path) -> io::Result<BlobId> {
    hash(File::open(path)?)
}

/// A blob's name in a cache's folder. Hard links share their mode, so each mode has its own file.
pub fn file_name(blob: Blob) -> String {
    format!("{}{}", blob.digest, if blob.executable { ".x" } else { "" })
}

/// Makes a file readable by all and writable by none, whatever the umask, and sets its time.
pub fn seal(file: &File, executable: bool, modified: SystemTime) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(if executable { 0o555 } else { 0o444 }))?;
    file.set_modified(modified)
}
