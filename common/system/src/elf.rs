//! What a script's or a macro's own file shows that it can do.

use std::fs::File;
use std::path::Path;

use memchr::memmem;
use object::elf::{ET_DYN, FileHeader64, PF_X, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian, ReadCache};

use crate::open_regular;

pub type Header = FileHeader64<LittleEndian>;

pub fn open(path: &Path) -> Option<ReadCache<File>> {
    Some(ReadCache::new(open_regular(path).ok()?.0))
}

/// A part of a program that is loaded. Debug info is not.
pub struct Segment {
    pub bytes: Vec<u8>,
    pub is_code: bool,
}

/// `None` if the file is no ELF program or library.
pub fn segments(path: &Path) -> Option<Vec<Segment>> {
    let (file, endian) = (&open(path)?, LittleEndian);
    let headers = Header::parse(file).ok()?.program_headers(endian, file).ok()?;
    let loaded = headers.iter().filter(|it| it.p_type(endian) == PT_LOAD).map(|it| {
        let is_code = it.p_flags(endian) & PF_X == PF_X;
        Some(Segment { bytes: it.data(endian, file).ok()?.into(), is_code })
    });
    loaded.collect()
}

/// Whether the names in one kind of symbol table hold any of these. `None` if there is no such table.
fn has_symbol(path: &Path, is_dynamic: bool, parts: &[&str]) -> Option<bool> {
    let (file, endian) = (&open(path)?, LittleEndian);
    let sections = Header::parse(file).ok()?.sections(endian, file).ok()?;
    let kind = if is_dynamic { SHT_DYNSYM } else { SHT_SYMTAB };
    let table = sections.iter().find(|it| it.sh_type(endian) == kind)?;
    let names = sections.section(table.link(endian)).ok()?.data(endian, file).ok()?;
    Some(parts.iter().any(|part| memmem::find(names, part.as_bytes()).is_some()))
}

/// Whether it can go through the whole environment, for which it needs no call.
pub fn can_walk_the_environment(path: &Path) -> bool {
    has_symbol(path, true, &["environ\0"]).unwrap_or(true)
}

/// Whether this address is in the function by which Rust's `Command` copies the environment for a child.
pub fn is_preparing_a_child(path: &Path, address: u32) -> bool {
    let is_in_it = || {
        let (file, endian) = (&open(path)?, LittleEndian);
        // Any other file's addresses do not count from where it was loaded.
        let header = Header::parse(file).ok().filter(|it| it.e_type(endian) == ET_DYN)?;
        let symbols = header.sections(endian, file).ok()?.symbols(endian, file, SHT_SYMTAB).ok()?;
        let function = symbols
            .iter()
            .find(|it| u64::from(address).wrapping_sub(it.st_value(endian)) < it.st_size(endian))?;
        let name = symbols.symbol_name(endian, function).ok()?;
        Some(
            ["3std3sys", "7Command11capture_env"]
                .iter()
                .all(|it| memmem::find(name, it.as_bytes()).is_some()),
        )
    };
    is_in_it().unwrap_or(false)
}

/// Whether a macro can learn a path from the compiler itself: from its arguments, or from a span. The
/// linker keeps these functions only if they are used, and a stripped file does not show which it kept.
pub fn can_ask_the_compiler(path: &Path) -> bool {
    has_symbol(path, false, &["10local_file", "3env4args", "3env7args_os"]).unwrap_or(true)
}

/// Whether a macro can ask for the name that a span's file has in messages. `None` if it is stripped.
pub fn can_ask_for_a_files_name(path: &Path) -> Option<bool> {
    has_symbol(path, false, &["4Span4file"])
}

/// Whether it holds rustix's own way into the kernel's clocks, which goes past the C library.
pub fn reads_the_clock_unseen(path: &Path) -> bool {
    has_symbol(path, false, &["13vdso_wrappers"]).unwrap_or(false)
}
