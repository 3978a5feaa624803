//! Builds an ELF shared library with no code and no symbols, which any dynamic loader accepts.

use object::elf::{
    DT_HASH, DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMENT, DT_SYMTAB, ELFCLASS64, ET_DYN, PF_R, PF_W,
    PT_DYNAMIC, PT_GNU_STACK, PT_LOAD,
};

/// How much of a program's ELF header [`matching`] needs.
pub const HEADER_BYTES: usize = 64;

/// The file offsets of the library's parts. The symbol table and the string table are zeroes.
const DYNAMIC: u64 = 256;
const HASH: u64 = 384;
const TABLES: u64 = 448;
const END: u64 = 512;
/// The largest page size.
const ALIGNMENT: u64 = 64 << 10;

/// An empty library with the ELF class and machine of the little-endian program that has this header.
pub fn matching(header: &[u8; HEADER_BYTES]) -> Vec<u8> {
    let is_64_bit = header[4] == ELFCLASS64.0;
    let (word, flags_at, header_size, segment_size, symbol_size) =
        if is_64_bit { (8, 48, 64, 56, 24) } else { (4, 36, 52, 32, 16) };
    let put = |file: &mut Vec<u8>, width: usize, numbers: &[u64]| {
        numbers.iter().for_each(|number| file.extend(&number.to_le_bytes()[..width]));
    };
    let segments = [
        (PT_LOAD, 0, END, ALIGNMENT),
        (PT_DYNAMIC, DYNAMIC, HASH - DYNAMIC, 8),
        // Without this, the loader would make the stack executable.
        (PT_GNU_STACK, 0, 0, 16),
    ];

    let mut file = header[..16].to_vec();
    put(&mut file, 2, &[ET_DYN.0.into()]);
    // The machine and the version.
    file.extend(&header[18..24]);
    // No entry point, the segments after this header, and no sections.
    put(&mut file, word, &[0, header_size, 0]);
    file.extend(&header[flags_at..][..4]);
    put(&mut file, 2, &[header_size, segment_size, segments.len() as u64, 0, 0, 0]);

    let flags = [(PF_R | PF_W).0.into()];
    let (early_flags, late_flags) = flags.split_at(is_64_bit.into());
    for (kind, start, size, alignment) in segments {
        put(&mut file, 4, &[kind.0.into()]);
        put(&mut file, 4, early_flags);
        put(&mut file, word, &[start, start, start, size, size]);
        put(&mut file, 4, late_flags);
        put(&mut file, word, &[alignment]);
    }

    file.resize(DYNAMIC as usize, 0);
    for (tag, value) in [
        (DT_HASH, HASH),
        (DT_STRTAB, TABLES),
        (DT_STRSZ, 1),
        (DT_SYMTAB, TABLES),
        (DT_SYMENT, symbol_size),
        (DT_NULL, 0),
    ] {
        put(&mut file, word, &[tag.0 as u64, value]);
    }

    // One bucket and one chain, both empty.
    file.resize(HASH as usize, 0);
    put(&mut file, 4, &[1, 1]);
    file.resize(END as usize, 0);
    file
}
