//! A TCP connection that says how much the other end has taken. On a slow link the buffers at this
//! end hold many seconds of an upload, so what has been written says little.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

pub struct Socket {
    stream: TokioIo<TcpStream>,
    /// The meter's descriptor, which closes with the stream.
    _metered: Option<Arc<OwnedFd>>,
}

pub struct Meter {
    socket: Weak<OwnedFd>,
    taken: u64,
}

impl Socket {
    pub fn new(stream: TokioIo<TcpStream>) -> (Self, Meter) {
        let metered = stream.inner().as_fd().try_clone_to_owned().ok().map(Arc::new);
        let meter =
            Meter { socket: metered.as_ref().map(Arc::downgrade).unwrap_or_default(), taken: 0 };
        (Self { stream, _metered: metered }, meter)
    }
}

impl Meter {
    pub fn is_open(&self) -> bool {
        self.socket.strong_count() > 0
    }

    /// The bytes that have been acknowledged since the last call.
    pub fn newly_taken(&mut self) -> u64 {
        let Some(socket) = self.socket.upgrade() else { return 0 };
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct holds only integers, and the kernel writes at most `length` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (level, place) = (libc::IPPROTO_TCP, (&raw mut info).cast());
            libc::getsockopt(socket.as_raw_fd(), level, libc::TCP_INFO, place, &raw mut length);
            info
        };
        let now = info.tcpi_bytes_acked.max(self.taken);
        now - std::mem::replace(&mut self.taken, now)
    }
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        self.stream.connected()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl Read for Socket {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, to: ReadBufCursor) -> Polled<()> {
        Pin::new(&mut self.stream).poll_read(task, to)
    }
}

impl Write for Socket {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        pieces: &[IoSlice],
    ) -> Polled<usize> {
        Pin::new(&mut self.stream).poll_write_vectored(task, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
