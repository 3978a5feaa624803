//! The daemons, and the uid that each runs as.

use anyhow::Context;
use clap::ValueEnum;
use nix::unistd::User;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Daemon {
    Broker,
    Sandbox,
    Store,
    Frontend,
    Overflow,
    Worker,
    Signin,
    Directory,
}

impl Daemon {
    /// Each comes after those that it connects to at start-up.
    pub const ALL: [Self; 8] = [
        Self::Signin,
        Self::Directory,
        Self::Broker,
        Self::Sandbox,
        Self::Overflow,
        Self::Store,
        Self::Frontend,
        Self::Worker,
    ];

    /// The name of its executable and, but for the broker, of its account.
    pub const fn program(self) -> &'static str {
        match self {
            Self::Broker => "shippy-broker",
            Self::Sandbox => "shippy-sandbox",
            Self::Store => "shippy-store",
            Self::Frontend => "shippy-frontend",
            Self::Overflow => "shippy-overflow",
            Self::Worker => "shippy-worker",
            Self::Signin => "shippy-signin",
            Self::Directory => "shippy-directory",
        }
    }

    /// The name that `--uid` knows it by.
    pub fn name(self) -> &'static str {
        self.program().trim_start_matches("shippy-")
    }
}

pub(crate) fn parse_assignment(text: &str) -> Result<(Daemon, u32), String> {
    let (daemon, uid) = text.split_once('=').ok_or("expected DAEMON=UID")?;
    let named = || Some(User::from_name(uid).ok()??.uid.as_raw());
    let uid =
        uid.parse().ok().or_else(named).ok_or("the uid is neither a number nor an account")?;
    Ok((Daemon::from_str(daemon, false)?, uid))
}

/// Which uid each daemon has. Under a `shippy-box` that root did not start, all have the same.
#[derive(Clone, Debug)]
pub struct Accounts(Vec<(Daemon, u32)>);

impl Accounts {
    /// Looks up now whatever `given` leaves out, because NSS is out of reach once confined.
    pub(crate) fn resolve(given: &[(Daemon, u32)]) -> anyhow::Result<Self> {
        let mut uids = Vec::new();
        for daemon in Daemon::ALL {
            let uid = match given.iter().rfind(|(named, _)| *named == daemon) {
                Some(&(_, uid)) => Some(uid),
                None if daemon == Daemon::Broker => Some(0),
                None => User::from_name(daemon.program())
                    .with_context(|| format!("cannot look up the account {}", daemon.program()))?
                    .map(|account| account.uid.as_raw()),
            };
            uids.extend(uid.map(|uid| (daemon, uid)));
        }
        Ok(Self(uids))
    }

    pub fn uid(&self, daemon: Daemon) -> anyhow::Result<u32> {
        let found = self.0.iter().find(|(named, _)| *named == daemon);
        found.map(|&(_, uid)| uid).with_context(|| {
            let (program, name) = (daemon.program(), daemon.name());
            format!("there is no account {program}: create it, or pass --uid {name}=UID")
        })
    }

    /// Whether any of the daemons runs as `uid`.
    pub fn includes(&self, uid: u32) -> bool {
        self.0.iter().any(|&(_, own)| own == uid)
    }
}
