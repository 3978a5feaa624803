//! An `.rlib` contains its crate's `.rmeta` byte for byte, so whoever has that file need not be sent it again.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use shippy_unit::BlobId;

use crate::{CHUNK_BYTES, Section, hash};

pub const ARCHIVE_MAGIC: &[u8; 8] = b"!<arch>\n";
/// The archive's member, and the marks with which rustc begins and ends the metadata in it.
const MEMBER: &[u8] = b"lib.rmeta";
const START: &[u8] = b"rust\0\0\0";
const END: &[u8] = b"rust-end-file";

/// The part of a library that looks like its metadata. A wrong guess costs only the saving, since no
/// other file then has its digest.
pub struct Metadata {
    pub digest: BlobId,
    pub range: Range<u64>,
}

impl Metadata {
    pub fn find(library: &File) -> io::Result<Option<Self>> {
        let mut magic = [0; ARCHIVE_MAGIC.len()];
        if library.read_at(&mut magic, 0)? > 0
            && magic == *ARCHIVE_MAGIC
            && let Some(member) = search(library, 0, MEMBER)?
            && let Some(start) = search(library, member, START)?
            && let Some(end) = search(library, start, END)?
        {
            let range = start..end + END.len() as u64;
            return Ok(Some(Self { digest: hash(Section::new(library, range.clone()))?, range }));
        }
        Ok(None)
    }
}

/// Where `needle` first occurs in `file`, from the offset `at`.
fn search(file: &File, mut at: u64, needle: &[u8]) -> io::Result<Option<u64>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    loop {
        chunk.clear();
        Section::new(file, at..at + CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
        match memchr::memmem::find(&chunk, needle) {
            None if chunk.len() == CHUNK_BYTES => at += (CHUNK_BYTES - needle.len()) as u64,
            found => return Ok(found.map(|found| at + found as u64)),
        }
    }
}
