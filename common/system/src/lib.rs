//! What the operating system contributes to a run: ELF files, the C runtime, and the identity of the
//! system image. It knows nothing of roots or recipes.

#![forbid(unsafe_code)]

pub mod elf;
pub mod image;
pub mod runtime;

use std::fs::{File, Metadata};
use std::os::unix::fs::OpenOptionsExt;
use std::{io, path::Path};

use rustix::fs::OFlags;

pub use runtime::c_library;

/// Opens a regular file for reading. Does not block if the path has been replaced by a FIFO.
pub fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let file =
        File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        Ok((file, metadata))
    } else {
        Err(io::Error::other("not a regular file"))
    }
}
