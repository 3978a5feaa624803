//! The forms that a blob has on a box's disk, in object storage and in a compressed download.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use shippy_unit::BlobId;

use crate::{Decompressor, Loaded, Section, Spliced, hash};

/// Two of the magic numbers of zstd frames that decoders skip.
const PACKED: u32 = 0x184d_2a53;
const DELTA: u32 = 0x184d_2a54;

/// The skippable frame with which a packed blob starts. PROTOCOL.md gives its layout.
pub(crate) struct Header {
    pub size: u64,
    /// Of the header and all frames.
    pub length: u64,
    /// The digest of the frames.
    pub checksum: BlobId,
    pub part: Option<Part>,
    /// The blob that a delta was compressed against. A delta has no part.
    pub base: Option<BlobId>,
}

/// Content that has a frame to itself, so that it can be left out for a reader who has it as a blob.
pub struct Part {
    pub digest: BlobId,
    /// Its offset in the content.
    pub at: u64,
    /// Where its frame is, in the packed blob.
    pub frame: Range<u64>,
}

impl Header {
    pub const BYTES: usize = 144;

    /// It ends with a hash of itself and the blob's digest. No content can hold a hash of its own digest,
    /// so no raw blob is ever taken for a packed one.
    pub fn to_bytes(&self, digest: BlobId) -> Vec<u8> {
        let no_part = Part { digest: self.base.unwrap_or(BlobId([0; 32])), at: 0, frame: 0..0 };
        let magic = if self.base.is_some() { DELTA } else { PACKED };
        let Part { digest: part, at, frame } = self.part.as_ref().unwrap_or(&no_part);
        let start = [magic, Self::BYTES as u32 - 8].map(u32::to_le_bytes);
        let numbers = [self.size, self.length, *at, frame.start, frame.end].map(u64::to_le_bytes);
        let fields =
            [start.as_flattened(), numbers.as_flattened(), &part.0, &self.checksum.0].concat();
        [&fields[..], blake3::keyed_hash(&digest.0, &fields).as_bytes()].concat()
    }

    fn parse(bytes: &[u8], digest: BlobId) -> Option<Self> {
        let number =
            |index: usize| Some(u64::from_le_bytes(*bytes.get(8 * index..)?.first_chunk()?));
        let hash = |at: usize| Some(BlobId(*bytes.get(at..)?.first_chunk()?));
        let part = Part { digest: hash(48)?, at: number(3)?, frame: number(4)?..number(5)? };
        let base = bytes.starts_with(&DELTA.to_le_bytes()).then_some(part.digest);
        let part = (base.is_none() && !part.frame.is_empty()).then_some(part);
        let header = Self { size: number(1)?, length: number(2)?, checksum: hash(80)?, part, base };
        let frames = Self::BYTES as u64..header.length;
        let is_inside = |it: &Part| frames.start <= it.frame.start && it.frame.end <= frames.end;
        let is_sound = !frames.is_empty()
            && header.length < header.size
            && header.part.as_ref().is_none_or(is_inside);
        (is_sound && header.to_bytes(digest) == bytes).then_some(header)
    }
}

/// What the first bytes of a stored or downloaded blob say. It is either *raw*, or *packed*: a header
/// and zstd frames, which together are shorter than the content. Nothing in it is to be believed until the
/// content has been hashed.
pub struct Form {
    head: Vec<u8>,
    length: u64,
    header: Option<Header>,
}

impl Form {
    pub const HEAD_BYTES: u64 = Header::BYTES as u64;

    /// `head` is the first [`Self::HEAD_BYTES`] of `length` bytes, or all if there are fewer.
    pub fn new(digest: BlobId, head: Vec<u8>, length: u64) -> Self {
        let header = Header::parse(&head, digest).filter(|header| length <= header.length);
        Self { head, length, header }
    }

    pub fn of_file(digest: BlobId, file: &File) -> io::Result<Self> {
        let mut head = Vec::with_capacity(Header::BYTES);
        Section::new(file, 0..Self::HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self::new(digest, head, file.metadata()?.len()))
    }

    pub fn is_packed(&self) -> bool {
        self.header.is_some()
    }

    /// Of the bytes in this form.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Of the content.
    pub fn size(&self) -> u64 {
        self.header.as_ref().map_or(self.length, |header| header.size)
    }

    pub fn part(&self) -> Option<&Part> {
        self.header.as_ref()?.part.as_ref()
    }

    /// Whether nothing is missing from it, as far as its length shows.
    pub fn is_whole(&self) -> bool {
        self.header.as_ref().is_none_or(|header| header.length == self.length)
    }

