//! Values too large for a datagram, as sealed memory files.
//!
//! The seals mean that the sender cannot change or resize a document once the receiver has it, and
//! that reading it cannot block as a pipe or a network file could.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, ijson};

const IMMUTABLE: SealFlags = SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK);

/// A document that holds `value` as JSON.
pub fn seal<T: Serialize + ?Sized>(value: &T) -> Result<OwnedFd, Error> {
    seal_bytes(&ijson::to_vec(value)?)
}

/// A document that holds `bytes`. Its file offset is at the start.
pub fn seal_bytes(bytes: &[u8]) -> Result<OwnedFd, Error> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create(c"shippy-document", flags)?);
    file.write_all(bytes)?;
    rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(0))?;
    rustix::fs::fcntl_add_seals(&file, IMMUTABLE | SealFlags::SEAL)?;
    Ok(file.into())
}

/// The value in a document of at most `limit` bytes, checked as I-JSON.
pub fn read<T: DeserializeOwned>(document: impl AsFd, limit: usize) -> Result<T, Error> {
    Ok(ijson::from_slice(&read_bytes(document, limit)?)?)
}

/// The whole of a document of at most `limit` bytes, wherever its file offset is.
pub fn read_bytes(document: impl AsFd, limit: usize) -> Result<Vec<u8>, Error> {
    if !rustix::fs::fcntl_get_seals(&document).is_ok_and(|seals| seals.contains(IMMUTABLE)) {
        return Err(Error::NotSealed);
    }
    let file = File::from(document.as_fd().try_clone_to_owned()?);
    let length = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    if length > limit {
        return Err(Error::TooLarge { limit });
    }
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
