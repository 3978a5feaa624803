//! Programs that cannot take the preloaded library. Their loader would complain of it or stop, so when it
//! opens the library it is handed an empty one instead. `LD_PRELOAD` stays as it is for their children.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use object::elf::{DT_PREINIT_ARRAY, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::listener::Answer;
use crate::process::{Mappings, Process, is_glibcs_loader};
use crate::{Event, LOADER, PRELOAD, calls, empty_library};

/// No more of a C library than this is searched for its versions.
const MAX_LIBRARY_BYTES: u64 = 32 << 20;

/// Why a program cannot take the library.
#[derive(Clone, Copy)]
enum Obstacle {
    Architecture,
    AnotherLibc,
    OlderGlibc,
    /// A sanitizer sets itself up before any library is ready. It must come before all of them, and takes
    /// memory that they have written for uninitialized.
    Sanitizer,
}

impl Obstacle {
    fn clause(self) -> &'static str {
        match self {
            Self::Architecture => "is of another architecture",
            Self::AnotherLibc => "has another C library than glibc",
            Self::OlderGlibc => "has an older glibc of its own",
            Self::Sanitizer => "starts up before its libraries, as a sanitized program does",
        }
    }
}

#[derive(Default)]
pub struct Loaders {
    /// Whether each loader's glibc has all that the library needs.
    is_recent: HashMap<PathBuf, bool>,
}

impl Loaders {
    /// For a waiting call that opens the library. With `may_be_out_of_reach`, the library's path may lead
    /// nowhere for the caller. An event says what stays unseen.
    pub fn answer(
        &mut self,
        call: &libc::seccomp_notif,
        mappings: &mut Mappings,
        may_be_out_of_reach: bool,
    ) -> io::Result<(Answer, Option<Event>)> {
        let process = Process(call.pid);
        let caller = mappings.file_at(process, call.data.instruction_pointer)?;
        let caller = caller.unwrap_or(Path::new(""));
        // A program that has the library reads it too, to print a backtrace.
        if is_glibc(caller) {
            return Ok((Answer::GoAhead, None));
        }
        let link = format!("/proc/{}/exe", process.0);
        let program = File::open(&link)?;
        let obstacle = match () {
            () if calls::is_foreign(&call.data) => Obstacle::Architecture,
            () if !is_glibcs_loader(caller) => Obstacle::AnotherLibc,
            () if !self.is_recent(caller) => Obstacle::OlderGlibc,
            () if has_preinit_array(&program) == Some(true) => Obstacle::Sanitizer,
            () if may_be_out_of_reach || is_another_users(&link) => {
                return Ok((Answer::Open(in_memory(PRELOAD)?), None));
            }
            () => return Ok((Answer::GoAhead, None)),
        };
        let mut header = [0; empty_library::HEADER_BYTES];
        program.read_exact_at(&mut header, 0)?;
        let library = in_memory(&empty_library::like(&header))?;
        // AddressSanitizer stops unless it is the first library that has a name. glibc's loader opens its
        // own copy of the path, and then keeps that as the name.
        if let Some(path) = calls::opened_path(&call.data).filter(|_| is_glibcs_loader(caller)) {
            process.write(path, &[0])?;
        }
        let unseen = format!(
            "it ran {:?}, which {}, so its reads of variables and of the clock cannot be observed",
            fs::read_link(link)?,
            obstacle.clause()
        );
        Ok((Answer::Open(library), Some(Event::Unseen(unseen))))
    }

    fn is_recent(&mut self, loader: &Path) -> bool {
        *self.is_recent.entry(loader.into()).or_insert_with(|| {
            Path::new(LOADER).canonicalize().is_ok_and(|systems| systems == loader)
                || read_library(&loader.with_file_name("libc.so.6"))
                    .is_ok_and(|libc| newest_version(&libc) >= newest_version(PRELOAD))
        })
    }
}

/// For any waiting call of a process that has outlived its run. The library's path was that of one of the
/// observer's descriptors, and the observer is gone.
pub fn answer_after_the_run(call: &libc::seccomp_notif) -> Option<Answer> {
    let process = Process(call.pid);
    let path = process.string(calls::opened_path(&call.data)?).ok()?;
    (Path::new(&path).starts_with("/proc") && process.preloads(&path)).then_some(())?;
    Some(Loaders::default().answer(call, &mut Mappings::default(), true).ok()?.0)
}

fn is_glibc(file: &Path) -> bool {
    let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    ["libc.so.6", "libc-2.", "libpthread"].iter().any(|start| name.starts_with(start))
}

fn is_another_users(link: &str) -> bool {
    fs::symlink_metadata(link).is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw())
}

/// It does not wait for a FIFO's writer.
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

fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"shippy-preload", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
