//! What a run read: the names alone, which are its manifest, and the names with their values.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, FileName, Invalid, OutputArea, Place, RelativePath, Root, Rooted};
use crate::{ManifestId, Surrounding, as_text, invalid, variables};

/// The name of one thing that a run's result depends on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Read {
    /// The file, directory or symlink at this place. A symlink is not followed.
    Path(Place),
    /// Like `Path`, for a file that was only passed to stat. Its size is keyed, and its content is not.
    Status(Place),
    /// Whether this file is read-only. Keyed unless a second run has shown that it does not matter.
    ReadOnly(Place),
    /// The entries of a directory.
    Listing(Place),
    /// What a search of `PATH` for this name finds.
    Program(FileName),
    /// What a search of `LD_LIBRARY_PATH` for this name finds, outside the toolchain.
    Library(FileName),
    /// Whether this relative path exists in any ancestor of the root that contains the package.
    Above(RelativePath),
    /// Like `Above`, for the ancestors of the target directory, which often include the checkout.
    AboveTarget(RelativePath),
    Variable(String),
    /// The root's real path, because the result contains it or was computed from it.
    Location(Root),
    /// The model and features of the processor.
    Processor,
    /// Whether a search of `PATH` for this linker finds the distribution's, of any version.
    Linker(FileName),
    /// Whether the C runtime has this library, or with `LIBRARY/VERSION` that version of its symbols.
    Runtime(RelativePath),
    /// The value of `LD_PRELOAD` and `LD_AUDIT`. Every manifest has this entry.
    Preloads,
    /// Which of the set variables are named in this file, whose code could find them without `getenv`.
    Names(Place),
    /// Every variable outside the recipe, because a macro iterated over the environment.
    Environment,
    /// The sandbox refused the system call with this number. No client's key matches such a run.
    Refused(u32),
    /// The roots' paths, the host, the user and the whole environment. A manifest has this, `Modified` and
    /// `Clock` only until a second run has shown that they do not matter.
    Circumstances,
    /// This file's mtime and mode. A result that is bound to its checkout stays keyed on them.
    Modified(Place),
    /// The time of day, which is never the same twice.
    Clock,
    /// A variable that is not keyed, and whose value the outputs may hold. It keeps the result on the
    /// machine until a second run has done without it.
    Suspect(String),
    /// Whether a script can make files in this folder, which is its package's.
    WritablePackage(Place),
    /// A script read this description of the hardware, which no key can cover. Its result is not stored.
    Volatile(Place),
    /// This private file is git's configuration, and a second run without it gave the same.
    Unneeded(Place),
    /// The unit was compiled with incremental state, so its bytes are not those of a clean build.
    Incremental,
    /// Something around a test that it has used.
    Surrounding(Surrounding),
}

impl Read {
    /// The file or directory that this is about, if it is about one.
    pub fn place(&self) -> Option<&Place> {
        match self {
            Self::Path(place)
            | Self::Status(place)
            | Self::ReadOnly(place)
            | Self::Listing(place)
            | Self::Names(place)
            | Self::WritablePackage(place)
            | Self::Modified(place) => Some(place),
            _ => None,
        }
    }

    /// This read with `map` applied to its place, if it has one. `None` if `map` returns `None`.
    pub fn map_place(self, map: impl FnOnce(Place) -> Option<Place>) -> Option<Self> {
        match self {
            Self::Path(place) => map(place).map(Self::Path),
            Self::Status(place) => map(place).map(Self::Status),
            Self::ReadOnly(place) => map(place).map(Self::ReadOnly),
            Self::Listing(place) => map(place).map(Self::Listing),
            Self::Names(place) => map(place).map(Self::Names),
            Self::Modified(place) => map(place).map(Self::Modified),
            Self::WritablePackage(place) => map(place).map(Self::WritablePackage),
            other => Some(other),
        }
    }

    pub fn needs_second_run(&self) -> bool {
        matches!(self, Self::Circumstances | Self::Modified(_) | Self::Clock | Self::Suspect(_))
    }
}

