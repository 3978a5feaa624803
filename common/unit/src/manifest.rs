//! What a run read: the names alone, which are its manifest, and the names with their values.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, FileName, Invalid, Place, RelativePath, Root, Rooted};
use crate::{as_text, invalid, variables};

/// The name of one thing that a run's result depends on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Read {
    /// Whatever is at this place, not following a link there.
    Path(Place),
    /// The entries of a folder.
    Listing(Place),
    /// What a search of `PATH` for this name finds.
    Program(FileName),
    /// What a search of `LD_LIBRARY_PATH` for this name finds, outside the toolchain.
    Library(FileName),
    /// Whether this path exists from any folder above the source root.
    Above(RelativePath),
    Variable(String),
    /// The root's real path, because the result holds it or was computed from it.
    Location(Root),
    /// The model and features of the processor.
    Processor,
    /// Whether a search of `PATH` for this linker finds the operating system's, whichever that is.
    Linker(FileName),
    /// Whether the C runtime has this library, or with `LIBRARY/VERSION` that version of its symbols.
    Runtime(RelativePath),
}

impl fmt::Display for Read {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(place) => write!(to, "path:{place}"),
            Self::Listing(place) => write!(to, "listing:{place}"),
            Self::Program(name) => write!(to, "program:{name}"),
            Self::Library(name) => write!(to, "library:{name}"),
            Self::Above(path) => write!(to, "above:{path}"),
            Self::Variable(name) => write!(to, "variable:{name}"),
            Self::Location(root) => write!(to, "location:{root}"),
            Self::Processor => write!(to, "processor:"),
            Self::Linker(name) => write!(to, "linker:{name}"),
            Self::Runtime(need) => write!(to, "runtime:{need}"),
        }
    }
}

impl FromStr for Read {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some(("path", place)) => place.parse().map(Self::Path),
            Some(("listing", place)) => place.parse().map(Self::Listing),
            Some(("program", name)) => name.parse().map(Self::Program),
            Some(("library", name)) => name.parse().map(Self::Library),
            Some(("above", path)) => path.parse().map(Self::Above),
            Some(("variable", name)) if variables::can_be_keyed(name) => {
                Ok(Self::Variable(name.into()))
            }
            Some(("location", root)) => root.parse().map(Self::Location),
            Some(("processor", "")) => Ok(Self::Processor),
            Some(("linker", name)) => name.parse().map(Self::Linker),
            Some(("runtime", need)) => need.parse().map(Self::Runtime),
            _ => invalid!("{text:?} cannot be in a manifest"),
        }
    }
}

as_text!(Read);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Folder,
    Link,
    Other,
}

/// What a [`Read`] found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// No such file, or an unset variable.
    Absent,
    /// A file stands where the path has a folder.
    BehindAFile,
    Folder,
    File(Blob),
    Link(Rooted),
    Listing(BTreeMap<FileName, EntryKind>),
    Text(Rooted),
    /// The operating system has what was asked for.
    Provided,
    /// Anything else, by digest. It cannot be given to a run.
    Opaque(Digest),
}

/// The names of what a run read. It holds no values, so it may be shown to anyone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Manifest(pub BTreeSet<Read>);

impl Manifest {
    pub fn digest(&self) -> Digest {
        Digest::of_value("manifest 1", self)
    }
}

/// A manifest with the value of each of its names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Readings(pub BTreeMap<Read, Value>);

impl Readings {
    pub fn manifest(&self) -> Manifest {
        Manifest(self.0.keys().cloned().collect())
    }

    /// Why a unit that read all this must stay on its machine, if it must.
    pub fn private_because(&self) -> Option<String> {
        self.0.iter().find_map(|(read, value)| private_because(read, value))
    }

    /// The root whose real path the result depends on, if there is one.
    pub fn bound_to(&self) -> Option<Root> {
        self.0.keys().find_map(|read| match read {
            Read::Location(root) => Some(*root),
            _ => None,
        })
    }
}

fn private_because(read: &Read, value: &Value) -> Option<String> {
    match (read, value) {
        (_, Value::Absent | Value::BehindAFile) => None,
        (Read::Path(place) | Read::Listing(place), _) => {
            let path = place.path.as_str().escape_debug();
            match place.root {
                Root::Home => Some(format!("it read ~/{path}, outside the checkout")),
                Root::Machine if !place.is_system() => {
                    Some(format!("it read /{path}, outside the checkout"))
                }
                Root::Source | Root::Target
                    if *value != Value::Folder && may_hold_secrets(&place.path) =>
                {
                    Some(format!("it read {path}, which may hold secrets"))
                }
                _ => None,
            }
        }
        (Read::Variable(name), _) if variables::looks_secret(name) => {
            Some(format!("it read {}, which is named like a secret", name.escape_debug()))
        }
        (Read::Variable(name), Value::Opaque(_)) => {
            Some(format!("{} is not UTF-8", name.escape_debug()))
        }
        (Read::Variable(name), _) if variables::belongs_to_machine(name) => {
            Some(format!("it keeps the value of {}", name.escape_debug()))
        }
        (Read::Processor, _) => Some("it is built for this processor".into()),
        _ => None,
    }
}

fn may_hold_secrets(path: &RelativePath) -> bool {
    const NAMES: &[&str] = &[
        ".env",
        ".envrc",
        ".netrc",
        ".npmrc",
        ".pypirc",
        ".git-credentials",
        "id_rsa",
        "id_ecdsa",
        "id_ed25519",
    ];
    const ENDINGS: &[&str] = &[".cargo/credentials", ".cargo/credentials.toml"];
    let name = path.name();
    let in_folder = |folder| path.as_str().split('/').any(|part| part == folder);
    NAMES.contains(&name)
        || name.starts_with(".env.")
        || ENDINGS.iter().any(|ending| path.as_str().ends_with(ending))
        || (in_folder(".git") && name.starts_with("config"))
        || [".ssh", ".aws", ".gnupg"].into_iter().any(in_folder)
}
