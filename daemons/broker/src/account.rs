//! Who is on the control socket. The kernel gives the uid and groups that the caller had when it
//! connected; NSS only puts names to numbers.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::libc;
use nix::unistd::{Group, Uid, User, geteuid};
use shippy_wire::{Channel, Credentials};

use crate::Broker;
use crate::directory::Listing;
use crate::refusal::Refusal;

/// A local account that may use the control socket.
#[derive(Clone, Debug)]
pub struct Account {
    pub uid: u32,
    pub name: String,
    pub admin: bool,
    pub listing: Listing,
}

/// Whether `uid` is root, or the account that the broker runs as, which can rewrite the tokens file anyway.
pub fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

impl Account {
    pub fn of(
        channel: &Channel,
        Credentials { uid, gid, .. }: Credentials,
        broker: &Broker,
    ) -> Result<Self, Refusal> {
        if uid == 0 {
            // Without NSS, so that root gets in while the directory server is down.
            return Ok(Self {
                uid,
                name: "root".to_owned(),
                admin: true,
                listing: Listing::NotAsked,
            });
        }
        if broker.accounts.includes(uid) && !is_operator(uid) {
            return Err(Refusal::denied("the box's own accounts may not use the control socket"));
        }
        let mut groups = supplementary_groups(channel.as_fd())
            .map_err(|error| Refusal::unavailable(format!("cannot read your groups: {error}")))?;
        groups.push(gid);

        let failed = |error| Refusal::unavailable(format!("cannot look up your account: {error}"));
        let is_member = |group: &str| -> Result<bool, Refusal> {
            let group = Group::from_name(group).map_err(failed)?;
            Ok(group.is_some_and(|group| groups.contains(&group.gid.as_raw())))
        };
        let name = match User::from_uid(Uid::from_raw(uid)).map_err(failed)? {
            Some(account) => account.name,
            // As in a container that is started under a bare number.
            None if is_operator(uid) => uid.to_string(),
            None => return Err(Refusal::denied(format!("uid {uid} has no account"))),
        };
        let access = &broker.config.access;
        let admin = is_operator(uid) || is_member(&access.admin_group)?;
        match &access.user_group {
            Some(group) if !admin && !is_member(group)? => {
                Err(Refusal::denied(format!("only members of the group {group} may use this box")))
            }
            _ => Ok(Self { uid, name, admin, listing: Listing::NotAsked }),
        }
    }
}

/// `SO_PEERGROUPS`, which neither nix nor rustix wraps.
fn supplementary_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<libc::gid_t>> {
    let mut groups: Vec<libc::gid_t> = Vec::new();
    loop {
        let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERGROUPS);
        let buffer = groups.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
        let status =
            unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer, &raw mut bytes) };
        let error = (status != 0).then(io::Error::last_os_error);
        // Success or ERANGE, `bytes` is now the size of the whole list.
        groups.resize(bytes as usize / size_of::<libc::gid_t>(), libc::gid_t::MAX);
        match error {
            None => return Ok(groups),
            Some(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            Some(error) => return Err(error),
        }
    }
}
