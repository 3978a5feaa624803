//! Landlock: which files a process can open, and which TCP ports it can reach where the kernel governs that.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    PathFd, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};

/// The first Landlock ABI that lets a file move between folders, as rustc's outputs and the store's blobs do.
const REQUIRED_ABI: ABI = ABI::V2;
/// Adds truncation, TCP, device ioctls, signals and abstract sockets, where the kernel has them.
const PREFERRED_ABI: ABI = ABI::V6;

/// What may be done with a path, and with all below it.
#[derive(Clone, Copy)]
pub enum Use {
    /// Reading files whose names are known.
    Open,
    /// Seeing what is in folders, and opening no file.
    List,
    Read,
    Execute,
    /// Making, reading, writing and removing files, folders and links.
    Keep,
    /// Anything but making a device.
    Work,
    Device,
}

impl Use {
    fn rights(self) -> BitFlags<AccessFs> {
        use AccessFs::*;
        let work = AccessFs::from_all(PREFERRED_ABI) & !(MakeChar | MakeBlock);
        match self {
            Self::Open => ReadFile.into(),
            Self::List => ReadDir.into(),
            Self::Read => ReadFile | ReadDir,
            Self::Execute => AccessFs::from_read(PREFERRED_ABI),
            Self::Keep => work & !(Execute | MakeFifo | MakeSock | IoctlDev),
            Self::Work => work,
            Self::Device => AccessFs::from_file(PREFERRED_ABI),
        }
    }
}

#[derive(Default)]
pub struct Files {
    paths: Vec<(PathBuf, Use)>,
    /// Whether it may signal processes that are not confined with it.
    signals: bool,
    /// The TCP ports that it may connect to.
    ports: Vec<u16>,
}

impl Files {
    /// Allows a use of `paths`. One that does not exist gives no right, also if it comes to exist later.
    pub fn allow<P: Into<PathBuf>>(mut self, to: Use, paths: impl IntoIterator<Item = P>) -> Self {
        let paths = paths.into_iter().map(Into::into).filter(|path: &PathBuf| path.exists());
        self.paths.extend(paths.map(|path| (path, to)));
        self
    }

    /// Allows connecting to one TCP port on any host, and resolving host names.
    pub fn allow_tcp_port(mut self, port: u16) -> Self {
        const DNS: u16 = 53;
        self.ports.extend([port, DNS]);
        // Whole folders, because `resolv.conf` is replaced as the network changes.
        self.allow(
            Use::Open,
            ["/etc", "/run/NetworkManager", "/run/resolvconf", "/run/systemd/resolve"],
        )
        .allow(Use::Open, resolver_settings())
    }

    pub fn allow_signals(self) -> Self {
        Self { signals: true, ..self }
    }

    /// Fails where [`Self::restrict`] would, for want of Landlock.
    pub fn can_restrict() -> anyhow::Result<()> {
        Self::default().ruleset().map(drop)
    }

    fn ruleset(&self) -> anyhow::Result<RulesetCreated> {
        let mut scopes = Scope::from_all(PREFERRED_ABI);
        scopes.set(Scope::Signal, !self.signals);
        Ok(Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(REQUIRED_ABI))
            .context("Landlock ABI 2 is missing (it needs Linux 5.19, with landlock in `lsm=`)")?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(PREFERRED_ABI))?
            .handle_access(AccessNet::from_all(PREFERRED_ABI))?
            .scope(scopes)?
            .create()?)
    }

    /// Puts this thread, and all that it starts, in a new domain. Nothing in a domain can trace or
    /// look into a thread outside it.
    pub fn restrict(&self) -> anyhow::Result<()> {
        let mut ruleset = self.ruleset()?;
        for (path, to) in &self.paths {
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, to.rights()))?;
        }
        for port in &self.ports {
            ruleset = ruleset.add_rule(NetPort::new(*port, AccessNet::ConnectTcp))?;
        }
        let status = ruleset.restrict_self().context("cannot enforce Landlock's rules")?;
        ensure!(status.ruleset != RulesetStatus::NotEnforced, "Landlock enforces nothing here");
        Ok(())
    }
}

/// Where `resolv.conf` really is: WSL links it into `/mnt/wsl`. That is its folder, unless the daemon's state
/// lies below that.
fn resolver_settings() -> Option<PathBuf> {
    let file = std::fs::canonicalize("/etc/resolv.conf").ok()?;
    let state = std::env::current_dir().ok();
    let folder = file.parent().filter(|it| state.is_some_and(|state| !state.starts_with(it)));
    Some(folder.unwrap_or(&file).into())
}
