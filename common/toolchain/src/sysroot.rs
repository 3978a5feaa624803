//! Reading the sysroot that a toolchain is copied from.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use shippy_unit::SHARED_PREFIXES;

use crate::{COMPILER, SYSROOT_FOLDERS};

/// A folder with a working `bin/rustc`, and the files in it that the box needs.
pub struct Sysroot {
    root: PathBuf,
    pub(crate) version: String,
    files: Vec<String>,
}

impl Sysroot {
    /// The sysroot of the `rustc` on `PATH`.
    pub fn on_path() -> anyhow::Result<Self> {
        Self::at(Path::new(&rustc_output(Path::new("rustc"), &["--print", "sysroot"])?))
    }

    /// Runs the `bin/rustc` under `root` to learn its version, unless it is for another architecture.
    pub fn at(root: &Path) -> anyhow::Result<Self> {
        let root =
            root.canonicalize().with_context(|| format!("cannot open {}", root.display()))?;
        ensure!(
            root.join(COMPILER).is_file() && root.join("lib/rustlib").is_dir(),
            "{} is not a sysroot, which has {COMPILER} and lib/rustlib: `rustc --print sysroot` \
             prints one",
            root.display()
        );
        let version = match foreign_host(&root) {
            Some(host) => format!("rustc for {host}"),
            None => rustc_output(&root.join(COMPILER), &["-V"])?,
        };
        let mut sysroot = Self { root, version, files: Vec::new() };
        if SHARED_PREFIXES.map(Path::new).contains(&&*sysroot.root) {
            // Runs see the system's own compiler. This copy only names it.
            sysroot.files.push(COMPILER.into());
            return Ok(sysroot);
        }
        for part in SYSROOT_FOLDERS {
            sysroot.collect(part.to_owned(), &mut Vec::new())?;
        }
        Ok(sysroot)
    }

    /// Links are followed, since what they point to may not exist in the sandbox. `above` holds the
    /// real paths of the folders now being listed.
    fn collect(&mut self, name: String, above: &mut Vec<PathBuf>) -> anyhow::Result<()> {
        let path = self.root.join(&name);
        let cannot_read = || format!("cannot read {}", path.display());
        match fs::metadata(&path) {
            Ok(found) if found.is_file() => self.files.push(name),
            Ok(found) if found.is_dir() => {
                let real = path.canonicalize().with_context(cannot_read)?;
                let circular = above.contains(&real) || self.root.starts_with(&real);
                ensure!(!circular, "{} links to a folder that contains it", path.display());
                above.push(real);
                for entry in fs::read_dir(&path).with_context(cannot_read)? {
                    let Ok(entry) = entry.with_context(cannot_read)?.file_name().into_string()
                    else {
                        bail!("a name in {} is not UTF-8", path.display());
                    };
                    self.collect(format!("{name}/{entry}"), above)?;
                }
                above.pop();
            }
            Ok(_) => bail!("{} is neither a file nor a folder", path.display()),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(cannot_read),
        }
        Ok(())
    }

    /// Opens each file in turn, and gives its path from the sysroot.
    pub(crate) fn files(&self) -> impl Iterator<Item = anyhow::Result<(&str, File)>> {
        self.files.iter().map(|name| {
            let path = self.root.join(name);
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()));
            Ok((name.as_str(), file?))
        })
    }
}

/// The sysroot's host, if that has another architecture. Only the host's folder has programs.
fn foreign_host(root: &Path) -> Option<String> {
    let targets = root.join("lib/rustlib").read_dir().ok()?.flatten();
    let hosts = targets.filter(|it| it.path().join("bin").is_dir());
    let mut hosts = Vec::from_iter(hosts.filter_map(|it| it.file_name().into_string().ok()));
    let is_native = hosts.iter().any(|it| it.starts_with(std::env::consts::ARCH));
    hosts.pop().filter(|_| !is_native)
}

/// The architecture on which a sysroot's programs run, such as `aarch64`.
pub fn architecture(root: &Path) -> String {
    let host = foreign_host(root);
    host.as_ref().and_then(|it| it.split('-').next()).unwrap_or(std::env::consts::ARCH).into()
}

fn rustc_output(rustc: &Path, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(rustc).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", rustc.display()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed: {}", rustc.display(), stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned())
}
