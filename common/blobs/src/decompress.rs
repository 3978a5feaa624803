//! The one way in which anything is decompressed: as a stream, within bounds on memory, output and time.

use std::io::{self, BufReader, ErrorKind, Read, Take};

use crate::CHUNK_BYTES;
use crate::delta::DELTA_WINDOW_LOG;

/// The largest window that a frame may ask for is 8 MiB, as for HTTP's `zstd` coding (RFC 9659).
const MAX_WINDOW_LOG: u32 = 23;
/// How far the input may be ahead of the output. It covers zstd's largest block and the read buffer.
const MAX_LEAD_BYTES: u64 = 512 << 10;
/// The input may also be longer than the output by one part in this many.
const GROWTH_DIVISOR: u64 = 16;

/// Reads the content of zstd frames that anyone may have made.
///
/// It fails with `FileTooLarge` once the content is over its limit, and with `InvalidData` if the frames
/// are malformed, need a large window, or go on and on without content.
pub struct Decompressor<'a, R> {
    decoder: zstd::Decoder<'a, BufReader<Take<R>>>,
    room: u64,
}

impl<'a, R: Read> Decompressor<'a, R> {
    pub fn new(frames: R, limit: u64) -> io::Result<Self> {
        let mut decoder = zstd::Decoder::new(frames.take(MAX_LEAD_BYTES))?;
        decoder.window_log_max(MAX_WINDOW_LOG)?;
        Ok(Self { decoder, room: limit })
    }

    /// For a delta's frame, whose window must span the whole blob.
    pub(crate) fn with_base(frame: R, limit: u64, base: &'a [u8]) -> io::Result<Self> {
        let frame = BufReader::with_capacity(CHUNK_BYTES, frame.take(MAX_LEAD_BYTES));
        let mut decoder = zstd::Decoder::with_ref_prefix(frame, base)?;
        decoder.window_log_max(DELTA_WINDOW_LOG)?;
        Ok(Self { decoder, room: limit })
    }
}

impl<R: Read> Read for Decompressor<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.decoder.read(buffer);
        let frames = self.decoder.get_mut().get_mut();
        let length = match read {
            Err(error) if error.raw_os_error().is_some() => return Err(error),
            Ok(0) | Err(_) if frames.limit() == 0 => {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "its frames are mostly padding",
                ));
            }
            read => read.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))? as u64,
        };
        frames.set_limit(frames.limit() + length + length / GROWTH_DIVISOR);
        let too_large = || io::Error::new(ErrorKind::FileTooLarge, "it expands past its limit");
        self.room = self.room.checked_sub(length).ok_or_else(too_large)?;
        Ok(length as usize)
    }
}

/// Whether an error is about what was read, and not about this machine.
pub fn is_bad_content(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::FileTooLarge)
        && error.raw_os_error().is_none()
}

/// The size of the content, if there is just one frame and it states that.
pub fn declared_size(frames: &[u8]) -> Option<u64> {
    let is_alone = zstd::zstd_safe::find_frame_compressed_size(frames) == Ok(frames.len());
    zstd::zstd_safe::get_frame_content_size(frames).ok().flatten().filter(|_| is_alone)
}

/// The content of `frames`, which is at most `limit` bytes.
pub fn decompress(frames: &[u8], limit: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    Decompressor::new(frames, limit)?.read_to_end(&mut content).map(|_| content)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn content_is_read_up_to_its_limit_and_no_further() {
        let content = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20));
        let frames = zstd::encode_all(&content[..], 1).unwrap();
        assert!(decompress(&frames, 3 << 20).unwrap() == content);
        assert_eq!(decompress(&frames, (3 << 20) - 1).unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert!(is_bad_content(&decompress(&frames[..99], u64::MAX).unwrap_err()));
    }

    #[test]
    fn a_large_window_is_refused() {
        for (window_log, is_read) in [(23, true), (24, false)] {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            encoder.window_log(window_log).and_then(|()| encoder.write_all(b"text")).unwrap();
            assert_eq!(decompress(&encoder.finish().unwrap(), 4).is_ok(), is_read);
        }
    }

    #[test]
    fn frames_that_yield_nothing_are_not_read_to_their_end() {
        let skippable = [0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0];
        for frame in [&zstd::encode_all(io::empty(), 1).unwrap()[..], &skippable] {
            let error = decompress(&frame.repeat(1 << 20), u64::MAX).unwrap_err();
            assert!(error.to_string().contains("padding"), "{error}");
        }
    }
}
