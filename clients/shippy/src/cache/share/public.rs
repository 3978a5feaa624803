//! Which files are from the public registry's packages, which alone may go to the box unread, or
//! under `SHIPPY_UPLOAD=dependencies`.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use serde::{Deserialize, de::IgnoredAny};
use shippy_inputs::PUBLIC_INDEX;
use shippy_unit::{Place, RelativePath, Root};

use crate::cargo::{LockFile, Locked};
use crate::{cache::Unit, logging::OrLog};

/// How a lock file names the public registry, whatever mirror stands in for it.
const SOURCE: &str = "registry+https://github.com/rust-lang/crates.io-index";

/// What `cargo vendor` leaves in each package.
#[derive(Default, Deserialize)]
struct Checksums {
    files: BTreeMap<RelativePath, IgnoredAny>,
}

pub struct PublicPackages<'a> {
    unit: &'a Unit,
    /// For each possible folder name, whether every locked package of that name is public.
    folders: HashMap<String, bool>,
    vendored: HashMap<String, Checksums>,
}

impl<'a> PublicPackages<'a> {
    pub fn new(unit: &'a Unit, project: &Path) -> Self {
        let lock = LockFile::above(project);
        let mut folders = HashMap::new();
        for Locked { name, version, source, .. } in lock.package {
            for folder in [format!("{name}-{version}"), name] {
                *folders.entry(folder).or_insert(true) &= source.as_deref() == Some(SOURCE);
            }
        }
        Self { unit, folders, vendored: HashMap::new() }
    }

    pub fn holds(&mut self, place: &Place) -> bool {
        let Some((first, rest)) = place.path.as_str().split_once('/') else { return false };
        let is_locked = |folder: &str| self.folders.get(folder) == Some(&true);
        match place.root {
            Root::Registry => {
                // A repository can name any registry as the mirror.
                first == PUBLIC_INDEX && self.unit.layout.mirror().is_none()
                    || rest.split('/').next().is_some_and(is_locked)
            }
            // Anything may have been put beside a vendored package's own files.
            Root::Source if self.unit.recipe.source_name.is_some() && is_locked(first) => {
                let read = || {
                    let package = self.unit.path(&Root::Source.into()).join(first);
                    let list = package.join(".cargo-checksum.json");
                    let what = "cannot read a vendored package's list of files";
                    serde_json::from_slice(&fs::read(list).or_log(what)?).or_log(what)
                };
                let listed =
                    self.vendored.entry(first.into()).or_insert_with(|| read().unwrap_or_default());
                rest.parse().is_ok_and(|path: RelativePath| listed.files.contains_key(&path))
            }
            _ => false,
        }
    }
}
