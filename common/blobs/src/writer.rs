//! Receiving a blob from a sender who may send other bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use shippy_unit::BlobId;

use crate::{CHUNK_BYTES, TempFile, is_bad_content};

/// Hashes content while it writes it. It gives up the file only if the digest is the expected one.
pub struct BlobWriter {
    temp: TempFile,
    hasher: blake3::Hasher,
}

impl BlobWriter {
    /// `temp` is empty.
    pub fn new(temp: TempFile) -> Self {
        Self { temp, hasher: blake3::Hasher::new() }
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.temp.file.write_all(bytes)
    }

    pub fn size(&self) -> u64 {
        self.hasher.count()
    }

    /// `None` if the content has another digest. The file is then removed.
    pub fn finish(self, expected: BlobId) -> Option<TempFile> {
        (BlobId::from(self.hasher.finalize()) == expected).then_some(self.temp)
    }

    /// Appends all of `content`, and finishes. `None` also if that cannot be decompressed.
    pub fn receive(
        mut self,
        mut content: impl Read,
        expected: BlobId,
    ) -> io::Result<Option<TempFile>> {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            match content.read(&mut chunk) {
                Ok(0) => return Ok(self.finish(expected)),
                Err(error) if is_bad_content(&error) => return Ok(None),
                length => self.append(&chunk[..length?])?,
            }
        }
    }

    /// What was written, to be read from its start. The file has no name any more.
    pub fn into_unchecked(mut self) -> io::Result<File> {
        self.temp.file.rewind().map(|()| self.temp.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_content_with_the_expected_digest_stays() {
        let folder = tempfile::tempdir().unwrap();
        let expected = BlobId::of_bytes(b"one two");
        let receive = |last: &[u8]| {
            let mut writer = BlobWriter::new(TempFile::create_in(folder.path(), 0o600).unwrap());
            writer.append(b"one ").and_then(|()| writer.append(last)).unwrap();
            writer.finish(expected)
        };
        assert!(receive(b"six").is_none());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);

        let (mut temp, blob) = (receive(b"two").unwrap(), folder.path().join("blob"));
        temp.path.persist(&folder.path().join("missing/blob")).unwrap_err();
        temp.path.persist(&blob).unwrap();
        drop(temp);
        assert_eq!(crate::hash_file(&blob).unwrap(), expected);
    }
}