    /// The part whose frame the sender has left out.
    fn omitted(&self) -> Option<&Part> {
        self.part().filter(|_| !self.is_whole())
    }

    /// The blob that it was compressed against, if it is a delta.
    pub fn base(&self) -> Option<BlobId> {
        self.header.as_ref()?.base
    }

    /// The other blob without which its content cannot be read.
    pub fn needs(&self) -> Option<BlobId> {
        self.base().or(self.omitted().map(|part| part.digest))
    }

    /// Whether `file`, which has this form, is as it was written. That is quicker than decompressing it.
    pub fn is_unchanged(&self, digest: BlobId, file: &File) -> io::Result<bool> {
        let (start, expected) =
            self.header.as_ref().map_or((0, digest), |it| (Self::HEAD_BYTES, it.checksum));
        Ok(hash(Section::new(file, start..self.length))? == expected)
    }

    /// The content, which is never longer than [`Self::size`]. `rest` is what follows the head, and `part`
    /// holds the part that was left out, if one was.
    pub fn content<'a>(
        self,
        rest: impl Read + Send + 'a,
        part: Option<File>,
    ) -> io::Result<Box<dyn Read + Send + 'a>> {
        let size = self.size();
        if !self.is_packed() {
            return Ok(Box::new(io::Cursor::new(self.head).chain(rest).take(size)));
        }
        let content = Decompressor::new(rest, size)?;
        Ok(match self.omitted().zip(part) {
            Some((Part { at, .. }, part)) => Box::new(Spliced::new(content, *at, part).take(size)),
            None => Box::new(content),
        })
    }

    /// Like [`Self::content`], for a delta.
    pub fn delta_content<R: Read>(self, rest: R, base: &Loaded) -> io::Result<Decompressor<'_, R>> {
        Decompressor::with_base(rest, self.size(), &base.content)
    }

    /// The content of `file`, which has this form.
    pub fn content_of(self, file: File) -> io::Result<Box<dyn Read + Send>> {
        let rest = Section::new(file, Self::HEAD_BYTES..self.length);
        self.content(rest, None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn file_of(content: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).and_then(|()| io::Seek::rewind(&mut file)).unwrap();
        file
    }

    fn all(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    }

    fn packed(content: &[u8]) -> Vec<u8> {
        let (to, digest) = (file_of(b""), BlobId::of_bytes(content));
        assert!(crate::pack(&file_of(content), digest, &to, |_| Ok(())).unwrap());
        all(Section::new(to, 0..u64::MAX))
    }

    #[test]
    fn a_library_is_read_with_or_without_the_frame_of_its_metadata() {
        // The marks fall on either side of the end of a chunk, and across it.
        for padding in crate::CHUNK_BYTES - 24..crate::CHUNK_BYTES {
            let metadata = [b"rust\0\0\0", &vec![1; padding][..], b"rust-end-file"].concat();
            let library =
                [b"!<arch>\nlib.rmeta", &vec![2; padding][..], &metadata, b"code"].concat();
            let (digest, mut bytes) = (BlobId::of_bytes(&library), packed(&library));
            assert!(zstd::decode_all(&bytes[..]).unwrap() == library);

            let whole = Form::of_file(digest, &file_of(&bytes)).unwrap();
            let Part { digest: part, frame, .. } = whole.part().unwrap();
            assert!(*part == BlobId::of_bytes(&metadata) && whole.omitted().is_none());
            bytes.drain(frame.start as usize..frame.end as usize);
            let cut = Form::of_file(digest, &file_of(&bytes)).unwrap();
            let content = cut.content(&bytes[Header::BYTES..], Some(file_of(&metadata)));
            assert!(all(content.unwrap()) == library);
        }
    }

    #[test]
    fn a_raw_blob_that_is_another_blobs_packed_form_stays_raw() {
        let content = packed(&[0; 1000]);
        let form = Form::of_file(BlobId::of_bytes(&content), &file_of(&content)).unwrap();
        assert_eq!(all(form.content_of(file_of(&content)).unwrap()), content);
    }

    #[test]
    fn a_change_to_any_byte_is_noticed() {
        let (digest, sound) = (BlobId::of_bytes(&[0; 1000]), packed(&[0; 1000]));
        for at in 0..=sound.len() {
            let mut bytes = sound.clone();
            bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= 1);
            let file = file_of(&bytes);
            let is_unchanged = Form::of_file(digest, &file).unwrap().is_unchanged(digest, &file);
            assert_eq!(is_unchanged.unwrap(), at == sound.len(), "{at}");
        }
    }
}
