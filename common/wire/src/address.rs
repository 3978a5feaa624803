//! Where a socket listens.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// A socket's address. Paths and strings convert to [`Address::Path`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// A socket file. To connect, the path may be longer than a socket address can hold.
    Path(PathBuf),
    /// A name in the abstract namespace. Anyone in the network namespace can connect to it or
    /// take it first, so both ends must check their peer.
    Abstract(Vec<u8>),
}

impl<P: AsRef<Path>> From<P> for Address {
    fn from(path: P) -> Self {
        Self::Path(path.as_ref().to_owned())
    }
}

impl Address {
    /// The abstract address called `name`.
    pub fn named(name: impl Into<Vec<u8>>) -> Self {
        Self::Abstract(name.into())
    }

    fn to_kernel(&self) -> rustix::io::Result<SocketAddrUnix> {
        match self {
            Self::Path(path) => SocketAddrUnix::new(path),
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name),
        }
    }

    pub(crate) fn connect(&self, flags: SocketFlags) -> io::Result<OwnedFd> {
        let socket = new_socket(flags)?;
        let pinned: File;
        let address = match (self.to_kernel(), self) {
            (Err(rustix::io::Errno::NAMETOOLONG), Self::Path(path)) => {
                let flags = OFlags::PATH | OFlags::CLOEXEC;
                pinned = rustix::fs::open(path, flags, Mode::empty())?.into();
                SocketAddrUnix::new(format!("/proc/self/fd/{}", pinned.as_raw_fd()))?
            }
            (address, _) => address?,
        };
        rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &address))?;
        Ok(socket)
    }

    /// A blocking socket that listens here, for a process that passes it on.
    pub fn listen(&self) -> io::Result<OwnedFd> {
        let socket = new_socket(SocketFlags::empty())?;
        rustix::net::bind(&socket, &self.to_kernel()?)?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }
}

fn new_socket(flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
}
