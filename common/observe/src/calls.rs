//! Decodes observed system calls into events. A call that is neither in these tables nor in the allowlist
//! keeps its unit from being stored.

use std::io;

use libc::c_long;

use crate::process::{Mappings, Process};
use crate::{Access, Event, SystemQuery, memory, protocol};

/// The indices of a call's path arguments: the directory descriptor, if it has one, and the path string.
#[derive(Clone, Copy)]
struct PathArgs(Option<usize>, usize);

const PLAIN: PathArgs = PathArgs(None, 0);
const AT: PathArgs = PathArgs(Some(0), 1);

/// Whether the call follows a symlink in the last component.
#[derive(Clone, Copy)]
enum Follow {
    Yes,
    No,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    ByFlag(usize),
}

#[derive(Clone, Copy)]
enum Call {
    Path(PathArgs, Access, Follow),
    /// The flags are in the argument after the path.
    Open(PathArgs),
    /// `openat2`: the argument after the path points to a `struct open_how`.
    OpenHow,
    /// `argv` is the argument after the path.
    Execute(PathArgs),
    Rename(PathArgs, PathArgs),
    Link(PathArgs, PathArgs),
    List,
    Socket,
    /// Takes a socket address. If that is a path, the call counts as this access to it.
    Address(Access),
    /// Changes the metadata of the file whose descriptor is the first argument.
    ChangeByFd,
    /// Signals, or opens a pidfd for, the process whose id is the first argument.
    Signal,
    /// Requests a large mapping. The filter does not trap small ones.
    Allocate,
    /// Creates an io_uring, which has no effect until it is used.
    SetUpIoUring,
    Query(SystemQuery),
    GetId,
    GetHost,
    /// Sets a uid or gid. It cannot affect a result, and is trapped only so that it can be spoofed.
    SetId,
    Unobservable(&'static str),
}

use Access::{MakeDir, Remove, Stat, Write};
use Follow::{ByFlag, No, Yes};

/// These numbers are the same on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_GETXATTRAT: c_long = 464;
const SYS_LISTXATTRAT: c_long = 465;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_FILE_GETATTR: c_long = 468;
const CLOCK: Call = Call::Query(SystemQuery::Clock);
const IDENTITY: Call = Call::Query(SystemQuery::HostState);
const USES_IO_URING: Call = Call::Unobservable("it used io_uring");
/// With this flag, a kernel thread runs an io_uring's requests without any further system call.
const IORING_SETUP_SQPOLL: u64 = 2;
const CHANGES_VIEW: Call = Call::Unobservable("it changed its view of the file system");

const CALLS: &[(c_long, Call)] = &[
    (libc::SYS_openat, Call::Open(AT)),
    (libc::SYS_newfstatat, Call::Path(AT, Stat, ByFlag(3))),
    (libc::SYS_statx, Call::Path(AT, Stat, ByFlag(2))),
    (libc::SYS_faccessat, Call::Path(AT, Stat, Yes)),
    (libc::SYS_faccessat2, Call::Path(AT, Stat, ByFlag(3))),
    (libc::SYS_readlinkat, Call::Path(AT, Stat, No)),
    (libc::SYS_getdents64, Call::List),
    (libc::SYS_openat2, Call::OpenHow),
    (libc::SYS_execve, Call::Execute(PLAIN)),
    (libc::SYS_execveat, Call::Execute(AT)),
    (libc::SYS_chdir, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_statfs, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_getxattr, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_lgetxattr, Call::Path(PLAIN, Stat, No)),
    (libc::SYS_listxattr, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_llistxattr, Call::Path(PLAIN, Stat, No)),
    (SYS_GETXATTRAT, Call::Path(AT, Stat, ByFlag(2))),
    (SYS_LISTXATTRAT, Call::Path(AT, Stat, ByFlag(2))),
    (SYS_FILE_GETATTR, Call::Path(AT, Stat, ByFlag(4))),
    (SYS_SETXATTRAT, Call::Path(AT, Write, ByFlag(2))),
    (SYS_REMOVEXATTRAT, Call::Path(AT, Write, ByFlag(2))),
    (libc::SYS_setxattr, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_lsetxattr, Call::Path(PLAIN, Write, No)),
    (libc::SYS_removexattr, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_lremovexattr, Call::Path(PLAIN, Write, No)),
    (libc::SYS_mkdirat, Call::Path(AT, MakeDir, No)),
    (libc::SYS_mknodat, Call::Path(AT, Write, No)),
    (libc::SYS_unlinkat, Call::Path(AT, Remove, No)),
    (libc::SYS_symlinkat, Call::Path(PathArgs(Some(1), 2), Write, No)),
    (libc::SYS_linkat, Call::Link(AT, PathArgs(Some(2), 3))),
    (libc::SYS_renameat2, Call::Rename(AT, PathArgs(Some(2), 3))),
    (SYS_RENAMEAT, Call::Rename(AT, PathArgs(Some(2), 3))),
    (libc::SYS_truncate, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_fchmodat, Call::Path(AT, Write, Yes)),
    (SYS_FCHMODAT2, Call::Path(AT, Write, ByFlag(3))),
    (libc::SYS_fchownat, Call::Path(AT, Write, ByFlag(4))),
    (libc::SYS_utimensat, Call::Path(AT, Write, ByFlag(3))),
    (libc::SYS_socket, Call::Socket),
    (libc::SYS_connect, Call::Address(Access::Connect)),
    (libc::SYS_bind, Call::Address(Write)),
    (libc::SYS_fchmod, Call::ChangeByFd),
    (libc::SYS_fchown, Call::ChangeByFd),
    (libc::SYS_fsetxattr, Call::ChangeByFd),
    (libc::SYS_fremovexattr, Call::ChangeByFd),
    (libc::SYS_kill, Call::Signal),
    (libc::SYS_pidfd_open, Call::Signal),
    (libc::SYS_mmap, Call::Allocate),
    (libc::SYS_mremap, Call::Allocate),
    (libc::SYS_clock_gettime, CLOCK),
    (libc::SYS_gettimeofday, CLOCK),
    (libc::SYS_uname, Call::GetHost),
    (libc::SYS_getuid, Call::GetId),
    (libc::SYS_geteuid, Call::GetId),
    (libc::SYS_getresuid, Call::GetId),
    (libc::SYS_getgid, Call::GetId),
    (libc::SYS_getegid, Call::GetId),
    (libc::SYS_getresgid, Call::GetId),
    (libc::SYS_getgroups, Call::GetId),
    (libc::SYS_setuid, Call::SetId),
    (libc::SYS_setgid, Call::SetId),
    (libc::SYS_setreuid, Call::SetId),
    (libc::SYS_setregid, Call::SetId),
    (libc::SYS_setresuid, Call::SetId),
    (libc::SYS_setresgid, Call::SetId),
    (libc::SYS_io_uring_setup, Call::SetUpIoUring),
    (libc::SYS_io_uring_enter, USES_IO_URING),
    (libc::SYS_io_uring_register, USES_IO_URING),
    (libc::SYS_open_by_handle_at, Call::Unobservable("it opened a file by handle")),
    (libc::SYS_chroot, CHANGES_VIEW),
    (libc::SYS_pivot_root, CHANGES_VIEW),
    (libc::SYS_mount, CHANGES_VIEW),
    (libc::SYS_move_mount, CHANGES_VIEW),
    (libc::SYS_setns, CHANGES_VIEW),
];

#[cfg(target_arch = "x86_64")]
const SYS_RENAMEAT: c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
const SYS_RENAMEAT: c_long = 38;

#[cfg(target_arch = "x86_64")]
const LEGACY_CALLS: &[(c_long, Call)] = &[
    (libc::SYS_open, Call::Open(PLAIN)),
    (libc::SYS_creat, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_stat, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_lstat, Call::Path(PLAIN, Stat, No)),
    (libc::SYS_access, Call::Path(PLAIN, Stat, Yes)),
    (libc::SYS_readlink, Call::Path(PLAIN, Stat, No)),
    (libc::SYS_getdents, Call::List),
    (libc::SYS_mkdir, Call::Path(PLAIN, MakeDir, No)),
    (libc::SYS_mknod, Call::Path(PLAIN, Write, No)),
    (libc::SYS_rmdir, Call::Path(PLAIN, Remove, No)),
    (libc::SYS_unlink, Call::Path(PLAIN, Remove, No)),
    (libc::SYS_symlink, Call::Path(PathArgs(None, 1), Write, No)),
    (libc::SYS_link, Call::Link(PLAIN, PathArgs(None, 1))),
    (libc::SYS_rename, Call::Rename(PLAIN, PathArgs(None, 1))),
    (libc::SYS_chmod, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_chown, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_lchown, Call::Path(PLAIN, Write, No)),
    (libc::SYS_utime, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_utimes, Call::Path(PLAIN, Write, Yes)),
    (libc::SYS_time, CLOCK),
    (libc::SYS_futimesat, Call::Path(AT, Write, Yes)),
];
#[cfg(target_arch = "aarch64")]
const LEGACY_CALLS: &[(c_long, Call)] = &[];

/// The mode is in the argument after the path.
#[cfg(target_arch = "x86_64")]
const ACCESS_CALLS: &[c_long] = &[libc::SYS_faccessat, libc::SYS_faccessat2, libc::SYS_access];
#[cfg(target_arch = "aarch64")]
const ACCESS_CALLS: &[c_long] = &[libc::SYS_faccessat, libc::SYS_faccessat2];

/// The kernel's `AUDIT_ARCH_` value for this program's own calls.
#[cfg(target_arch = "x86_64")]
pub const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub const ARCHITECTURE: u32 = 0xc000_00b7;

/// Numbers from here up belong to the x32 interface.
pub const FIRST_FOREIGN_NUMBER: u32 = 0x4000_0000;

fn classify(number: c_long) -> Option<Call> {
    CALLS.iter().chain(LEGACY_CALLS).find(|(known, _)| *known == number).map(|(_, call)| *call)
}

pub fn is_exec(call: &libc::seccomp_data) -> bool {
    c_long::from(call.nr) == libc::SYS_execve
}

pub fn is_foreign(call: &libc::seccomp_data) -> bool {
    call.arch != ARCHITECTURE || call.nr as u32 >= FIRST_FOREIGN_NUMBER
}

/// The address of the path argument, if this is a call by which a dynamic loader opens a library. It covers
/// every architecture that the kernel can run.
pub fn opened_path(call: &libc::seccomp_data) -> Option<u64> {
    /// On i386, and on 32-bit Arm.
    const OPEN_32: i32 = 5;
    const OPENAT_32: i32 = if cfg!(target_arch = "x86_64") { 295 } else { 322 };
    let PathArgs(_, path) = match (call.arch, call.nr) {
        (ARCHITECTURE, number) => match classify((number as u32 % FIRST_FOREIGN_NUMBER).into())? {
            Call::Open(at) => at,
            _ => return None,
        },
        (_, OPEN_32) => PLAIN,
        (_, OPENAT_32) => AT,
        _ => return None,
    };
    Some(call.args[path])
}

/// The events for one blocked system call.
pub fn events(waiting: &libc::seccomp_notif, mappings: &mut Mappings) -> Vec<Event> {
    let data = &waiting.data;
    if is_foreign(data) {
        return vec![Event::Unobservable("it ran a program of another architecture".into())];
    }
    let Some(call) = classify(data.nr.into()) else {
        let what = format!("it made system call {}, whose effect is not known", data.nr);
        return vec![Event::Unobservable(what)];
    };
    let mut decoder = Decoder { process: Process(waiting.pid), data, mappings, events: Vec::new() };
    match decoder.decode(call) {
        Ok(()) => decoder.events,
        // The call itself is about to fail in the same way, or its thread is gone.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ENOENT | libc::ESRCH)) =>
        {
            Vec::new()
        }
        Err(_) => vec![Event::Unobservable("one of its processes could not be inspected".into())],
    }
}

struct Decoder<'a> {
    process: Process,
    data: &'a libc::seccomp_data,
    mappings: &'a mut Mappings,
    events: Vec<Event>,
}

