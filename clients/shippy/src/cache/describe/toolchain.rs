//! Which compiler a command really starts.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use shippy_inputs::{Memo, Uncacheable};
use shippy_unit::{SHARED_PREFIXES, ToolchainId};

use crate::cargo::Call;

pub struct Toolchain {
    pub rustc: PathBuf,
    /// `None` for a compiler that is part of the operating system.
    pub root: Option<PathBuf>,
    pub digest: ToolchainId,
}

impl Toolchain {
    /// The toolchain that cargo would use in this process's working directory.
    pub fn here(memo: &Memo) -> Result<Self, Uncacheable> {
        let rustc = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
        Self::of(&rustc, &Call::own(std::slice::from_ref(&rustc)), memo)
    }

    /// `program` is a path, or a name on `PATH`.
    pub fn of(program: &OsStr, call: &Call, memo: &Memo) -> Result<Self, Uncacheable> {
        let unknown =
            || Uncacheable(format!("the compiler {program:?} is not a toolchain's own rustc"));
        let found = match Path::new(program).components().count() {
            1 => std::env::split_paths(call.variable("PATH").unwrap_or_default())
                .map(|folder| call.directory.join(folder).join(program))
                .find(|path| path.is_file()),
            _ => Some(call.directory.join(program)),
        };
        let found = found.ok_or_else(unknown)?;
        let found = if is_rustups_proxy(&found) { behind_proxy(&found, call)? } else { found };
        let rustc = found.canonicalize()?;
        let is_sysroot =
            |it: &&Path| rustc.ends_with("bin/rustc") && it.join("lib/rustlib").is_dir();
        let sysroot = rustc.ancestors().nth(2).filter(is_sysroot).ok_or_else(unknown)?;
        let root = (!SHARED_PREFIXES.map(Path::new).contains(&sysroot))
            .then(|| as_spelled(&found, sysroot).into());
        let content = memo.blob(&rustc, &rustc.metadata()?)?.digest;
        Ok(Self { digest: ToolchainId(content.0), root, rustc })
    }
}

/// The sysroot as the compiler's path has it, with any links. rustup uses that for the loader's path too.
fn as_spelled<'a>(rustc: &'a Path, sysroot: &'a Path) -> &'a Path {
    let is_another_spelling = |it: &&Path| {
        *it != sysroot
            && it.iter().all(|name| name != "..")
            && it.canonicalize().is_ok_and(|real| real == sysroot)
    };
    rustc.ancestors().nth(2).filter(is_another_spelling).unwrap_or(sysroot)
}

fn is_rustups_proxy(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(&path.with_file_name("rustup")).is_some_and(|rustup| Some(rustup) == identity(path))
}

/// Cargo goes past the proxy itself whenever rustup started it, so this is rarely needed.
fn behind_proxy(proxy: &Path, call: &Call) -> Result<PathBuf, Uncacheable> {
    let mut command = Command::new(proxy);
    command.arg("--print=sysroot").current_dir(&call.directory).env_clear().envs(&call.environment);
    let answer = command.output()?;
    let sysroot = String::from_utf8(answer.stdout).ok().filter(|_| answer.status.success());
    Ok(Path::new(sysroot.ok_or("rustup does not say which compiler it starts")?.trim_end())
        .join("bin/rustc"))
}