impl fmt::Display for Read {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(place) => write!(to, "path:{place}"),
            Self::Status(place) => write!(to, "status:{place}"),
            Self::ReadOnly(place) => write!(to, "read-only:{place}"),
            Self::Listing(place) => write!(to, "listing:{place}"),
            Self::Program(name) => write!(to, "program:{name}"),
            Self::Library(name) => write!(to, "library:{name}"),
            Self::Above(path) => write!(to, "above:{path}"),
            Self::AboveTarget(path) => write!(to, "above-target:{path}"),
            Self::Variable(name) => write!(to, "variable:{name}"),
            Self::Location(root) => write!(to, "location:{root}"),
            Self::Processor => write!(to, "processor:"),
            Self::Linker(name) => write!(to, "linker:{name}"),
            Self::Runtime(need) => write!(to, "runtime:{need}"),
            Self::Preloads => write!(to, "preloads:"),
            Self::Names(place) => write!(to, "names:{place}"),
            Self::Environment => write!(to, "environment:"),
            Self::Refused(call) => write!(to, "refused:{call}"),
            Self::Circumstances => write!(to, "circumstances:"),
            Self::Modified(place) => write!(to, "modified:{place}"),
            Self::Clock => write!(to, "clock:"),
            Self::Suspect(name) => write!(to, "suspect:{name}"),
            Self::WritablePackage(place) => write!(to, "writable:{place}"),
            Self::Volatile(place) => write!(to, "volatile:{place}"),
            Self::Unneeded(place) => write!(to, "unneeded:{place}"),
            Self::Incremental => write!(to, "incremental:"),
            Self::Surrounding(what) => write!(to, "{}:", what.name()),
        }
    }
}

impl FromStr for Read {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some(("path", place)) => place.parse().map(Self::Path),
            Some(("status", place)) => place.parse().map(Self::Status),
            Some(("read-only", place)) => place.parse().map(Self::ReadOnly),
            Some(("listing", place)) => place.parse().map(Self::Listing),
            Some(("program", name)) => name.parse().map(Self::Program),
            Some(("library", name)) => name.parse().map(Self::Library),
            Some(("above", path)) => path.parse().map(Self::Above),
            Some(("above-target", path)) => path.parse().map(Self::AboveTarget),
            Some(("variable", name)) if variables::can_be_keyed(name) => {
                Ok(Self::Variable(name.into()))
            }
            Some(("location", root)) => root.parse().map(Self::Location),
            Some(("processor", "")) => Ok(Self::Processor),
            Some(("linker", name)) => name.parse().map(Self::Linker),
            Some(("runtime", need)) => need.parse().map(Self::Runtime),
            Some(("preloads", "")) => Ok(Self::Preloads),
            Some(("names", place)) => place.parse().map(Self::Names),
            Some(("environment", "")) => Ok(Self::Environment),
            Some(("refused", call)) if call.parse::<u32>().is_ok() => {
                Ok(Self::Refused(call.parse().unwrap_or_default()))
            }
            Some(("circumstances", "")) => Ok(Self::Circumstances),
            Some(("modified", place)) => place.parse().map(Self::Modified),
            Some(("suspect", name)) => Ok(Self::Suspect(name.into())),
            Some(("writable", place)) => place.parse().map(Self::WritablePackage),
            Some(("volatile", place)) => place.parse().map(Self::Volatile),
            Some(("unneeded", place)) => place.parse().map(Self::Unneeded),
            Some(("incremental", "")) => Ok(Self::Incremental),
            Some(("clock", "")) => Ok(Self::Clock),
            _ => match Surrounding::ALL
                .into_iter()
                .find(|it| text.strip_suffix(':') == Some(it.name()))
            {
                Some(what) => Ok(Self::Surrounding(what)),
                None => invalid!("{text:?} cannot be in a manifest"),
            },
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

/// The parts of a file's stat that are keyed when the file is never opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unopened {
    pub bytes: u64,
    pub executable: bool,
}

/// What a [`Read`] found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// No such file, or an unset variable.
    Absent,
    /// `ENOTDIR`: the path's parent is a regular file.
    BehindAFile,
    Folder,
    File(Blob),
    Unopened(Unopened),
    Link(Rooted),
    Listing(BTreeMap<FileName, EntryKind>),
    Text(Rooted),
    /// The operating system has what was asked for, or a question's answer is yes.
    Provided,
    /// Any other value, by digest. It cannot be staged for a run.
    Opaque(Digest),
}

/// The names of what a run read. It holds no values, so it may be shown to anyone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Manifest(pub BTreeSet<Read>);

impl Manifest {
    pub fn digest(&self) -> ManifestId {
        ManifestId::of_value("manifest 1", self)
    }

