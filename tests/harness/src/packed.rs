//! Content that does not compress, and frames that expand without end.

use shippy_unit::BlobId;

/// Bytes that no compression shortens.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Half a megabyte of frames that hold 16 GiB of zeros, and do not say so.
pub fn bomb() -> Vec<u8> {
    zstd::encode_all(&vec![0; 64 << 20][..], 1).unwrap().repeat(256)
}

/// A frame that decoders skip.
pub fn skippable(content: &[u8]) -> Vec<u8> {
    [&0x184d_2a53u32.to_le_bytes()[..], &(content.len() as u32).to_le_bytes(), content].concat()
}

/// Any frames under the header of a packed blob, as PROTOCOL.md lays it out.
pub fn forged(digest: BlobId, size: u64, frames: &[u8]) -> Vec<u8> {
    let mut header = skippable(&[0; 136]);
    header[8..24]
        .copy_from_slice([size, 144 + frames.len() as u64].map(u64::to_le_bytes).as_flattened());
    let tag = blake3::keyed_hash(&digest.0, &header[..112]);
    [&header[..112], tag.as_bytes(), frames].concat()
}

/// A command's prefix that caps the memory of each of its processes, and the size of their files.
pub fn capped(memory_mebibytes: u64) -> [String; 3] {
    let memory = format!("--data={}:", memory_mebibytes << 20);
    ["prlimit".into(), memory, format!("--fsize={}:", 128 << 20)]
}
