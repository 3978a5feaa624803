//! A fixed-size map from digest to digest in one file, which any number of processes use without a
//! lock. It may forget, and a torn or damaged slot reads as empty, so it never gives a wrong answer.

use std::fs::File;
use std::os::unix::fs::FileExt;

use shippy_unit::Digest;

const BUCKETS: u64 = 1 << 14;
const WAYS: usize = 4;
/// A slot holds the key's first bytes (the tag), the value, and a checksum of the whole key and the value.
const TAG: usize = 8;
const SLOT: usize = 56;

pub struct Table(File);

fn slot_for(key: Digest, value: Digest) -> [u8; SLOT] {
    let mut slot = [0; SLOT];
    slot[..TAG].copy_from_slice(&key.0[..TAG]);
    slot[TAG..TAG + 32].copy_from_slice(&value.0);
    slot[TAG + 32..]
        .copy_from_slice(&blake3::keyed_hash(&key.0, &value.0).as_bytes()[..SLOT - TAG - 32]);
    slot
}

impl Table {
    /// `file` is open for reading and writing. It grows to 3.5 MiB at most.
    pub fn over(file: File) -> Self {
        Self(file)
    }

    fn bucket(&self, key: Digest) -> (u64, [[u8; SLOT]; WAYS]) {
        let number = u64::from(u16::from_le_bytes([key.0[TAG], key.0[TAG + 1]])) % BUCKETS;
        let (offset, mut slots) = (number * (SLOT * WAYS) as u64, [[0; SLOT]; WAYS]);
        // Past the end of the file, and after an error, the slots stay empty.
        let _ = self.0.read_at(slots.as_flattened_mut(), offset);
        (offset, slots)
    }

    pub fn get(&self, key: Digest) -> Option<Digest> {
        let slot = self.bucket(key).1.into_iter().find(|slot| slot[..TAG] == key.0[..TAG])?;
        let value = Digest(slot[TAG..TAG + 32].try_into().ok()?);
        (slot == slot_for(key, value)).then_some(value)
    }

    /// Buckets are ordered newest first, so a full one evicts its oldest entry.
    pub fn set(&self, key: Digest, value: Digest) {
        let (offset, mut slots) = self.bucket(key);
        let replaced =
            slots.iter().position(|slot| slot[..TAG] == key.0[..TAG]).unwrap_or(WAYS - 1);
        slots[..=replaced].rotate_right(1);
        slots[0] = slot_for(key, value);
        let _ = self.0.write_at(slots.as_flattened(), offset);
    }
}
