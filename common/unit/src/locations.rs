//! The real paths at which a run sees some of its roots, because its result holds them.
//!
//! A claim's sender chooses these, so the key of the box's run covers each one.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Digest, Invalid, Place, Read, Readings, RelativePath, Root, Value, invalid};

/// The sandbox has files of its own in these.
const RESERVED: &[&str] = &[
    "bin",
    "dev",
    "etc",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "proc",
    "sbin",
    "shippy-run",
    "sys",
    "usr",
    "tmp/second-run",
];
const MAX_BYTES: usize = 1024;

/// Each path is relative to `/`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<Root, RelativePath>")]
pub struct Locations(BTreeMap<Root, RelativePath>);

impl TryFrom<BTreeMap<Root, RelativePath>> for Locations {
    type Error = Invalid;

    fn try_from(paths: BTreeMap<Root, RelativePath>) -> Result<Self, Invalid> {
        for (root, path) in &paths {
            let is_inside = |(outer, folder): (&Root, &RelativePath)| {
                outer != root
                    && path.is_within(folder.as_str())
                    && (*outer != Root::Source || path == folder)
            };
            let text = path.as_str();
            if !root.is_supplied()
                || matches!(text, "" | "tmp")
                || text.len() > MAX_BYTES
                || text.contains(|it: char| it.is_control() || "\"\\:=<".contains(it))
                || RESERVED.iter().any(|folder| path.is_within(folder))
                || paths.iter().any(is_inside)
            {
                return invalid!("a run cannot have its {root} folder at that path");
            }
        }
        Ok(Self(paths))
    }
}

impl Locations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The value of [`Read::Location`] for a root that is spelled as `given`.
    pub fn value(given: Option<&str>, real: Option<&Path>) -> Value {
        Value::Opaque(Digest::of_value("location", &(given, real)))
    }

    /// The root's absolute path, if it has one of its own.
    pub fn of(&self, root: Root) -> Option<String> {
        self.0.get(&root).map(|path| format!("/{path}"))
    }

    /// A root that holds another comes first.
    pub fn iter(&self) -> impl Iterator<Item = (Root, &RelativePath)> {
        self.0.iter().map(|(root, path)| (*root, path))
    }

    /// What the key of a run at these paths must hold.
    pub fn readings(&self) -> impl Iterator<Item = (Read, Value)> {
        self.0.keys().map(|&root| {
            let path = self.of(root);
            (Read::Location(root), Self::value(path.as_deref(), path.as_deref().map(Path::new)))
        })
    }

    /// Whether the readings are bound to exactly these roots, at these paths.
    pub fn match_with(&self, readings: &Readings) -> bool {
        let bound = readings.0.iter().filter(|(read, _)| matches!(read, Read::Location(_)));
        bound.map(|(read, value)| (read.clone(), value.clone())).eq(self.readings())
    }

    /// The folders in the source root at which other roots are.
    pub(crate) fn mount_points(&self) -> impl Iterator<Item = Place> {
        self.0.values().filter_map(|path| {
            let rest = path.as_str().strip_prefix(self.0.get(&Root::Source)?.as_str())?;
            Some(Place { root: Root::Source, path: rest.strip_prefix('/')?.parse().ok()? })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_cannot_cover_the_sandboxs_own_files_or_another_root() {
        let parse = |json: &str| serde_json::from_str::<Locations>(json);
        assert!(parse(r#"{"source": "home/me/app", "target": "home/me/app/target"}"#).is_ok());
        for json in [
            r#"{"source": ""}"#,
            r#"{"source": "tmp"}"#,
            r#"{"source": "usr/bin"}"#,
            r#"{"source": "shippy-run/toolchain"}"#,
            r#"{"source": "home/../etc"}"#,
            r#"{"toolchain": "opt/rust"}"#,
            r#"{"source": "app", "target": "app"}"#,
            r#"{"source": "app/inner", "target": "app"}"#,
        ] {
            assert!(parse(json).is_err(), "{json}");
        }
    }
}
