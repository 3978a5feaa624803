//! `shippy.toml`: a repository's settings for its own build, and for nothing else.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, de::IgnoredAny};
use shippy_unit::{Digest, variables};

use crate::{cargo::LockFile, config_file::read_toml};

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    packages: BTreeMap<String, Package>,
    #[serde(default)]
    tests: Tests,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Package {
    cache: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tests {
    pub cache: bool,
    /// Each is `PACKAGE`, or `PACKAGE/TARGET`.
    pub always_run: Vec<String>,
}

#[derive(Default)]
pub struct Repository {
    /// Whether there is a file.
    pub exists: bool,
    pub env: BTreeMap<String, String>,
    /// The packages that opt out.
    pub uncached: Vec<String>,
    pub tests: Tests,
    /// The file's path, and every package that it names.
    named: Option<(PathBuf, Vec<String>)>,
    /// Names the keys in the file that are ignored, if any.
    pub warning: Option<String>,
}

/// Whether a variable would steer shippy's own processes, which cargo starts with its environment.
fn reaches_shippy(name: &str) -> bool {
    !variables::can_be_keyed(name)
        || name.starts_with("LD_")
        || matches!(name, "GLIBC_TUNABLES" | "RUSTC_WRAPPER")
}

impl Repository {
    pub fn env_digest(&self) -> Digest {
        Digest::of_value("env", &self.env)
    }

    /// Names the packages that the workspace's lock file lacks. A file above the workspace may be meant for
    /// other workspaces too.
    pub fn unmatched_warning(&self, workspace: &Path) -> Option<String> {
        let (path, names) =
            self.named.as_ref().filter(|it| it.0.starts_with(workspace) && !it.1.is_empty())?;
        let locked = Some(LockFile::above(workspace).package).filter(|it| !it.is_empty())?;
        let unmatched = names.iter().filter(|name| !locked.iter().any(|it| it.name == **name));
        let unmatched = Vec::from_iter(unmatched.map(|name| format!("{name:?}"))).join(", ");
        (!unmatched.is_empty())
            .then(|| format!("{}: no package in Cargo.lock is named {unmatched}", path.display()))
    }

    /// Reads the nearest file in `folder` or above it.
    pub fn find(folder: &Path) -> Result<Self> {
        for path in folder.ancestors().map(|folder| folder.join("shippy.toml")) {
            let Some(fields) = read_toml::<Fields>(&path)? else { continue };
            let (refused, env): (BTreeMap<_, _>, _) =
                fields.env.into_iter().partition(|(name, _)| reaches_shippy(name));
            let mut ignored = Vec::from_iter(fields.others.into_keys());
            ignored.extend(refused.keys().map(|name| format!("env.{name}")));
            let warning = (!ignored.is_empty()).then(|| {
                let (path, ignored) = (path.display(), ignored.join(", "));
                format!("{path}: ignoring {ignored}: this file holds only [env] for the build, [packages] and [tests]")
            });
            let tests = fields.tests;
            let tested =
                tests.always_run.iter().filter_map(|it| it.split('/').next().map(String::from));
            let named = Some((path, fields.packages.keys().cloned().chain(tested).collect()));
            let uncached = fields.packages.into_iter().filter(|(_, it)| !it.cache);
            let uncached = uncached.map(|(name, _)| name).collect();
            return Ok(Self { exists: true, env, uncached, tests, named, warning });
        }
        Ok(Self::default())
    }
}
