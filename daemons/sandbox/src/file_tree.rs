//! The files that exist for a run.
//!
//! ```text
//! /usr /bin /sbin /lib*    the machine's, read-only
//! /etc                     four files, and the machine's alternatives
//! /dev                     five devices and four links
//! /proc                    the run's processes, and nothing else
//! /shippy-run/ROOT         the stage and the toolchain, read-only, and an empty home
//! /tmp, the output folder  one tmpfs of limited size
//! ```

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Context;
use rustix::fs::{CWD, Dir, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, UnmountFlags};
use shippy_daemon::config::Limits;
use shippy_ipc::sandbox::path_in_run;
use shippy_unit::{OutputArea, Root};

use crate::mounts::{DEVICE, Mount, READ_ONLY, WRITABLE, make_folder, open_folder};
use crate::protocol::{Failure, RunSpec};
use crate::{kernel, limits};

/// The run's uid and gid, as it sees them.
pub const RUN_ID: u32 = 1000;
pub const PRELOAD: &str = "/shippy-run/observe.so";
pub const TEMPORARY: &str = "/tmp";
/// The folder for the second run, made once the first is over.
pub const SECOND_RUN: &str = "/tmp/second-run";
pub const DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// What a run sees of the machine, as far as the machine has it.
pub const SYSTEM: [&str; 12] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    // `cc` and `awk` are links that pass through here.
    "/etc/alternatives",
    // Without it the loader does not find libraries in /usr/local/lib.
    "/etc/ld.so.cache",
    // CMake tells by these where the distribution keeps its libraries.
    "/etc/alpine-release",
    "/etc/arch-release",
    "/etc/debian_version",
];

/// Empty folders in the state directory, which each run covers in its own namespace.
pub const MOUNT_POINTS: [&str; 2] = [NEW_ROOT, SCRATCH];
const NEW_ROOT: &str = "sandbox/root";
const SCRATCH: &str = "sandbox/scratch";

/// The output folder's path inside the run.
pub fn output_folder(area: &OutputArea) -> String {
    format!("{}/{}", path_in_run(area.folder.root), area.folder.path)
}

/// Makes the run's tree this process's root.
pub fn build_and_enter(spec: &RunSpec, limits: &Limits) -> Result<(), Failure> {
    stop_propagation().context("cannot make mounts private")?;
    let root = new_root().context("cannot mount a new root")?;
    add_system(&root)?;
    add_etc(&root).context("cannot write /etc")?;
    add_devices(&root).context("cannot mount /dev")?;
    add_proc(&root)?;
    add_preload(&root).context("cannot write the preloaded library")?;
    add_toolchain(&root, &spec.toolchain)?;
    add_stage(&root, &spec.stage).context("cannot mount the stage")?;
    freeze(&root).context("cannot make the root read-only")?;
    let scratch = new_scratch(limits).context("cannot mount a place to write")?;
    add_temporary_folder(&root, &scratch).context("cannot mount /tmp")?;
    add_output_folder(&root, &scratch, spec.recipe.outputs())?;
    Ok(enter(&root).context("cannot enter the new root")?)
}

/// An absolute path in the run, as a path from the new root.
fn inside(path: &str) -> &str {
    path.trim_start_matches('/')
}

/// Otherwise what the machine mounts later would appear in the run, and be writable.
fn stop_propagation() -> io::Result<()> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(rustix::mount::mount_change("/", private)?)
}

fn new_root() -> io::Result<OwnedFd> {
    let root = Mount::new("tmpfs", &[("mode", "755")], WRITABLE)?.cover(CWD, NEW_ROOT)?;
    for folder in ["/dev", "/etc", TEMPORARY, "/shippy-run", &path_in_run(Root::Home)] {
        make_folder(&root, inside(folder))?;
    }
    Ok(root)
}

fn add_system(root: &OwnedFd) -> anyhow::Result<()> {
    let add = |path: &str| match rustix::fs::readlink(path, []) {
        Ok(text) => Ok(rustix::fs::symlinkat(text, root, inside(path))?),
        Err(Errno::NOENT) => Ok(()),
        Err(_) => Mount::of(CWD, path, READ_ONLY)?.add(root, inside(path)).map(drop),
    };
    SYSTEM
        .into_iter()
        .try_for_each(|path| add(path).with_context(|| format!("cannot mount {path}")))
}

fn add_etc(root: &OwnedFd) -> io::Result<()> {
    let home = path_in_run(Root::Home);
    write(root, "/etc/passwd", format!("shippy:x:{RUN_ID}:{RUN_ID}::{home}:/bin/sh\n"))?;
    write(root, "/etc/group", format!("shippy:x:{RUN_ID}:\n"))?;
    write(root, "/etc/nsswitch.conf", "passwd: files\ngroup: files\n")
}