    /// Whether results with this manifest may be served. One without [`Read::Preloads`] is from the first
    /// release, which made no second runs, so it is rejected if it is a script's run.
    pub fn is_servable(&self) -> bool {
        let is_script =
            |read: &Read| read.place().is_some_and(|it| it.path.name() == OutputArea::SCRIPT);
        self.0.contains(&Read::Preloads) || !self.0.iter().any(is_script)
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

    /// Why a unit with these readings must stay on its machine, if it must.
    pub fn private_reason(&self) -> Option<String> {
        self.0.iter().find_map(|(read, value)| read.private_reason(value))
    }

    /// These readings without those that keep a script itself on the machine, and not what is built on it.
    pub fn for_dependents(&self) -> Self {
        let is_unneeded = |place: &Place| self.0.contains_key(&Read::Unneeded(place.clone()));
        let kept = self.0.iter().filter(|(read, _)| {
            !matches!(read, Read::Volatile(_) | Read::Unneeded(_))
                && !read.place().is_some_and(is_unneeded)
        });
        Self(kept.map(|(read, value)| (read.clone(), value.clone())).collect())
    }

    /// Why a result with these readings must not be stored, if it must not.
    pub fn volatile_reason(&self) -> Option<String> {
        let volatile = self.0.iter().find(|(read, _)| matches!(read, Read::Volatile(_)));
        volatile.and_then(|(read, value)| read.private_reason(value))
    }

    /// Whether the run may have loaded a macro or a user's preload, or started a program from the build.
    pub fn has_foreign_code(&self) -> bool {
        self.0.iter().any(|reading| match reading {
            (Read::Path(place), Value::File(blob)) => {
                place.is_nonstandard_library()
                    || blob.executable
                        && !place.is_system()
                        && place.root != Root::Toolchain
                        && !place.path.name().ends_with(".rs")
            }
            _ => false,
        })
    }

    /// Whether the result still needs a second run before it can be reused elsewhere.
    pub fn needs_second_run(&self) -> bool {
        self.0.contains_key(&Read::Circumstances)
    }

    /// These readings without the entries that a successful second run removes.
    pub fn confirmed(&self) -> Self {
        let kept = self.0.iter().filter(|(read, _)| !read.needs_second_run());
        Self(kept.map(|(read, value)| (read.clone(), value.clone())).collect())
    }

    /// The root whose real path the result depends on, if there is one.
    pub fn bound_to(&self) -> Option<Root> {
        self.0.keys().find_map(|read| match read {
            Read::Location(root) => Some(*root),
            _ => None,
        })
    }
}

impl Read {
    /// Why a unit that found `value` must stay on its machine, if it must.
    pub fn private_reason(&self, value: &Value) -> Option<String> {
        match (self, value) {
            (_, Value::Absent | Value::BehindAFile) => None,
            (
                Self::Path(place)
                | Self::Status(place)
                | Self::ReadOnly(place)
                | Self::Listing(place)
                | Self::Names(place)
                | Self::Modified(place),
                _,
            ) => {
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
            (Self::Variable(name), _) if variables::looks_secret(name) => {
                Some(format!("it read {}, which is named like a secret", name.escape_debug()))
            }
            (Self::Variable(name), Value::Text(text))
                if variables::holds_password(name, &text.0) =>
            {
                Some(format!("it read {}, which holds a password", name.escape_debug()))
            }
            (Self::Variable(name), Value::Opaque(_)) => {
                Some(format!("{} is not UTF-8", name.escape_debug()))
            }
            (Self::Variable(name), _) if variables::is_machine_specific(name) => {
                Some(format!("it keeps the value of {}", name.escape_debug()))
            }
            (Self::Preloads, _) => Some("LD_PRELOAD or LD_AUDIT is set".into()),
            (Self::Suspect(name), _) => {
                Some(format!("no second run has shown that it did not use {}", name.escape_debug()))
            }
            (Self::Environment, _) => {
                Some("a macro or a test went through the whole environment".into())
            }
            (Self::Refused(call), _) => Some(format!("it was refused system call {call}")),
            (Self::Volatile(place), _) => Some(format!(
                "it read {:?}, which differs from run to run",
                format!("/{}", place.path)
            )),
            (Self::Unneeded(_), _) => Some("it read git's configuration".into()),
            (Self::Incremental, _) => Some("it was compiled incrementally".into()),
            (Self::Processor, _) => Some("it is built for this processor".into()),
            _ => None,
        }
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
    const SUFFIXES: &[&str] = &[".cargo/credentials", ".cargo/credentials.toml"];
    let name = path.name();
    let in_folder = |folder| path.as_str().split('/').any(|part| part == folder);
    NAMES.contains(&name)
        || name.starts_with(".env.")
        || SUFFIXES.iter().any(|ending| path.as_str().ends_with(ending))
        || (in_folder(".git") && name.starts_with("config"))
        || [".ssh", ".aws", ".gnupg"].into_iter().any(in_folder)
}
