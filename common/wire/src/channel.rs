//! Channels for programs that run tokio.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::SocketFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio_seqpacket::{UnixSeqpacket, UnixSeqpacketListener};

use crate::{Address, Credentials, Error, Received, datagram};

/// How long to wait before trying a listener whose backlog was full.
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(5);

/// One end of a connection. `send` and `recv` are safe to cancel: a message goes whole or not at all.
#[derive(Debug)]
pub struct Channel(UnixSeqpacket);

impl Channel {
    /// Connects, waiting for as long as the listener's backlog is full.
    pub async fn connect(address: impl Into<Address>) -> io::Result<Self> {
        let address = address.into();
        loop {
            match address.connect(SocketFlags::NONBLOCK) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(CONNECT_RETRY_DELAY).await;
                }
                socket => return Ok(Self(socket?.try_into()?)),
            }
        }
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = UnixSeqpacket::pair()?;
        Ok((Self(one), Self(other)))
    }

    /// Adopts a connected socket, and makes it non-blocking.
    pub fn from_fd(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self(socket.try_into()?))
    }

    pub fn peer(&self) -> io::Result<Credentials> {
        datagram::peer(self.as_fd())
    }

    pub async fn send<T: Serialize + ?Sized>(
        &self,
        message: &T,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        let bytes = datagram::encode(message, descriptors)?;
        let send = |_: &_| datagram::send(self.as_fd(), &bytes, descriptors);
        Ok(self.0.as_async_fd().async_io(Interest::WRITABLE, send).await?)
    }

    /// The next message, or `None` once the peer has hung up and all that it sent has been read.
    pub async fn recv<T: DeserializeOwned>(&self) -> Result<Option<Received<T>>, Error> {
        let receive = |_: &_| datagram::receive(self.as_fd());
        self.0.as_async_fd().async_io(Interest::READABLE, receive).await?.decode()
    }

    /// Sends a request and waits for its answer. If this is cancelled, drop the channel: the
    /// answer would be taken for that of the next request.
    pub async fn call<A: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Received<A>, Error> {
        self.send(request, descriptors).await?;
        self.recv().await?.ok_or(Error::NoAnswer)
    }

    /// Completes when the peer has closed its end, without reading what it sent. A peer that has
    /// only stopped sending may still want its answer, and does not count.
    pub async fn closed(&self) -> io::Result<()> {
        // A second registration, so that clearing its readiness hides nothing from `recv`.
        let watch = UnixSeqpacket::try_from(self.as_fd().try_clone_to_owned()?)?;
        loop {
            let mut event = watch.as_async_fd().writable().await?;
            if event.ready().is_write_closed() {
                return Ok(());
            }
            event.clear_ready();
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A listening socket.
#[derive(Debug)]
pub struct Listener(UnixSeqpacketListener);

impl Listener {
    pub fn bind(address: impl Into<Address>) -> io::Result<Self> {
        Self::from_fd(address.into().listen()?)
    }

    /// Adopts a socket that already listens, and makes it non-blocking.
    pub fn from_fd(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self(socket.try_into()?))
    }

    pub async fn accept(&mut self) -> io::Result<Channel> {
        self.0.accept().await.map(Channel)
    }
}