fn add_devices(root: &OwnedFd) -> io::Result<()> {
    for device in DEVICES {
        Mount::of(CWD, device, DEVICE)?.add(root, inside(device))?;
    }
    for (name, text) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        rustix::fs::symlinkat(format!("/proc/self/fd{text}"), root, format!("dev/{name}"))?;
    }
    Ok(())
}

/// `subset` leaves out all that describes the machine, and `hidepid` the first process.
fn add_proc(root: &OwnedFd) -> anyhow::Result<()> {
    Mount::new("proc", &[("subset", "pid"), ("hidepid", "ptraceable")], READ_ONLY)
        .and_then(|proc| proc.add(root, "proc").map(drop))
        .context(
            "cannot mount /proc (nothing may cover a part of the helper's own: turn off \
             ProtectKernelTunables and ProtectKernelLogs, or unmask the container's /proc)",
        )
}

fn add_preload(root: &OwnedFd) -> io::Result<()> {
    write(root, PRELOAD, shippy_observe::PRELOAD)
}

fn add_toolchain(root: &OwnedFd, toolchain: &Path) -> Result<(), Failure> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = match rustix::fs::open(toolchain, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Err(Failure::of_recipe("the box does not have its toolchain")),
        folder => folder.context("cannot open the toolchain")?,
    };
    Mount::of(folder, "", READ_ONLY)
        .and_then(|view| view.add(root, inside(&path_in_run(Root::Toolchain))))
        .context("cannot mount the toolchain")?;
    Ok(())
}

fn add_stage(root: &OwnedFd, stage: &Path) -> io::Result<()> {
    for supplied in Root::BUILD.into_iter().filter(|root| root.is_supplied()) {
        let folder = open_folder(CWD, stage.join(supplied.name()))?;
        Mount::of(folder, "", READ_ONLY)?.add(root, inside(&path_in_run(supplied)))?;
    }
    Ok(())
}

fn freeze(root: &OwnedFd) -> io::Result<()> {
    kernel::restrict_mounts(root, MountAttrFlags::MOUNT_ATTR_RDONLY)
}

fn new_scratch(limits: &Limits) -> io::Result<OwnedFd> {
    let size = limits::ceiling(limits.run_write_bytes.as_u64()).to_string();
    let inodes = limits::ceiling(limits::MAX_INODES).to_string();
    Mount::new("tmpfs", &[("size", &size), ("nr_inodes", &inodes)], WRITABLE)?.cover(CWD, SCRATCH)
}

fn add_temporary_folder(root: &OwnedFd, scratch: &OwnedFd) -> io::Result<()> {
    make_folder(scratch, "tmp")?;
    Mount::of(scratch, "tmp", WRITABLE)?.cover(root, inside(TEMPORARY)).map(drop)
}

/// Covers the staged output folder with a writable one, and mounts in that each input that it
/// hides. A mount point cannot be removed, renamed or replaced.
fn add_output_folder(root: &OwnedFd, scratch: &OwnedFd, area: &OutputArea) -> Result<(), Failure> {
    let target = open_folder(root, inside(&path_in_run(area.folder.root)))?;
    let staged = open_folder(target, area.folder.path.as_str()).map_err(|errno| match errno {
        Errno::LOOP | Errno::NOTDIR | Errno::NAMETOOLONG => {
            Failure::of_recipe("a link or a file is in the way of the output folder")
        }
        _ => anyhow::Error::new(errno).context("cannot open the staged output folder").into(),
    })?;
    make_folder(scratch, "out")?;
    let writable = Mount::of(scratch, "out", WRITABLE)?.cover(&staged, "")?;
    for entry in Dir::new(staged.try_clone()?)? {
        let name = entry?.file_name().to_str()?.to_owned();
        match name.parse() {
            Ok(path) if area.allows(&path) => {
                return Err(Failure::of_recipe(format!(
                    "{name:?} is an input where an output goes"
                )));
            }
            Ok(_) => Mount::of(&staged, &name, READ_ONLY)
                .and_then(|input| input.add(&writable, &name).map(drop))
                .with_context(|| format!("cannot mount the input {name:?}"))?,
            // `.` and `..`
            Err(_) => {}
        }
    }
    Ok(())
}

/// Stacks the old root on the new one and detaches it, which needs no folder to put it in.
fn enter(root: &OwnedFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

fn write(root: &OwnedFd, path: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = rustix::fs::openat(root, inside(path), flags, Mode::from_raw_mode(0o444))?;
    File::from(file).write_all(content.as_ref())
}
