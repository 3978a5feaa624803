//! Cargo as the agent sees it: its arguments, its configuration and its process.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, fs::File, io};

use anyhow::{Result, bail};
use nix::sys::signal::{SIGINT, kill};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Stops;
use crate::{process, settings::read_toml};

/// The arguments that are cargo's, and not those of a program that it runs.
fn own(arguments: &[OsString]) -> impl Iterator<Item = &str> {
    arguments.iter().map(|it| it.to_str().unwrap_or_default()).take_while(|it| *it != "--")
}

pub fn is_quiet(arguments: &[OsString]) -> bool {
    own(arguments).any(|it| it == "-q" || it == "--quiet")
}

/// The folder of the project that these arguments build.
pub fn project_folder(arguments: &[OsString], directory: &Path) -> PathBuf {
    let value_of = |option: &str| {
        let mut rest = own(arguments).skip_while(|it| it.split('=').next() != Some(option));
        rest.next()?.split_once('=').map(|(_, value)| value).or_else(|| rest.next()).map(Path::new)
    };
    let installed = value_of("--path").filter(|_| own(arguments).any(|it| it == "install"));
    let given = value_of("--manifest-path").and_then(Path::parent).or(installed);
    given
        .and_then(|folder| directory.join(folder).canonicalize().ok())
        .unwrap_or_else(|| directory.into())
}

/// Cargo's configuration files, the one that decides first.
pub fn configuration(
    directory: &Path,
    cargo_home: &Path,
) -> impl Iterator<Item = (PathBuf, toml::Table)> {
    let above = directory.ancestors().map(|folder| folder.join(".cargo"));
    let folders = above.filter(move |folder| folder != cargo_home).chain([cargo_home.into()]);
    let files = folders.flat_map(|folder| ["config", "config.toml"].map(|name| folder.join(name)));
    files.filter_map(|path| read_toml(&path).ok()?.map(|table| (path, table)))
}

/// Cargo has room for one wrapper. The user's may change what is built, so it keeps its place.
pub fn refuse_another_wrapper(directory: &Path, cargo_home: &Path) -> Result<()> {
    let variables = ["RUSTC_WRAPPER", "CARGO_BUILD_RUSTC_WRAPPER"].into_iter();
    let variables =
        variables.filter_map(|name| Some((name.to_owned(), PathBuf::from(env::var_os(name)?))));
    let files = configuration(directory, cargo_home).filter_map(|(path, table)| {
        let wrapper = table.get("build")?.get("rustc-wrapper")?.as_str()?.into();
        Some((format!("build.rustc-wrapper in {}", path.display()), wrapper))
    });
    match variables.chain(files).next() {
        Some((setting, wrapper))
            if !wrapper.as_os_str().is_empty() && !wrapper.ends_with("shippy") =>
        {
            bail!(
                "{setting} names the wrapper {}, which shippy cannot stand beside (set RUSTC_WRAPPER to nothing to use shippy)",
                wrapper.display()
            )
        }
        _ => Ok(()),
    }
}

/// A terminal sends Ctrl-C to its whole foreground group, cargo included.
fn is_in_foreground() -> bool {
    File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Runs cargo and passes signals on to it. Also says whether there was one.
pub(super) async fn run(mut command: Command, stops: &mut Stops) -> io::Result<(ExitStatus, bool)> {
    process::tie_to_this_thread(&mut command);
    let mut cargo = tokio::process::Command::from(command).spawn()?;
    // Each unit under way takes a dozen here. Cargo has started with the user's own limit.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let mut was_stopped = false;
    loop {
        tokio::select! {
            biased;
            stop = stops.next() => {
                was_stopped = true;
                if let Some(id) = cargo.id().filter(|_| stop != SIGINT || !is_in_foreground()) {
                    let _ = kill(Pid::from_raw(id as i32), stop);
                }
            }
            status = cargo.wait() => return Ok((status?, was_stopped)),
        }
    }
}
