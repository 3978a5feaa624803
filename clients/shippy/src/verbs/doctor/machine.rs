//! The checks that need no box.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use shippy_confine::Files;
use shippy_inputs::{Memo, system_image};
use shippy_observe::{Event, EventSink, PRELOAD, Stream};
use shippy_unit::{ImageId, Place, Root};

use super::Checks;
use crate::cache::{Toolchain, observer};
use crate::repository::Repository;
use crate::{cargo, local::Store, process, settings::Settings};

/// Less free disk than this would not hold one large program.
const MIN_FREE_SPACE: ByteSize = ByteSize::mib(256);

/// What is compared with the box.
pub struct Platform {
    /// The toolchain, and what its `rustc -V` prints.
    pub toolchain: Option<(Toolchain, String)>,
    /// `None` unless `cc` is the operating system's.
    pub image: Option<ImageId>,
}

pub fn check(checks: &mut Checks, settings: &Settings) -> Result<Platform> {
    let directory = std::env::current_dir()?;
    project(checks, &cargo::Invocation::here()?);
    let memo = match store(checks, settings, &directory) {
        Ok(store) => store.memo,
        Err(error) => {
            checks.fault("store", error, "free some disk or correct the folder's owner and mode, or set SHIPPY_DIR to another");
            Memo::over(process::memory_file(&[])?.0)
        }
    };
    let toolchain = Toolchain::here(&memo).map_err(anyhow::Error::from).and_then(|toolchain| {
        let version =
            Command::new(&toolchain.rustc).arg("-V").env_remove("SHIPPY_TOKEN").output()?.stdout;
        Ok((toolchain, String::from_utf8_lossy(&version).trim().to_owned()))
    });
    let fix = "install Rust with rustup, and have RUSTC unset or name a toolchain's bin/rustc";
    let toolchain = toolchain.map_err(|error| checks.fault("toolchain", error, fix)).ok();
    match observe(toolchain.as_ref().map_or("/bin/sh".as_ref(), |(it, _)| &it.rustc)) {
        Ok(()) => checks.ok("observing", "a run's reads of files and variables are seen"),
        Err(error) => checks.fault(
            "observing",
            format_args!("{error:#}, so nothing that runs here is stored"),
            "use Linux 5.19 or later, outside any other observer; a container must allow seccomp listeners and process_vm_readv",
        ),
    }
    if settings.prime
        && let Err(error) = Files::can_restrict()
    {
        let fix = "add landlock to the kernel's lsm= list, or set SHIPPY_PRIME=off";
        checks.note("priming", error, fix);
    }
    let image = linker(checks, settings).then(|| system_image(&memo));
    Ok(Platform { toolchain, image })
}

fn project(checks: &mut Checks, invocation: &cargo::Invocation) {
    match Repository::find(&invocation.project) {
        Err(error) => checks.fault("project", error, "correct it; see shippy.toml(5)"),
        Ok(Repository { warning: Some(warning), .. }) => {
            checks.note("project", warning, "see shippy.toml(5)")
        }
        Ok(_) => {}
    }
    let is_missing = |path: &Path| path.is_absolute() && !path.exists();
    match invocation.wrapper().filter(|it| !it.program.as_os_str().is_empty()) {
        None => checks.ok(
            "cargo",
            "only builds through shippy use the cache; `shippy setup` adds plain cargo's",
        ),
        Some(wrapper) if wrapper.is_another() => checks.fault(
            "cargo",
            format_args!(
                "{wrapper} names the wrapper {}, so builds go without the cache",
                wrapper.program.display()
            ),
            "remove that setting, or run `shippy setup --replace` if it is in cargo's home",
        ),
        Some(wrapper) if is_missing(&wrapper.program) => checks.fault(
            "cargo",
            format_args!("{wrapper} names {}, which is gone", wrapper.program.display()),
            "run `shippy setup` again",
        ),
        Some(_) => checks.ok("cargo", "plain cargo uses the local store too"),
    }
}

fn store(checks: &mut Checks, settings: &Settings, directory: &Path) -> Result<Store> {
    let (store, path) = (Store::open(&settings.store)?, settings.store.display());
    let mut probe = store.temporary(false)?;
    probe.file.write_all(&[0; 4096]).with_context(|| format!("cannot write in {path}"))?;
    drop(probe);
    let disk = rustix::fs::statvfs(&settings.store)?;
    let free = ByteSize(disk.f_bavail * disk.f_frsize);
    let found = format!("{} of {} in {path}", ByteSize(store.size().bytes), settings.max_size);
    let is_a_project = directory.ancestors().any(|it| it.join("Cargo.toml").exists());
    if free < MIN_FREE_SPACE {
        checks.fault(
            "store",
            format_args!("{found}, whose disk has only {free} free"),
            "free some disk, as with `shippy gc --max-size SIZE`",
        );
    } else if is_a_project && settings.store.metadata()?.dev() != directory.metadata()?.dev() {
        checks.note(
            "store",
            format_args!(
                "{found}, on another file system than this project, so every hit is copied"
            ),
            "set SHIPPY_DIR to a folder on the project's file system",
        );
    } else {
        checks.ok("store", found);
    }
    Ok(store)
}

#[derive(Default)]
struct Seen {
    path: bool,
    preload: bool,
}

impl EventSink for Seen {
    fn is_unstorable(&self) -> bool {
        false
    }

    fn event(&mut self, event: Event) {
        self.path |= matches!(event, Event::Path { .. });
        self.preload |= matches!(event, Event::Preloaded { .. });
    }

    fn output(&mut self, _: Stream, _: &[u8]) {}
}

fn observe(program: &Path) -> Result<()> {
    let ((_library, preload), mut seen) = (process::memory_file(PRELOAD)?, Seen::default());
    let mut command = Command::new(program);
    command.env_clear().arg("-V");
    observer(&preload, 0).run(command, &[], &mut seen).map_err(|error| anyhow!("{error}"))?;
    ensure!(seen.path, "a run's calls cannot be read");
    ensure!(seen.preload, "{} does not load a preloaded library", program.display());
    Ok(())
}

/// Whether `cc` is the operating system's.
fn linker(checks: &mut Checks, settings: &Settings) -> bool {
    let is_the_systems = |path: &PathBuf| {
        let path =
            path.canonicalize().ok().and_then(|it| it.to_str()?.strip_prefix('/')?.parse().ok());
        path.is_some_and(|path| Place { root: Root::Machine, path }.is_distribution_file())
    };
    match process::on_path("cc").next() {
        None => checks.fault("linker", "there is no cc on PATH", "install a C compiler, such as gcc"),
        Some(path) if settings.server.is_some() && !is_the_systems(&path) => checks.fault(
            "linker",
            format_args!("cc is {}, which is not the system's, so no macro or script, and nothing built on one, is shared with the box", path.display()),
            "put the system's cc first on PATH",
        ),
        Some(path) if settings.server.is_none() => checks.ok("linker", path.display()),
        Some(_) => return true,
    }
    false
}
