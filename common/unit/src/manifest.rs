//! What a run read: the names alone, which are its manifest, and the names with their values.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, FileName, Invalid, OutputArea, Place, RelativePath, Root, Rooted};
use crate::{as_text, invalid, variables};

/// The name of one thing that a run's result depends on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Read {
    /// Whatever is at this place, not following a link there.
    Path(Place),
    /// The same, where it was only looked for: of a file, that shows the size and not the content.
    Status(Place),
    /// Whether its owner may not write to this file, where no second run has shown that not to matter.
    ReadOnly(Place),
    /// The entries of a folder.
    Listing(Place),
    /// What a search of `PATH` for this name finds.
    Program(FileName),
    /// What a search of `LD_LIBRARY_PATH` for this name finds, outside the toolchain.
    Library(FileName),
    /// Whether this path exists from any folder above the root that holds the package.
    Above(RelativePath),
    /// The same from above the target directory, which is often the checkout.
    AboveTarget(RelativePath),
    Variable(String),
    /// The root's real path, because the result holds it or was computed from it.
    Location(Root),
    /// The model and features of the processor.
    Processor,
    /// Whether a search of `PATH` for this linker finds the operating system's, whichever that is.
    Linker(FileName),
    /// Whether the C runtime has this library, or with `LIBRARY/VERSION` that version of its symbols.
    Runtime(RelativePath),
    /// The libraries that the user has the loader put into every program. Each run's manifest has it.
    Preloads,
    /// Which of the variables that are set this file names, and so could pick from the whole environment.
    Names(Place),
    /// Every variable that the recipe leaves out, because a macro went through the whole environment.
    Environment,
    /// That the sandbox refused the system call with this number. Elsewhere it is not so.
    Refused(u32),
    /// The roots' paths, the host, the user and the whole environment. A manifest has this and the next
    /// two only until a second run has shown that they do not matter.
    Circumstances,
    /// When this file was last written, and its mode. A result that is bound to its checkout keeps these.
    Modified(Place),
    /// The time of day, which is never the same twice.
    Clock,
}

impl Read {
    /// The file or folder that this is about, if it is about one.
    pub fn place(&self) -> Option<&Place> {
        match self {
            Self::Path(place)
            | Self::Status(place)
            | Self::ReadOnly(place)
            | Self::Listing(place)
            | Self::Names(place)
            | Self::Modified(place) => Some(place),
            _ => None,
        }
    }

    /// The same read, of the place that `moved` gives for its own. `None` if that gives none.
    pub fn map_place(self, moved: impl FnOnce(Place) -> Option<Place>) -> Option<Self> {
        match self {
            Self::Path(place) => moved(place).map(Self::Path),
            Self::Status(place) => moved(place).map(Self::Status),
            Self::ReadOnly(place) => moved(place).map(Self::ReadOnly),
            Self::Listing(place) => moved(place).map(Self::Listing),
            Self::Names(place) => moved(place).map(Self::Names),
            Self::Modified(place) => moved(place).map(Self::Modified),
            other => Some(other),
        }
    }

    pub fn awaits_a_second_run(&self) -> bool {
        matches!(self, Self::Circumstances | Self::Modified(_) | Self::Clock)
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
            Some(("clock", "")) => Ok(Self::Clock),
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

/// All that shows of a file without opening it, but for its times and its owner.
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
    /// A file stands where the path has its last folder.
    BehindAFile,
    Folder,
    File(Blob),
    Unopened(Unopened),
    Link(Rooted),
    Listing(BTreeMap<FileName, EntryKind>),
    Text(Rooted),
    /// The operating system has what was asked for, or a question's answer is yes.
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

    /// Whether results with this manifest may be served, as far as names alone show. One without
    /// [`Read::Preloads`] is from the first release, which made no second runs. Its scripts' runs fall.
    pub fn is_vouched_for(&self) -> bool {
        let is_a_script =
            |read: &Read| read.place().is_some_and(|it| it.path.name() == OutputArea::SCRIPT);
        self.0.contains(&Read::Preloads) || !self.0.iter().any(is_a_script)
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

    /// Whether the run may have loaded a macro, or a library that the user preloaded, or have started a
    /// program from the build's own files.
    pub fn hold_foreign_code(&self) -> bool {
        self.0.iter().any(|reading| match reading {
            (Read::Path(place), Value::File(blob)) => {
                place.is_an_unusual_library()
                    || blob.executable
                        && !place.is_system()
                        && place.root != Root::Toolchain
                        && !place.path.name().ends_with(".rs")
            }
            _ => false,
        })
    }

    /// Whether a second run has yet to show where else the result holds.
    pub fn awaits_a_second_run(&self) -> bool {
        self.0.contains_key(&Read::Circumstances)
    }

    /// As they will be if a second run gives the same.
    pub fn confirmed(&self) -> Self {
        let kept = self.0.iter().filter(|(read, _)| !read.awaits_a_second_run());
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

fn private_because(read: &Read, value: &Value) -> Option<String> {
    match (read, value) {
        (_, Value::Absent | Value::BehindAFile) => None,
        (
            Read::Path(place)
            | Read::Status(place)
            | Read::ReadOnly(place)
            | Read::Listing(place)
            | Read::Names(place)
            | Read::Modified(place),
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
        (Read::Variable(name), _) if variables::looks_secret(name) => {
            Some(format!("it read {}, which is named like a secret", name.escape_debug()))
        }
        (Read::Variable(name), Value::Opaque(_)) => {
            Some(format!("{} is not UTF-8", name.escape_debug()))
        }
        (Read::Variable(name), _) if variables::belongs_to_machine(name) => {
            Some(format!("it keeps the value of {}", name.escape_debug()))
        }
        (Read::Preloads, _) => Some("LD_PRELOAD or LD_AUDIT is set".into()),
        (Read::Environment, _) => Some("a macro went through the whole environment".into()),
        (Read::Refused(call), _) => Some(format!("it was refused system call {call}")),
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
