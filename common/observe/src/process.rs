//! Inspects the memory and `/proc` entries of a process that is blocked in a system call.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

/// A read never crosses a multiple of this, since the next page may not be mapped.
const MIN_PAGE_BYTES: u64 = 4096;
/// Enough for most paths.
const READ_CHUNK_BYTES: u64 = 256;
/// The kernel's limit on one argument. Paths are far shorter.
const MAX_STRING_BYTES: usize = 128 << 10;
const MAX_ARGUMENTS: u64 = 1 << 16;

/// A thread, by its id.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    fn read(self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let from = [RemoteIoVec { base: address as usize, len: into.len() }];
        process_vm_readv(Pid::from_raw(self.0 as i32), &mut [IoSliceMut::new(into)], &from)?;
        Ok(())
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let to = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        process_vm_writev(Pid::from_raw(self.0 as i32), &[IoSlice::new(bytes)], &to)?;
        Ok(())
    }

    /// A numeric field of `/proc/PID/status`, such as `PPid`.
    pub fn status(self, field: &str) -> io::Result<u64> {
        let status = fs::read(format!("/proc/{}/status", self.0))?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(line.and_then(|it| it.split_whitespace().next()?.parse().ok()).unwrap_or_default())
    }

    /// Whether the process or group that `kill` names by `id` descends from the observer, or is gone.
    pub fn belongs_to_run(id: i32) -> bool {
        let parents = std::iter::successors(Some(id.unsigned_abs()), |&child| {
            Self(child).status("PPid").ok().map(|parent| parent as u32)
        });
        let mut parents = parents.skip(1).peekable();
        id.unsigned_abs() > 1
            && (parents.peek().is_none() || parents.any(|parent| parent == std::process::id()))
    }

    /// Whether the process was started with this library first in its `LD_PRELOAD`.
    pub fn preloads(self, library: &OsStr) -> bool {
        let variables = fs::read(format!("/proc/{}/environ", self.0)).unwrap_or_default();
        let mut lists =
            variables.split(|it| *it == 0).filter_map(|it| it.strip_prefix(b"LD_PRELOAD="));
        lists.any(|list| list.split(|it| *it == b':').next() == Some(library.as_encoded_bytes()))
    }

    pub fn word(self, address: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn string(self, mut address: u64) -> io::Result<OsString> {
        let (mut text, mut buffer) = (Vec::new(), [0; READ_CHUNK_BYTES as usize]);
        while text.len() < MAX_STRING_BYTES {
            let piece = &mut buffer
                [..READ_CHUNK_BYTES.min(MIN_PAGE_BYTES - address % MIN_PAGE_BYTES) as usize];
            self.read(address, piece)?;
            let end = piece.iter().position(|&byte| byte == 0);
            text.extend(&piece[..end.unwrap_or(piece.len())]);
            if end.is_some() {
                break;
            }
            address += piece.len() as u64;
        }
        Ok(OsString::from_vec(text))
    }

    /// A null-terminated array of strings, which may itself be null.
    pub fn strings(self, list: u64) -> io::Result<Vec<OsString>> {
        let mut strings = Vec::new();
        for at in (0..MAX_ARGUMENTS).take_while(|_| list != 0) {
            match self.word(list.wrapping_add(at * 8))? {
                0 => break,
                address => strings.push(self.string(address)?),
            }
        }
        Ok(strings)
    }

    pub fn path_of_fd(self, descriptor: i32) -> io::Result<PathBuf> {
        match descriptor {
            libc::AT_FDCWD => fs::read_link(format!("/proc/{}/cwd", self.0)),
            _ => fs::read_link(format!("/proc/{}/fd/{descriptor}", self.0)),
        }
    }

    pub fn absolute(self, folder: i32, path: OsString) -> io::Result<PathBuf> {
        if Path::new(&path).is_absolute() {
            Ok(path.into())
        } else {
            Ok(self.path_of_fd(folder)?.join(path))
        }
    }
}

/// A cache of each process's executable mappings, to find the file that a code address belongs to.
#[derive(Default)]
pub struct Mappings {
    by_process: HashMap<u32, Vec<(Range<u64>, PathBuf)>>,
    /// Each thread's process. rustc starts hundreds of threads, and reading its mappings is slow.
    processes: HashMap<u32, u32>,
}

impl Mappings {
    /// The file with the instruction at this address. The kernel's own code is `[vdso]`.
    pub fn file_at(&mut self, process: Process, address: u64) -> io::Result<Option<&Path>> {
        let group = self.process_of(process)?;
        let known = self.by_process.entry(group).or_default();
        if !known.iter().any(|(range, _)| range.contains(&address)) {
            let maps = fs::read(format!("/proc/{}/maps", process.0))?;
            *known =
                String::from_utf8_lossy(&maps).lines().filter_map(parse_code_mapping).collect();
        }
        Ok(known.iter().find(|(range, _)| range.contains(&address)).map(|(_, file)| file.as_path()))
    }

    pub fn is_in_loader(&mut self, process: Process, address: u64) -> io::Result<bool> {
        Ok(self.file_at(process, address)?.is_some_and(is_glibc_loader))
    }

    /// Drops the cached mappings of a thread's process. Call it when the thread is about to `execve`.
    pub fn forget(&mut self, thread: u32) {
        let group = self.process_of(Process(thread)).unwrap_or(thread);
        self.by_process.remove(&group);
        // Once a thread has ended, a new process can get its id.
        self.processes.clear();
    }

    fn process_of(&mut self, thread: Process) -> io::Result<u32> {
        Ok(match self.processes.entry(thread.0) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(thread.status("Tgid")? as u32),
        })
    }
}

pub fn is_glibc_loader(file: &Path) -> bool {
    let name = file.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.starts_with("ld-linux") || name.starts_with("ld-2."))
}

/// The address range and the file in a line of `/proc/PID/maps`, if the mapping is executable.
fn parse_code_mapping(line: &str) -> Option<(Range<u64>, PathBuf)> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    fields.next().filter(|mode| mode.starts_with("r-x"))?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    Some((range, fields.nth(3).unwrap_or_default().trim_start().into()))
}
