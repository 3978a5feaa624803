//! Which folders of vendored packages may be a source root.
//!
//! A vendored package may use its neighbours' headers, so its root is the folder around it. But any
//! package can carry a `.cargo-checksum.json`, and must not gain what lies beside it that way.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Invocation;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VendorFolders {
    /// The folder of the manifest that the user builds. No alias or nested cargo can change it.
    project: Option<PathBuf>,
    /// Cargo's directory sources, without links.
    configured: Vec<PathBuf>,
}

impl VendorFolders {
    pub fn of(Invocation { typed_project, configuration, .. }: &Invocation) -> Self {
        let project = typed_project.ancestors().find(|folder| folder.join("Cargo.toml").is_file());
        let configured = configuration.directory_sources().filter_map(|it| it.canonicalize().ok());
        // A session is JSON, and a root is UTF-8 anyway.
        let is_text = |path: &PathBuf| path.to_str().is_some();
        Self {
            project: project.map(PathBuf::from).filter(is_text),
            configured: configured.filter(is_text).collect(),
        }
    }

    /// Takes a nested cargo's directory sources in the place of these.
    pub fn move_to(&mut self, invocation: &Invocation) {
        self.configured = Self::of(invocation).configured;
    }

    /// The folder around `package`, which has no link in its path, if the package is really vendored.
    pub fn around<'a>(&self, package: &'a Path) -> Option<&'a Path> {
        let folder = package.parent().filter(|_| package.join(".cargo-checksum.json").is_file())?;
        let is_configured = self.configured.iter().any(|it| it == folder);
        let is_vendor = match &self.project {
            Some(project) if folder.starts_with(project) => true,
            // The project's own configuration can call the folder above it a directory source.
            Some(project) if project.starts_with(folder) => false,
            _ => is_configured,
        };
        is_vendor.then_some(folder)
    }
}
