//! The C runtime: what a binary requires of it, and what this system provides.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use object::LittleEndian;
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, GNU_PROPERTY_X86_ISA_1_NEEDED};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use shippy_observe::LOADER;
use shippy_unit::RelativePath;

use crate::elf::{Header as Elf, open};

/// Every program loads these, and they differ between systems that build the same code.
const LIBRARIES: &[&str] =
    &["libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++", "libutil", "libz"];

/// Results differ between releases of these libraries, so a binary that links them is not portable.
const VERSION_SENSITIVE: &[&str] = &["libm.so", "libstdc++.so", "libz.so"];

/// The first component of a requirement for one exact glibc release, as in `release/2.36`.
const RELEASE: &str = "release";

/// Whether this is a library of the C runtime. Those are keyed when a linker reads them, but not when the
/// loader does. Any other library is keyed as part of the program that loads it.
pub fn is_runtime(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.split_once(".so")
        .is_some_and(|(stem, _)| LIBRARIES.contains(&stem) || stem.starts_with("ld-linux"))
}

fn path_of(library: &str) -> Option<PathBuf> {
    Some(Path::new(LOADER).canonicalize().ok()?.with_file_name(library))
}

/// Whether this canonical directory is where the distribution keeps the C runtime or gcc's libraries.
pub fn is_runtime_dir(folder: &Path) -> bool {
    let loader = Path::new(LOADER).canonicalize().unwrap_or_default();
    // Systems without a merged /usr split the runtime between `/lib` and `/usr/lib`.
    let below_usr = Path::new("/").join(folder.strip_prefix("/usr").unwrap_or(folder));
    [folder, &below_usr].iter().any(|it| loader.parent() == Some(it))
        || ["/usr/lib/gcc", "/usr/lib64/gcc"].iter().any(|it| folder.starts_with(it))
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

/// Each shared library and each `LIBRARY/VERSION` of symbols that this binary requires. `None` if it is not
/// portable: it has its own loader or search path, needs a newer CPU, or links a version-sensitive library.
pub fn requirements_of(program: &Path) -> Option<BTreeSet<RelativePath>> {
    let (file, endian) = (&open(program)?, LittleEndian);
    let header = Elf::parse(file).ok()?;
    for segment in header.program_headers(endian, file).ok()? {
        let loader = segment.interpreter(endian, file).ok()?;
        loader.is_none_or(|it| it == LOADER.as_bytes()).then_some(())?;
        for note in segment.notes(endian, file).ok()?.into_iter().flatten() {
            for property in note.ok()?.gnu_properties(endian).into_iter().flatten() {
                let property = property.ok()?;
                let is_isa_level = property.pr_type() == GNU_PROPERTY_X86_ISA_1_NEEDED;
                // The lowest bit is the baseline.
                (!is_isa_level || property.data_u32(endian).ok()? <= 1).then_some(())?;
            }
        }
    }
    let (sections, mut needs) = (header.sections(endian, file).ok()?, BTreeSet::new());
    let (entries, names) = sections.dynamic(endian, file).ok()??;
    let names = sections.strings(endian, file, names).ok()?;
    for entry in entries {
        match entry.tag(endian) {
            DT_NEEDED => {
                let name = text(entry.string(endian, names).ok()?)?;
                (!VERSION_SENSITIVE.iter().any(|it| name.starts_with(it))).then_some(())?;
                needs.insert(name.parse().ok()?);
            }
            DT_RPATH | DT_RUNPATH => return None,
            _ => {}
        }
    }
    let (libraries, names) = sections.gnu_verneed(endian, file).ok()??;
    let names = sections.strings(endian, file, names).ok()?;
    for library in libraries {
        let (library, versions) = library.ok()?;
        let library = text(library.file(endian, names).ok()?)?;
        for version in versions {
            let version = text(version.ok()?.name(endian, names).ok()?)?;
            needs.insert(format!("{library}/{version}").parse().ok()?);
        }
    }
    Some(needs)
}

fn versions_in(library: &str) -> Option<BTreeSet<String>> {
    let (file, endian) = (&open(&path_of(library)?)?, LittleEndian);
    let sections = Elf::parse(file).ok()?.sections(endian, file).ok()?;
    let Some((definitions, names)) = sections.gnu_verdef(endian, file).ok()? else {
        return Some(BTreeSet::new());
    };
    let names = sections.strings(endian, file, names).ok()?;
    let versions = definitions.map(|definition| {
        Some(text(definition.ok()?.1.next().ok()??.name(endian, names).ok()?)?.into())
    });
    versions.collect()
}

/// The requirement to record for a run that asked for glibc's version.
pub fn glibc_requirement() -> Option<RelativePath> {
    format!("{RELEASE}/{}", c_library()?).parse().ok()
}

/// Whether this system meets a requirement from [`requirements_of`] or [`glibc_requirement`].
pub fn provides(need: &RelativePath) -> bool {
    if need.first() == RELEASE {
        return glibc_requirement().as_ref() == Some(need);
    }
    static CACHE: Mutex<BTreeMap<String, BTreeSet<String>>> = Mutex::new(BTreeMap::new());
    let (library, mut known) = (need.first(), CACHE.lock().unwrap_or_else(PoisonError::into_inner));
    if !known.contains_key(library) && is_runtime(library.as_ref()) {
        known.extend(versions_in(library).map(|versions| (library.into(), versions)));
    }
    let version = need.as_str().split_once('/').map(|(_, version)| version);
    known.get(library).is_some_and(|versions| version.is_none_or(|it| versions.contains(it)))
}

/// The version of this system's glibc, such as `2.36`, from the banner in its file. The one that this
/// process has loaded is out of date after an upgrade.
pub fn c_library() -> Option<String> {
    const BANNER: &[u8] = b" release version ";
    let library = fs::read(path_of("libc.so.6")?).ok()?;
    let rest = &library[memchr::memmem::find(&library, BANNER)? + BANNER.len()..];
    let version = rest.split(|byte| !matches!(byte, b'0'..=b'9' | b'.')).next()?;
    Some(text(version)?.trim_end_matches('.').to_owned())
}