impl Decoder<'_> {
    fn decode(&mut self, call: Call) -> io::Result<()> {
        let arguments = self.data.args;
        match call {
            Call::Path(PathArgs(Some(0), 1), Stat, Yes)
                if arguments[0] as i32 == protocol::REPORT_FD =>
            {
                self.report()?
            }
            // `futimens` is this call without a path.
            Call::Path(PathArgs(Some(0), 1), Write, _) if arguments[1] == 0 => {
                self.decode(Call::ChangeByFd)?
            }
            Call::Path(at, access, follow) => {
                let follow = match follow {
                    Yes => true,
                    No => false,
                    ByFlag(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0,
                };
                self.path(at, access, follow)?;
                let asks_to_write = ACCESS_CALLS.contains(&self.data.nr.into())
                    && arguments[at.1 + 1] as i32 & libc::W_OK != 0;
                if let Some(Event::Path { path, thread, .. }) =
                    self.events.last().filter(|_| asks_to_write)
                {
                    self.events
                        .push(Event::WriteAccessCheck { path: path.clone(), thread: *thread });
                }
            }
            Call::Open(at) => self.open(at, arguments[at.1 + 1] as i32)?,
            Call::OpenHow => {
                if self.process.word(arguments[2] + 16)? & libc::RESOLVE_IN_ROOT != 0 {
                    self.decode(CHANGES_VIEW)?;
                }
                self.open(AT, self.process.word(arguments[2])? as i32)?;
            }
            Call::Execute(at) => {
                self.path(at, Access::Execute, true)?;
                let arguments = self.process.strings(arguments[at.1 + 1])?;
                self.events.push(Event::Arguments { arguments, thread: self.process.0 });
            }
            Call::Rename(old, new) => {
                self.path(old, Remove, false)?;
                self.path(new, Write, false)?;
            }
            Call::Link(old, new) => {
                self.path(old, Access::Read, true)?;
                self.path(new, Write, false)?;
            }
            Call::List => {
                self.push(self.process.path_of_fd(arguments[0] as i32)?, Access::List, true)
            }
            Call::Socket if arguments[0] as i32 == libc::AF_UNIX => {}
            Call::Socket => self.events.push(Event::Network),
            Call::Address(access) => self.address(access)?,
            Call::ChangeByFd => {
                let file = self.process.path_of_fd(arguments[0] as i32)?;
                // A pipe or an unlinked file is private to the run.
                if file.is_absolute() && file.exists() {
                    self.push(file, Write, true);
                }
            }
            Call::Signal if Process::belongs_to_run(arguments[0] as i32) => {
                self.events.push(Event::Signal)
            }
            Call::Signal => {
                self.decode(Call::Unobservable("it reached a process outside its run"))?
            }
            Call::Allocate if memory::has_room_for(self.process, self.data)? => {}
            Call::Allocate => self
                .events
                .push(Event::TransientFailure("it asked for more memory than it may have".into())),
            // The flags are the third 32-bit field of the parameters.
            Call::SetUpIoUring
                if self.process.word(arguments[1].wrapping_add(8))? & IORING_SETUP_SQPOLL == 0 => {}
            Call::SetUpIoUring => self.decode(USES_IO_URING)?,
            Call::Query(query) => self.events.push(Event::Query { query, caller: None }),
            Call::GetId => {
                self.decode(IDENTITY)?;
                self.events.push(Event::User { thread: self.process.0 });
            }
            Call::GetHost => {
                self.decode(IDENTITY)?;
                self.events.push(Event::Host { thread: self.process.0 });
            }
            Call::SetId => {}
            Call::Unobservable(what) => self.events.push(Event::Unobservable(what.into())),
        }
        Ok(())
    }

    fn report(&mut self) -> io::Result<()> {
        let [_, name, number, address, ..] = self.data.args;
        let (process, name) = (self.process, self.process.string(name)?);
        let (thread, number) = (process.0, number as i32);
        let reader = || process.string(address).unwrap_or_default().into();
        let is = |known: &std::ffi::CStr| name.as_encoded_bytes() == known.to_bytes();
        let mut asked = |query| {
            let caller = self.mappings.file_at(process, address)?.map(Into::into);
            io::Result::Ok(Event::Query { query, caller })
        };
        let event = match () {
            () if is(protocol::LOADED) => Event::Preloaded { process: thread },
            () if is(protocol::GLIBC_VERSION) => Event::GlibcVersion { reader: reader() },
            () if is(protocol::LOCALE) => Event::Locale { thread },
            () if is(protocol::CLOCK) => asked(SystemQuery::Clock)?,
            () if is(protocol::ENV_SCAN) => {
                asked(SystemQuery::Environment { called_from: number as u32 })?
            }
            () if is(protocol::CPU_COUNT) => asked(SystemQuery::CpuCount { thread })?,
            () if is(protocol::HOST_STATE) => asked(SystemQuery::HostState)?,
            () if is(protocol::RESOURCE_ERROR) => Event::TransientFailure(format!(
                "one of its calls failed: {}",
                io::Error::from_raw_os_error(number)
            )),
            () if is(protocol::KILLED) => Event::Killed { signal: number },
            () if is(protocol::REFUSED) => Event::Refused(number as u32),
            () => Event::Variable { name, reader: reader(), thread },
        };
        self.events.push(event);
        Ok(())
    }

    fn open(&mut self, at: PathArgs, flags: i32) -> io::Result<()> {
        let has = |bits| flags & bits == bits;
        let access = if has(libc::O_PATH) || has(libc::O_DIRECTORY) {
            // `O_TMPFILE` includes the `O_DIRECTORY` bit, and its file has no name.
            Stat
        } else if flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0 {
            Write
        } else {
            Access::Read
        };
        self.path(at, access, !has(libc::O_NOFOLLOW) && !has(libc::O_CREAT | libc::O_EXCL))
    }

    fn address(&mut self, access: Access) -> io::Result<()> {
        let address = self.data.args[1];
        if i32::from(self.process.word(address)? as u16) == libc::AF_UNIX {
            let path = self.process.string(address + 2)?;
            if !path.is_empty() {
                self.push(self.process.absolute(libc::AT_FDCWD, path)?, access, true);
                return Ok(());
            }
        }
        self.events.push(Event::Network);
        Ok(())
    }

    fn path(
        &mut self,
        PathArgs(folder, text): PathArgs,
        access: Access,
        follow: bool,
    ) -> io::Result<()> {
        let text = self.process.string(self.data.args[text])?;
        // An empty path means the descriptor itself, which was reported when it was opened.
        if text.is_empty() {
            return Ok(());
        }
        let folder = folder.map_or(libc::AT_FDCWD, |at| self.data.args[at] as i32);
        let by_loader = matches!(access, Stat | Access::Read)
            && self.mappings.is_in_loader(self.process, self.data.instruction_pointer)?;
        self.push(
            self.process.absolute(folder, text)?,
            if by_loader { Access::Load } else { access },
            follow,
        );
        Ok(())
    }

    fn push(&mut self, path: std::path::PathBuf, access: Access, follow: bool) {
        self.events.push(Event::Path { path, access, follow, thread: self.process.0 });
    }
}
