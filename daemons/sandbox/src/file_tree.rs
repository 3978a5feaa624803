//! The files that exist for a run.
//!
//! ```text
//! /usr /bin /sbin /lib*    the machine's, read-only
//! /etc                     four files, and the machine's alternatives
//! /dev                     five devices and four links
//! /proc                    the run's processes, and nothing else
//! /shippy-run/ROOT         the stage and the toolchain, read-only, and an empty home
//! /tmp, the output folder  one tmpfs of limited size, which also takes a script's new files in its package
//! ```
//!
//! A root whose path the result holds is then moved to that path.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Context;
use rustix::fs::{CWD, Dir, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags};
use shippy_daemon::config::Limits;
use shippy_ipc::sandbox::path_in_run;
use shippy_unit::{FileName, OutputArea, Place, RelativePath, Root, rust_src};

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
/// Each entry of a script's package takes a mount, and some time.
const MAX_PACKAGE_MOUNTS: usize = 1000;

/// Makes the run's tree this process's root.
pub fn build_and_enter(spec: &RunSpec, limits: &Limits) -> Result<(), Failure> {
    stop_propagation().context("cannot make mounts private")?;
    let root = new_root().context("cannot mount a new root")?;
    add_system(&root)?;
    add_etc(&root).context("cannot write /etc")?;
    add_devices(&root).context("cannot mount /dev")?;
    add_proc(&root)?;
    add_preload(&root).context("cannot write the preloaded library")?;
    let toolchain = add_toolchain(&root, &spec.toolchain)?;
    if spec.hides_rust_src {
        hide_rust_src(&toolchain).context("cannot hide rust-src")?;
    }
    add_stage(&root, &spec.stage).context("cannot mount the stage")?;
    let (in_temporary, others): (Vec<_>, Vec<_>) =
        spec.locations.iter().partition(|(_, path)| path.is_within(inside(TEMPORARY)));
    others.iter().try_for_each(|(_, path)| make_folders(&root, path))?;
    freeze(&root).context("cannot make the root read-only")?;
    let scratch = new_scratch(limits).context("cannot mount a place to write")?;
    add_temporary_folder(&root, &scratch).context("cannot mount /tmp")?;
    add_output_folder(&root, &scratch, spec.recipe.outputs())?;
    if let Some(package) = spec.scratch_package() {
        add_package_folder(&root, &scratch, package)?;
    }
    in_temporary.iter().try_for_each(|(_, path)| make_folders(&root, path))?;
    for (moved, path) in spec.locations.iter() {
        move_root(&root, moved, path).context("cannot move a root to its sender's path")?;
    }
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

fn add_toolchain(root: &OwnedFd, toolchain: &Path) -> Result<OwnedFd, Failure> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = match rustix::fs::open(toolchain, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Err(Failure::of_recipe("the box does not have its toolchain")),
        folder => folder.context("cannot open the toolchain")?,
    };
    let mounted = Mount::of(folder, "", READ_ONLY)
        .and_then(|view| view.add(root, inside(&path_in_run(Root::Toolchain))));
    Ok(mounted.context("cannot mount the toolchain")?)
}

fn hide_rust_src(toolchain: &OwnedFd) -> io::Result<()> {
    match open_folder(toolchain, rust_src::COMPONENT) {
        Err(Errno::NOENT) => Ok(()),
        folder => Mount::new("tmpfs", &[("mode", "755")], READ_ONLY)?.cover(folder?, "").map(drop),
    }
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
    let staged = open_staged(root, &area.folder, "output folder")?;
    let names = names_in(&staged)?;
    if let Some(name) = names.iter().find(|name| area.allows(&(*name).clone().into())) {
        let name = name.as_str();
        return Err(Failure::of_recipe(format!("{name:?} is an input where an output goes")));
    }
    cover_with_writable(&staged, &names, scratch, "out")
}

/// Does the same for a script's package, which stays read-only if it has too many inputs for that. The
/// key of a run that tries to write there says which it was.
fn add_package_folder(root: &OwnedFd, scratch: &OwnedFd, package: &Place) -> Result<(), Failure> {
    let staged = open_staged(root, package, "package's folder")?;
    let names = names_in(&staged)?;
    match names.len() <= MAX_PACKAGE_MOUNTS {
        true => cover_with_writable(&staged, &names, scratch, "package"),
        false => Ok(()),
    }
}

fn open_staged(root: &OwnedFd, folder: &Place, what: &str) -> Result<OwnedFd, Failure> {
    let top = open_folder(root, inside(&path_in_run(folder.root)))?;
    open_folder(top, folder.path.as_str()).map_err(|errno| match errno {
        Errno::LOOP | Errno::NOTDIR | Errno::NAMETOOLONG => {
            Failure::of_recipe(format!("a link or a file is in the way of the {what}"))
        }
        _ => anyhow::Error::new(errno).context(format!("cannot open the staged {what}")).into(),
    })
}

fn names_in(folder: &OwnedFd) -> anyhow::Result<Vec<FileName>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        // `.` and `..` do not parse.
        names.extend(entry?.file_name().to_str()?.parse::<FileName>());
    }
    Ok(names)
}

fn cover_with_writable(
    staged: &OwnedFd,
    inputs: &[FileName],
    scratch: &OwnedFd,
    name_in_scratch: &str,
) -> Result<(), Failure> {
    make_folder(scratch, name_in_scratch)?;
    let writable = Mount::of(scratch, name_in_scratch, WRITABLE)?.cover(staged, "")?;
    for name in inputs.iter().map(FileName::as_str) {
        Mount::of(staged, name, READ_ONLY)
            .and_then(|input| input.add(&writable, name).map(drop))
            .with_context(|| format!("cannot mount the input {name:?}"))?;
    }
    Ok(())
}

/// No root has been moved yet, and `path` is outside the system's folders, so it has no link.
fn make_folders(root: &OwnedFd, path: &RelativePath) -> io::Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    make_folders(root, &parent)?;
    match make_folder(root, path.as_str()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// What is mounted in the root moves with it. `path` may lead through the staged sources.
fn move_root(root: &OwnedFd, moved: Root, path: &RelativePath) -> io::Result<()> {
    let (from, to) = (path_in_run(moved), open_folder(root, path.as_str())?);
    let how = MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(root, inside(&from), to, "", how)?)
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
