//! What a build's plan is called: a digest of its lock file, and of all that sets its flags.
//!
//! A plan names the files that its units read, so knowing its name must take knowing the project. The
//! family's name is also part of each seal, where it covers what a recipe holds besides files.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use shippy_inputs::Environment;
use shippy_unit::{Digest, PlanId, Read, Root};

use crate::cargo::LockFile;
use crate::remote::protocol::Toolchain;

/// Cargo's switches and options that change no unit.
const SWITCHES: &[&str] = &[
    "--frozen",
    "--keep-going",
    "--locked",
    "--offline",
    "--quiet",
    "--timings",
    "--verbose",
    "-q",
    "-v",
    "-vv",
];
const OPTIONS: &[&str] =
    &["--color", "--jobs", "--manifest-path", "--message-format", "--target-dir", "-C", "-j", "-m"];

/// What the agent knows of a build before cargo starts.
#[derive(Clone)]
pub struct PlanInputs {
    pub arguments: Vec<OsString>,
    /// Cargo's environment.
    pub environment: Environment,
    pub project: PathBuf,
    pub cargo_home: PathBuf,
    pub mirror: Option<String>,
    pub started: SystemTime,
}

#[derive(Clone, Copy)]
pub struct PlanNames {
    pub exact: PlanId,
    /// Stays the same when versions change, in the lock file or in the root manifest.
    pub family: PlanId,
}

pub struct Workspace {
    pub root: PathBuf,
    pub names: PlanNames,
    pub lock: LockFile,
}

impl Workspace {
    /// False for a read in a package that this build does not use, which may be in the cargo home all
    /// the same.
    pub fn may_make(&self, read: &Read) -> bool {
        let Some(place) = read.place() else { return true };
        let mut names = place.path.as_str().split('/');
        match (place.root, names.nth(1), names.next()) {
            (Root::Registry, Some(package), Some("Cargo.toml")) => self.lock.has_folder(package),
            (Root::Git, Some(revision), _) if place.path.name() == "Cargo.toml" => {
                self.lock.has_revision(revision)
            }
            _ => true,
        }
    }
}

impl PlanInputs {
    /// `None` without a lock file.
    pub fn workspace(&self, first: &Toolchain) -> Option<Workspace> {
        let root = self.project.ancestors().find(|folder| folder.join("Cargo.lock").exists())?;
        let read = |name| fs::read_to_string(root.join(name)).ok();
        let (lock_text, manifest) = (read("Cargo.lock")?, read("Cargo.toml")?);
        let lock = LockFile::parse(&lock_text);
        let member = self.project.strip_prefix(root).ok().and_then(Path::to_str);
        let flags = (first.digest, first.flags, member, selection(&self.arguments));
        let unversioned = manifest.replace(|it: char| it.is_ascii_digit() || it == '.', "");
        let profiles = manifest.parse::<toml::Table>().ok().and_then(|mut it| it.remove("profile"));
        let flags = (flags, profiles);
        let family = PlanId::of_value("plan family", &(flags, unversioned, lock.local_packages()));
        let files = [lock_text, manifest].map(|text| Digest::of_bytes(text.as_bytes()));
        let names = PlanNames { exact: PlanId::of_value("plan", &(family, files)), family };
        Some(Workspace { root: root.canonicalize().ok()?, names, lock })
    }
}

/// The arguments that decide which units there are.
fn selection(arguments: &[OsString]) -> Vec<String> {
    let mut words = arguments.iter().map(|it| it.to_string_lossy().into_owned());
    let mut kept: Vec<String> = Vec::new();
    while let Some(word) = words.next() {
        let runs_a_program =
            || kept.iter().any(|it| matches!(&**it, "build" | "bench" | "test" | "nextest"));
        let has_value = |option: &&str| {
            word.strip_prefix(option).is_some_and(|rest| rest.starts_with('=') || option.len() == 2)
        };
        match &*word {
            // What follows is for the compiler, to which `-C` and `-m` mean something else.
            "--" if !runs_a_program() => {
                kept.push(word);
                kept.extend(words.by_ref());
            }
            "--" => break,
            "b" | "r" | "run" if kept.is_empty() => kept.push("build".into()),
            option if OPTIONS.contains(&option) => drop(words.next()),
            other if SWITCHES.contains(&other) || OPTIONS.iter().any(has_value) => {}
            _ => kept.push(word),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_arguments_that_change_a_unit_count() {
        for (given, counted) in [
            ("build --locked -j 2 --release -j4 --color=never", "build --release"),
            ("run -q --features a -- --features b", "build --features a"),
            ("rustc --target-dir t -- --cfg secret", "rustc -- --cfg secret"),
            ("-C here rustc -mCargo.toml -- -Cpanic=abort", "rustc -- -Cpanic=abort"),
        ] {
            let given = Vec::from_iter(given.split(' ').map(OsString::from));
            assert_eq!(selection(&given).join(" "), counted);
        }
    }
}
