//! Handles programs that cannot load the preloaded library. Their dynamic loader would warn or abort, so it
//! is given an empty library when it opens the real one. `LD_PRELOAD` stays unchanged for their children.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use object::elf::{DT_PREINIT_ARRAY, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::listener::Response;
use crate::process::{Mappings, Process, is_glibc_loader};
use crate::{Event, LOADER, PRELOAD, calls, empty_library};

/// How much of a C library is searched for symbol versions.
const MAX_LIBRARY_BYTES: u64 = 32 << 20;

/// Why a program cannot load the preloaded library.
#[derive(Clone, Copy)]
enum Incompatibility {
    Architecture,
    OtherLibc,
    OlderGlibc,
    /// A sanitizer's runtime initializes before any library is ready. It must be loaded first, and it treats
    /// memory written by uninstrumented libraries as uninitialized.
    Sanitizer,
}

impl Incompatibility {
    fn description(self) -> &'static str {
        match self {
            Self::Architecture => "is of another architecture",
            Self::OtherLibc => "has another C library than glibc",
            Self::OlderGlibc => "has an older glibc of its own",
            Self::Sanitizer => "starts up before its libraries, as a sanitized program does",
        }
    }
}

#[derive(Default)]
pub struct Loaders {
    /// For each dynamic loader, whether its glibc has the symbol versions that the preloaded library needs.
    is_recent: HashMap<PathBuf, bool>,
}

impl Loaders {
    /// Responds to a blocked call that opens the preloaded library. With `may_be_unreachable`, the path may
    /// not resolve for the caller, so it gets a copy. The event, if any, says what cannot be observed.
    pub fn respond(
        &mut self,
        call: &libc::seccomp_notif,
        mappings: &mut Mappings,
        may_be_unreachable: bool,
    ) -> io::Result<(Response, Option<Event>)> {
        let process = Process(call.pid);
        let caller = mappings.file_at(process, call.data.instruction_pointer)?;
        let caller = caller.unwrap_or(Path::new(""));
        // This is not the loader: a program opens its loaded libraries to symbolize a backtrace.
        if is_glibc(caller) {
            return Ok((Response::Continue, None));
        }
        let link = format!("/proc/{}/exe", process.0);
        let program = File::open(&link)?;
        let incompatibility = match () {
            () if calls::is_foreign(&call.data) => Incompatibility::Architecture,
            () if !is_glibc_loader(caller) => Incompatibility::OtherLibc,
            () if !self.is_recent(caller) => Incompatibility::OlderGlibc,
            () if has_preinit_array(&program) == Some(true) => Incompatibility::Sanitizer,
            () if may_be_unreachable || has_other_owner(&link) => {
                return Ok((Response::Open(memfd_with(PRELOAD)?), None));
            }
            () => return Ok((Response::Continue, None)),
        };
        let mut header = [0; empty_library::HEADER_BYTES];
        program.read_exact_at(&mut header, 0)?;
        let library = memfd_with(&empty_library::matching(&header))?;
        // AddressSanitizer aborts unless it is the first library with a non-empty name. glibc's loader keeps
        // the string that it passed to `open` as the library's name, so that string is emptied.
        if let Some(path) = calls::opened_path(&call.data).filter(|_| is_glibc_loader(caller)) {
            process.write(path, &[0])?;
        }
        let unseen = format!(
            "it ran {:?}, which {}, so its reads of variables and of the clock cannot be observed",
            fs::read_link(link)?,
            incompatibility.description()
        );
        Ok((Response::Open(library), Some(Event::Unobservable(unseen))))
    }

    fn is_recent(&mut self, loader: &Path) -> bool {
        *self.is_recent.entry(loader.into()).or_insert_with(|| {
            Path::new(LOADER).canonicalize().is_ok_and(|systems| systems == loader)
                || read_library(&loader.with_file_name("libc.so.6"))
                    .is_ok_and(|libc| newest_version(&libc) >= newest_version(PRELOAD))
        })
    }
}

/// Gives a copy of the preloaded library to a process that has outlived its run and tries to open it. The
/// path in `LD_PRELOAD` named a descriptor of the observer under `/proc`, and the observer has exited.
pub fn respond_to_orphan(call: &libc::seccomp_notif) -> Option<Response> {
    let process = Process(call.pid);
    let path = process.string(calls::opened_path(&call.data)?).ok()?;
    (Path::new(&path).starts_with("/proc") && process.preloads(&path)).then_some(())?;
    Some(Loaders::default().respond(call, &mut Mappings::default(), true).ok()?.0)
}

fn is_glibc(file: &Path) -> bool {
    let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    ["libc.so.6", "libc-2.", "libpthread"].iter().any(|start| name.starts_with(start))
}

fn has_other_owner(link: &str) -> bool {
    fs::symlink_metadata(link).is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw())
}

/// Opens without blocking, in case the path is a FIFO.
fn read_library(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_LIBRARY_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The highest N of the symbol versions `GLIBC_2.N` that a library defines or needs.
fn newest_version(library: &[u8]) -> Option<u32> {
    let versions = library.split(|byte| *byte == 0).filter_map(|it| it.strip_prefix(b"GLIBC_2."));
    versions.filter_map(|rest| str::from_utf8(rest).ok()?.split('.').next()?.parse().ok()).max()
}

fn has_preinit_array(program: &File) -> Option<bool> {
    let (file, endian) = (&ReadCache::new(program), LittleEndian);
    let segments = FileHeader64::parse(file).ok()?.program_headers(endian, file).ok()?;
    let entries = segments.iter().find_map(|it| it.dynamic(endian, file).ok()?)?;
    Some(entries.iter().any(|entry| entry.tag(endian) == DT_PREINIT_ARRAY))
}

fn memfd_with(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"shippy-preload", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
