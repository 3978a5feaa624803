//! Compressing with zstd.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use shippy_unit::BlobId;

use crate::form::{Header, Part};
use crate::{CHUNK_BYTES, Metadata, Section, hash};

/// For what is sent once.
const TRANSFER_LEVEL: i32 = 3;
/// For what is kept, and sent many times. On compiled Rust it saves a tenth more, in three times as long.
const STORAGE_LEVEL: i32 = 7;
/// What a reader must keep in memory is 2 MiB.
const WINDOW_LOG: u32 = 21;
/// A shorter message fits in a packet or two as it is.
const MIN_MESSAGE_BYTES: usize = 2 << 10;

/// A message as one frame that states its size, or `None` if that would gain little.
pub fn compress(message: &[u8]) -> Option<Vec<u8>> {
    let frame = (message.len() >= MIN_MESSAGE_BYTES).then(|| zstd::bulk::compress(message, 1));
    frame?.ok().filter(|frame| frame.len() < message.len())
}

/// Writes one frame. `progress` is told the size of each chunk of content, and can stop the work.
fn write_frame(
    (file, range): (&File, Range<u64>),
    level: i32,
    to: &File,
    progress: &mut impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(to, level)?;
    encoder.window_log(WINDOW_LOG)?;
    encoder.set_pledged_src_size(Some(range.end - range.start))?;
    let mut chunk = vec![0; CHUNK_BYTES.min((range.end - range.start) as usize)];
    let mut content = Section::new(file, range);
    while let length @ 1.. = content.read(&mut chunk)? {
        progress(length as u64)?;
        encoder.write_all(&chunk[..length])?;
    }
    encoder.finish().map(drop)
}

/// Appends the frames of all of `raw` but the range `omitted`, for an upload.
pub fn compress_file(
    raw: &File,
    omitted: Option<Range<u64>>,
    to: &File,
    mut progress: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    let size = raw.metadata()?.len();
    let before = omitted.as_ref().map(|omitted| 0..omitted.start);
    let mut ranges = before.into_iter().chain(Some(omitted.map_or(0, |it| it.end)..size));
    ranges.try_for_each(|range| write_frame((raw, range), TRANSFER_LEVEL, to, &mut progress))
}

/// Writes a blob's packed [`Form`](crate::Form) to the empty file `to`. False if that is no shorter than
/// `raw`, and so must not be used. The same content always gives the same bytes.
pub fn pack(
    raw: &File,
    digest: BlobId,
    mut to: &File,
    mut progress: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<bool> {
    let size = raw.metadata()?.len();
    to.write_all(&[0; Header::BYTES])?;
    let mut append = |range| {
        write_frame((raw, range), STORAGE_LEVEL, to, &mut progress)?;
        to.stream_position()
    };
    let part = match Metadata::find(raw)? {
        Some(Metadata { digest, range }) => {
            let (start, end) = (append(0..range.start)?, append(range.clone())?);
            append(range.end..size)?;
            Some(Part { digest, at: range.start, frame: start..end })
        }
        None => append(0..size).map(|_| None)?,
    };
    let length = to.stream_position()?;
    let checksum = hash(Section::new(to, Header::BYTES as u64..length))?;
    to.write_all_at(&Header { size, length, checksum, part, base: None }.to_bytes(digest), 0)?;
    Ok(length < size)
}
