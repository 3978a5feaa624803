//! Channels that need no runtime and start no thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Address, Credentials, Error, Received, datagram};

/// One end of a connection.
#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    pub fn connect(address: impl Into<Address>) -> io::Result<Self> {
        address.into().connect(SocketFlags::empty()).map(Self)
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (one, other) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    /// Adopts a connected socket, and makes it blocking.
    pub fn from_fd(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Self(socket))
    }

    pub fn peer(&self) -> io::Result<Credentials> {
        datagram::peer(self.as_fd())
    }

    /// Makes `send` and `recv` fail with [`io::ErrorKind::WouldBlock`] after waiting this long.
    pub fn set_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        set_socket_timeout(&self.0, Timeout::Send, limit)?;
        Ok(set_socket_timeout(&self.0, Timeout::Recv, limit)?)
    }

    pub fn send<T: Serialize + ?Sized>(
        &self,
        message: &T,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        Ok(datagram::send(self.as_fd(), &datagram::encode(message, descriptors)?, descriptors)?)
    }

    /// The next message, or `None` once the peer has hung up and all that it sent has been read.
    pub fn recv<T: DeserializeOwned>(&self) -> Result<Option<Received<T>>, Error> {
        datagram::receive(self.as_fd())?.decode()
    }

    /// Sends a request and waits for its answer.
    pub fn call<A: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Received<A>, Error> {
        self.send(request, descriptors)?;
        self.recv()?.ok_or(Error::NoAnswer)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}
