//! Preparing the state directory that `shippy_daemon::layout` describes.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use shippy_daemon::Daemon::{Broker, Sandbox, Store, Worker};
use shippy_daemon::{Daemon, Socket, layout};
use shippy_toolchain::Sysroot;
use shippy_wire::ijson;

use crate::uids::Uids;

/// The daemons' copy of the configuration, whose original they may be unable to read.
pub const CONFIG: &str = "run/config.toml";

/// Marks the directory as a box's, and remembers its uids.
const RECORD: &str = "box.json";
const FORMAT: u32 = 1;

/// Each folder with its owner, group and mode.
const FOLDERS: [(&str, Daemon, Daemon, u32); 7] = [
    (layout::RUN, Broker, Broker, 0o755),
    (layout::BROKER, Broker, Broker, 0o700),
    (layout::STORE, Store, Store, 0o700),
    (layout::WORKER, Worker, Worker, 0o700),
    (layout::STAGE, Store, Sandbox, 0o750),
    (layout::SANDBOX, Sandbox, Sandbox, 0o700),
    (layout::TOOLCHAINS, Store, Store, 0o755),
];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    format: u32,
    uids: Uids,
}

/// The state directory, which is this process's working directory and locked against other boxes.
pub struct StateDirectory {
    _lock: File,
    uids: Uids,
}

impl StateDirectory {
    pub fn enter(path: &Path, config: &str, is_worker: bool) -> anyhow::Result<Self> {
        Self::prepare(path, config, is_worker)
            .with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn uids(&self) -> Uids {
        self.uids
    }

    fn prepare(path: &Path, config: &str, is_worker: bool) -> anyhow::Result<Self> {
        fs::create_dir_all(path)?;
        let directory = File::open(path)?;
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another shippy-box is running there"),
            locked => locked?,
        }
        let mode = ensure_only_we_can_write(&directory)?;
        // Before changing directory, since the working directory decides which rustc rustup picks.
        let sysroot = (!path.join(layout::TOOLCHAINS).exists()).then(Sysroot::on_path);
        // A worker fetches what it lacks.
        let sysroot = sysroot.filter(|it| it.is_ok() || !is_worker);
        rustix::process::fchdir(&directory)?;

        let uids = recorded_uids()?;
        if uids.are_separate() && mode & 0o011 != 0o011 {
            log::info!("letting other uids pass through {}, for the daemons", path.display());
            directory.set_permissions(Permissions::from_mode(mode | 0o011))?;
        }
        if let Some(sysroot) = sysroot {
            install_first_toolchain(sysroot, uids)?;
        }
        remove_if_present(layout::RUN)?;
        remove_if_present(&Socket::Control.path())?;
        for (name, owner, group, mode) in FOLDERS {
            fs::create_dir_all(name).with_context(|| format!("cannot make {name}"))?;
            uids.chown(Path::new(name), owner, group)?;
            fs::set_permissions(name, Permissions::from_mode(mode))?;
        }
        fs::write(CONFIG, config).with_context(|| format!("cannot write {CONFIG}"))?;
        Ok(Self { _lock: directory, uids })
    }
}

/// Whoever can write to the state directory can swap the tokens file, or misdirect root's `chown`.
/// Returns the directory's mode.
fn ensure_only_we_can_write(directory: &File) -> anyhow::Result<u32> {
    let found = directory.metadata()?;
    let (owner, uid) = (found.uid(), geteuid().as_raw());
    ensure!(owner == uid, "it belongs to uid {owner}, but this is uid {uid}");
    // An ordinary account's group is commonly its own, and its umask 002.
    let others_write = if uid == 0 && found.gid() != 0 { 0o022 } else { 0o002 };
    ensure!(found.mode() & others_write == 0, "other accounts can write to it");
    Ok(found.mode() & 0o7777)
}

fn recorded_uids() -> anyhow::Result<Uids> {
    let bytes = match fs::read(RECORD) {
        Err(error) if error.kind() == ErrorKind::NotFound => return record_new_uids(),
        bytes => bytes.with_context(|| format!("cannot read {RECORD}"))?,
    };
    let record: Record =
        ijson::from_slice(&bytes).with_context(|| format!("{RECORD} is damaged"))?;
    ensure!(record.format == FORMAT, "{RECORD} has format {}, not {FORMAT}", record.format);
    let uids = record.uids.complete()?.confirm()?;
    if uids == record.uids { Ok(uids) } else { record_uids(uids) }
}

fn record_new_uids() -> anyhow::Result<Uids> {
    for (name, ..) in FOLDERS {
        let present = Path::new(name).symlink_metadata().is_ok();
        ensure!(!present, "it holds `{name}` but no {RECORD}, so it is not a box's directory");
    }
    record_uids(Uids::choose()?)
}

fn record_uids(uids: Uids) -> anyhow::Result<Uids> {
    let unfinished = format!("{RECORD}.new");
    let mut file = File::create(&unfinished)?;
    file.write_all(&ijson::to_vec(&Record { format: FORMAT, uids })?)?;
    file.sync_all()?;
    fs::rename(unfinished, RECORD)?;
    Ok(uids)
}

/// The toolchains' folder appears only when it is complete, so an interrupted first start is a first start again.
fn install_first_toolchain(sysroot: anyhow::Result<Sysroot>, uids: Uids) -> anyhow::Result<()> {
    let unfinished = format!("{}.new", layout::TOOLCHAINS);
    remove_if_present(&unfinished)?;
    fs::create_dir(&unfinished)?;
    match sysroot {
        Ok(sysroot) => {
            let toolchain = shippy_toolchain::install(Path::new(&unfinished), &sysroot)?;
            log::info!("installed {}", toolchain.version);
        }
        Err(error) => {
            log::warn!("installed no toolchain: {error:#}");
            log::warn!("no claim can be verified until you run `shippyctl toolchain add SYSROOT`");
        }
    }
    chown_folders_to_store(Path::new(&unfinished), uids)?;
    Ok(fs::rename(unfinished, layout::TOOLCHAINS)?)
}

/// The store must own the folders to remove the toolchain. Files stay root's: they may be hard links.
fn chown_folders_to_store(folder: &Path, uids: Uids) -> anyhow::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            chown_folders_to_store(&entry.path(), uids)?;
        }
    }
    uids.chown(folder, Store, Store)
}

fn remove_if_present(name: &str) -> anyhow::Result<()> {
    let removed = match fs::symlink_metadata(name) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(name),
        Ok(_) => fs::remove_file(name),
        Err(_) => Ok(()),
    };
    removed.with_context(|| format!("cannot remove {name}"))
}
