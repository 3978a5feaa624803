//! `Cargo.lock`, as far as shippy reads it.

use std::path::Path;

use serde::Deserialize;

use crate::logging::OrLog;

#[derive(Default, Deserialize)]
pub struct LockFile {
    pub package: Vec<Locked>,
}

#[derive(Deserialize)]
pub struct Locked {
    pub name: String,
    pub version: String,
    /// `None` for a package that is found by its path.
    pub source: Option<String>,
    /// Each is a name, followed by a version and a source if the name is not enough.
    #[serde(default)]
    dependencies: Vec<String>,
}

impl LockFile {
    /// Empty if it is malformed, which cargo reports.
    pub fn parse(text: &str) -> Self {
        let parsed = toml::from_str(text).map_err(|it| it.message().to_owned());
        parsed.or_log("cannot parse Cargo.lock").unwrap_or_default()
    }

    /// The nearest one in `project` or above it. Empty if there is none.
    pub fn above(project: &Path) -> Self {
        let text =
            project.ancestors().find_map(|it| std::fs::read_to_string(it.join("Cargo.lock")).ok());
        text.as_deref().map(Self::parse).unwrap_or_default()
    }

    /// Whether cargo unpacks one of the packages in a folder of this name.
    pub fn has_folder(&self, folder: &str) -> bool {
        let version_after = |name: &str| folder.strip_prefix(name)?.strip_prefix('-');
        self.package.iter().any(|it| version_after(&it.name) == Some(&it.version))
    }

    /// Whether a package is from a git commit whose id begins so.
    pub fn has_revision(&self, start: &str) -> bool {
        let mut sources = self.package.iter().filter_map(|it| it.source.as_ref()?.rsplit_once('#'));
        sources.any(|(_, commit)| commit.starts_with(start))
    }

    /// The names of the packages that are found by path, each with those of its direct dependencies.
    pub fn local_packages(&self) -> Vec<(&str, Vec<&str>)> {
        let local = self.package.iter().filter(|it| it.source.is_none());
        local
            .map(|it| {
                (&*it.name, it.dependencies.iter().filter_map(|it| it.split(' ').next()).collect())
            })
            .collect()
    }
}
