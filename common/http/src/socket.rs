//! Measures an upload by what the peer has acknowledged. On a slow link the kernel's send buffer holds
//! many seconds of data, so the bytes written say little.
//!
//! reqwest reveals a connection's addresses but not its descriptor. So the descriptor is found by those
//! addresses, and checked against them again before each use.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use hyper_util::client::legacy::connect::{Connection, HttpInfo};

/// Ends the search for a connection that was reset before it could be found.
const MAX_DESCRIPTOR: RawFd = 1 << 16;

/// Counts the acknowledged bytes of one TCP connection.
pub struct AckCounter {
    descriptor: RawFd,
    addresses: (SocketAddr, SocketAddr),
    counted: u64,
}

/// The local and remote addresses of `descriptor`, if it is a connected internet socket.
fn addresses_of(descriptor: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    // SAFETY: the descriptor is not ours and may be closed. Both calls only query it, and fail if it is.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let local = rustix::net::getsockname(socket).ok()?.try_into().ok()?;
    Some((local, rustix::net::getpeername(socket).ok()??.try_into().ok()?))
}

impl AckCounter {
    pub fn of(connection: &impl Connection) -> Option<Self> {
        let mut extras = Default::default();
        connection.connected().get_extras(&mut extras);
        let addresses = extras.get().map(|it: &HttpInfo| (it.local_addr(), it.remote_addr()))?;
        let descriptor = (0..MAX_DESCRIPTOR).find(|it| addresses_of(*it) == Some(addresses))?;
        Some(Self { descriptor, addresses, counted: 0 })
    }

    pub fn is_open(&self) -> bool {
        addresses_of(self.descriptor) == Some(self.addresses)
    }

    /// The bytes that have been acknowledged since the last call.
    pub fn take(&mut self) -> u64 {
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct holds only integers, and the kernel writes at most `length` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (level, buffer) = (libc::IPPROTO_TCP, (&raw mut info).cast());
            libc::getsockopt(self.descriptor, level, libc::TCP_INFO, buffer, &raw mut length);
            info
        };
        let total = info.tcpi_bytes_acked.max(self.counted);
        total - std::mem::replace(&mut self.counted, total)
    }
}
