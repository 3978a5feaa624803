//! The system calls behind both kinds of channel.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::sys::socket::{getsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, ijson};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// A message and the descriptors that came with it.
pub type Received<T> = (T, Vec<OwnedFd>);

/// Who the kernel says was at the other end when it connected, listened or made the pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    /// Zero if the peer is outside this PID namespace.
    pub pid: i32,
}

pub(crate) fn peer(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
    let peer = getsockopt(&socket, sockopt::PeerCredentials)?;
    Ok(Credentials { uid: peer.uid(), gid: peer.gid(), pid: peer.pid() })
}

pub(crate) fn encode<T: Serialize + ?Sized>(
    message: &T,
    descriptors: &[BorrowedFd<'_>],
) -> Result<Vec<u8>, Error> {
    let bytes = ijson::to_vec(message)?;
    if bytes.len() > MAX_MESSAGE_BYTES {
        return Err(Error::TooLarge { limit: MAX_MESSAGE_BYTES });
    }
    if descriptors.len() > MAX_DESCRIPTORS {
        return Err(Error::Descriptors);
    }
    Ok(bytes)
}

pub(crate) fn send(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// One datagram as the kernel gave it, not yet validated.
pub(crate) struct Datagram {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    flags: ReturnFlags,
}

pub(crate) fn receive(socket: BorrowedFd<'_>) -> io::Result<Datagram> {
    let mut bytes = vec![0; MAX_MESSAGE_BYTES];
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        match rustix::net::recvmsg(socket, buffers, &mut ancillary, RecvFlags::CMSG_CLOEXEC) {
            // A peer that closes with our message unread causes one ECONNRESET. What it sent
            // before closing is still queued behind that.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            outcome => break outcome?,
        }
    };
    bytes.truncate(received.bytes);
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            descriptors.extend(passed);
        }
    }
    Ok(Datagram { bytes, descriptors, flags: received.flags })
}

impl Datagram {
    pub(crate) fn decode<T: DeserializeOwned>(self) -> Result<Option<Received<T>>, Error> {
        if self.flags.contains(ReturnFlags::TRUNC) {
            return Err(Error::TooLarge { limit: MAX_MESSAGE_BYTES });
        }
        if self.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::Descriptors);
        }
        match (self.bytes.is_empty(), self.descriptors.is_empty()) {
            // The kernel reports a hang-up and a bare empty datagram alike.
            (true, true) => Ok(None),
            (true, false) => Err(Error::Empty),
            (false, _) => Ok(Some((ijson::from_slice(&self.bytes)?, self.descriptors))),
        }
    }
}
