//! Whether a package is from the public registry, which alone may go to the box whole.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, de::IgnoredAny};
use shippy_unit::{Place, RelativePath, Root, Rooted};

use super::Work;

/// How a lock file names the public registry, whatever mirror stands in for it.
const SOURCE: &str = "registry+https://github.com/rust-lang/crates.io-index";
/// How the folder begins in which cargo unpacks that registry's packages, if there is no mirror.
const FOLDER: &str = "index.crates.io-";

#[derive(Deserialize)]
struct LockFile {
    package: Vec<Locked>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: String,
    source: Option<String>,
}

/// What `cargo vendor` leaves in each package.
#[derive(Deserialize)]
struct Checksums {
    files: BTreeMap<RelativePath, IgnoredAny>,
}

impl Work<'_> {
    /// The files of the unit's package, if that is public.
    pub(super) fn public_files(&self, project: &Path) -> Option<Vec<Place>> {
        let package =
            self.unit.recipe.variables.get("CARGO_MANIFEST_DIR").and_then(Rooted::place)?;
        let is_public = || {
            package.path.first().starts_with(FOLDER)
                || self.is_locked_as_public(project) == Some(true)
        };
        match package.root {
            Root::Registry if is_public() => Some(self.files_below(&package)),
            // Anything may have been put beside a vendored package's own files.
            Root::Source if self.unit.recipe.source_name.is_some() => {
                let listed =
                    fs::read(self.unit.path(&package).join(".cargo-checksum.json")).ok()?;
                let Checksums { files } = serde_json::from_slice(&listed).ok()?;
                self.is_locked_as_public(project)?
                    .then(|| files.keys().map(|it| package.join(it)).collect())
            }
            _ => None,
        }
    }

    fn is_locked_as_public(&self, project: &Path) -> Option<bool> {
        let text =
            project.ancestors().find_map(|it| fs::read_to_string(it.join("Cargo.lock")).ok())?;
        let own = (self.unit.recipe.package(), self.call.variable("CARGO_PKG_VERSION")?);
        let LockFile { mut package } = toml::from_str(&text).ok()?;
        package.retain(|locked| (&*locked.name, &*locked.version) == own);
        Some(matches!(&package[..], [only] if only.source.as_deref() == Some(SOURCE)))
    }

    /// Every file and folder, following no link.
    pub(super) fn files_below(&self, top: &Place) -> Vec<Place> {
        let (mut found, mut folders) = (Vec::new(), vec![top.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in self.unit.path(&folder).read_dir().into_iter().flatten().flatten() {
                let name = entry.file_name().to_str().and_then(|name| name.parse().ok());
                let (Some(name), Ok(kind)) = (name, entry.file_type()) else { continue };
                folders.extend(kind.is_dir().then(|| folder.join(&name)));
                found.extend((kind.is_dir() || kind.is_file()).then(|| folder.join(&name)));
            }
        }
        found
    }
}
