//! Inspects the binary of a script or a macro for what it is able to do.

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

/// A loadable segment. Debug info is in none.
pub struct Segment {
    pub bytes: Vec<u8>,
    pub is_code: bool,
}

/// With the names of imported symbols blanked. `None` if the file is no ELF program or library.
pub fn segments(path: &Path) -> Option<Vec<Segment>> {
    let (file, endian) = (&open(path)?, LittleEndian);
    let header = Header::parse(file).ok()?;
    let sections = header.sections(endian, file).ok();
    let imports =
        sections.and_then(|it| it.section_by_name(endian, b".dynstr")?.1.file_range(endian));
    let headers = header.program_headers(endian, file).ok()?;
    let loaded = headers.iter().filter(|it| it.p_type(endian) == PT_LOAD).map(|it| {
        let mut bytes = Vec::from(it.data(endian, file).ok()?);
        if let Some((offset, size)) = imports
            && let Some(start) = offset.checked_sub(it.p_offset(endian))
        {
            bytes.iter_mut().skip(start as usize).take(size as usize).for_each(|byte| *byte = 0);
        }
        Some(Segment { bytes, is_code: it.p_flags(endian) & PF_X == PF_X })
    });
    loaded.collect()
}

/// Whether any symbol's name contains one of `parts`. `None` if the file lacks that symbol table.
fn has_symbol(path: &Path, is_dynamic: bool, parts: &[&str]) -> Option<bool> {
    let (file, endian) = (&open(path)?, LittleEndian);
    let sections = Header::parse(file).ok()?.sections(endian, file).ok()?;
    let kind = if is_dynamic { SHT_DYNSYM } else { SHT_SYMTAB };
    let table = sections.iter().find(|it| it.sh_type(endian) == kind)?;
    let names = sections.section(table.link(endian)).ok()?.data(endian, file).ok()?;
    Some(parts.iter().any(|part| memmem::find(names, part.as_bytes()).is_some()))
}

/// Whether the binary imports `environ`, through which it can read variables without an observable call.
pub fn imports_environ(path: &Path) -> bool {
    has_symbol(path, true, &["environ\0"]).unwrap_or(true)
}

/// Whether this address is in the function with which Rust's `Command` copies the environment for a child.
pub fn is_in_capture_env(path: &Path, address: u32) -> bool {
    let lookup = || {
        let (file, endian) = (&open(path)?, LittleEndian);
        // Only in a position-independent file are symbol addresses relative to the load address.
        let header = Header::parse(file).ok().filter(|it| it.e_type(endian) == ET_DYN)?;
        let symbols = header.sections(endian, file).ok()?.symbols(endian, file, SHT_SYMTAB).ok()?;
        let function = symbols
            .iter()
            .find(|it| u64::from(address).wrapping_sub(it.st_value(endian)) < it.st_size(endian))?;
        let name = symbols.symbol_name(endian, function).ok()?;
        let has = |part: &str| memmem::find(name, part.as_bytes()).is_some();
        // The first calls the second, which some releases of the standard library inline.
        Some(has("3std3sys") && (has("7Command11capture_env") || has("10CommandEnv7capture")))
    };
    lookup().unwrap_or(false)
}

/// Whether a macro can get a real path from rustc's arguments or from a span. The linker keeps those
/// functions only if they are used. A stripped file is assumed to use them.
pub fn can_query_real_paths(path: &Path) -> bool {
    has_symbol(path, false, &["10local_file", "3env4args", "3env7args_os"]).unwrap_or(true)
}

/// Whether a macro calls `Span::file`. `None` if it is stripped.
pub fn calls_span_file(path: &Path) -> Option<bool> {
    has_symbol(path, false, &["4Span4file"])
}

/// Whether the binary contains rustix's vDSO code, which reads the clock without libc and so unobserved.
pub fn has_vdso_clock(path: &Path) -> bool {
    has_symbol(path, false, &["13vdso_wrappers"]).unwrap_or(false)
}
