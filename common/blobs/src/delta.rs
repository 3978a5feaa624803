//! Compressing a blob against another. Every build script and every macro holds the standard library, so
//! one of them is a quarter to a half as long to a reader who has another.

use std::io::{self, Read};

use shippy_unit::BlobId;
use zstd::zstd_safe::{self, CCtx, CParameter};

use crate::form::Header;

/// The most that either blob may have. Both are in memory, at each end.
pub const MAX_DELTA_BYTES: u64 = 10 << 20;
pub(crate) const DELTA_WINDOW_LOG: u32 = 24;

/// A blob that is small enough for a delta, in memory.
pub struct Loaded {
    digest: BlobId,
    pub(crate) content: Vec<u8>,
}

impl Loaded {
    /// `None` if the content is too large, or has another digest.
    pub fn read(digest: BlobId, size: u64, mut reader: impl Read) -> Option<Self> {
        let mut content = vec![0; (size <= MAX_DELTA_BYTES).then_some(size as usize)?];
        reader.read_exact(&mut content).ok()?;
        (BlobId::of_bytes(&content) == digest).then_some(Self { digest, content })
    }

    /// This blob in a packed [`Form`](crate::Form) that needs `base`. It fails unless that has fewer than
    /// `limit` bytes, which must be less than the blob's size.
    pub fn delta(&self, base: &Self, limit: u64) -> io::Result<Vec<u8>> {
        let failed = |code| io::Error::other(zstd_safe::get_error_name(code));
        let mut context = CCtx::create();
        for parameter in [
            CParameter::CompressionLevel(1),
            CParameter::WindowLog(DELTA_WINDOW_LOG),
            CParameter::EnableLongDistanceMatching(true),
        ] {
            context.set_parameter(parameter).map_err(failed)?;
        }
        context.ref_prefix(&base.content).map_err(failed)?;
        let mut frame = Vec::with_capacity((limit as usize).saturating_sub(Header::BYTES + 1));
        context.compress2(&mut frame, &self.content).map_err(failed)?;
        let (size, length) = (self.content.len() as u64, (Header::BYTES + frame.len()) as u64);
        let checksum = BlobId::of_bytes(&frame);
        let header = Header { size, length, checksum, part: None, base: Some(base.digest) };
        Ok([header.to_bytes(self.digest), frame].concat())
    }
}
