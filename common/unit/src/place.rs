//! Machine-independent paths: a root, and a relative path without `..`.

use std::{fmt, str::FromStr};

use crate::{Invalid, OutputArea, as_text, invalid};

/// Linux's own limits on a path and on one name in it.
const PATH_MAX: usize = 4096;
const NAME_MAX: usize = 255;

/// A directory whose location differs between machines.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Root {
    /// The checkout, which is the workspace or the git repository that tracks it; or, for a package outside
    /// any, that package or its vendor directory.
    Source,
    /// Cargo's unpacked registry packages.
    Registry,
    /// Cargo's checkouts of git dependencies.
    Git,
    /// The target directory, or cargo's build directory where that is set.
    Target,
    /// The compiler's sysroot.
    Toolchain,
    /// The user's home, apart from the roots above.
    Home,
    /// `/`: the operating system, and everything else.
    Machine,
}

impl Root {
    /// The roots whose paths are replaced by marks in [`crate::Rooted`] text.
    pub const BUILD: [Self; 5] =
        [Self::Source, Self::Registry, Self::Git, Self::Target, Self::Toolchain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Registry => "registry",
            Self::Git => "git",
            Self::Target => "target",
            Self::Toolchain => "toolchain",
            Self::Home => "home",
            Self::Machine => "machine",
        }
    }

    /// Whether a client uploads this root's files as inputs for the box.
    pub fn is_supplied(self) -> bool {
        matches!(self, Self::Source | Self::Registry | Self::Git | Self::Target)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(self.name())
    }
}

impl FromStr for Root {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut all = Self::BUILD.into_iter().chain([Self::Home, Self::Machine]);
        all.find(|root| root.name() == text).map_or_else(|| invalid!("{text:?} is no root"), Ok)
    }
}

/// One name in a directory: not empty, `.` or `..`, and without `/` or NUL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileName(String);

fn is_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && text.len() <= NAME_MAX && !text.contains(['/', '\0'])
}

impl FromStr for FileName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if is_name(text) { Ok(Self(text.into())) } else { invalid!("{text:?} is no file name") }
    }
}

/// File names joined by `/`. The empty path means the starting directory itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelativePath(String);

impl RelativePath {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&self, more: &Self) -> Self {
        match self.is_empty() || more.is_empty() {
            true => Self(format!("{self}{more}")),
            false => Self(format!("{self}/{more}")),
        }
    }

    pub fn parent(&self) -> Option<Self> {
        let (parent, _) = self.0.rsplit_once('/').unwrap_or_default();
        (!self.is_empty()).then(|| Self(parent.into()))
    }

    /// The last name, or "" for the empty path.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The first name, or "" for the empty path.
    pub fn first(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    pub fn is_within(&self, folder: &str) -> bool {
        folder.is_empty()
            || self
                .0
                .strip_prefix(folder)
                .is_some_and(|rest| matches!(rest.bytes().next(), None | Some(b'/')))
    }
}

impl From<FileName> for RelativePath {
    fn from(name: FileName) -> Self {
        Self(name.0)
    }
}

impl FromStr for RelativePath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > PATH_MAX {
            invalid!("a path is longer than {PATH_MAX} bytes")
        } else if text.is_empty() || text.split('/').all(is_name) {
            Ok(Self(text.into()))
        } else {
            invalid!("the path {text:?} is absolute, climbs, or has an empty or overlong name")
        }
    }
}

macro_rules! string_newtype {
    ($($name:ty),*) => {$(
        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
                to.write_str(&self.0)
            }
        }

        impl AsRef<std::path::Path> for $name {
            fn as_ref(&self) -> &std::path::Path {
                self.0.as_ref()
            }
        }

        as_text!($name);
    )*};
}
string_newtype!(FileName, RelativePath);

/// A path from a root, written `source/src/lib.rs`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub root: Root,
    pub path: RelativePath,
}

/// Where the operating system keeps programs, libraries and headers.
const SYSTEM: &[&str] = &[
    "bin",
    "sbin",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "etc/alternatives",
    "etc/alpine-release",
    "etc/arch-release",
    "etc/debian_version",
    "nix/store",
];
const SYSTEM_IN_USR: &[&str] =
    &["bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share"];

impl Place {
    pub fn join(&self, more: &RelativePath) -> Self {
        Self { root: self.root, path: self.path.join(more) }
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self { root: self.root, path: self.path.parent()? })
    }

    /// The directories that contain this place, from its parent up to its root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    pub fn is_within(&self, folder: &Self) -> bool {
        self.root == folder.root && self.path.is_within(folder.path.as_str())
    }

    /// Whether this is a system program, library or header. Those are keyed by digest and never uploaded.
    pub fn is_system(&self) -> bool {
        let path = self.path.as_str();
        let in_usr = path.strip_prefix("usr/local/").or_else(|| path.strip_prefix("usr/"));
        let folder = in_usr.and_then(|rest| rest.split('/').next());
        // Cross compilers live in directories such as /usr/aarch64-linux-gnu.
        let is_system_folder =
            |name: &str| SYSTEM_IN_USR.contains(&name) || name.contains("-linux-");
        self.root == Root::Machine
            && (folder.is_some_and(is_system_folder)
                || matches!(path, "usr" | "usr/local")
                // Debian keeps this Python module in /etc, and Python runs it at every start.
                || path.starts_with("etc/python3") && self.path.name() == "sitecustomize.py"
                || SYSTEM.iter().any(|folder| self.path.is_within(folder)))
    }

    /// Whether this is a shared library outside the toolchain and the system's standard library directories.
    pub(crate) fn is_nonstandard_library(&self) -> bool {
        let folder = self.path.parent().unwrap_or_default();
        let is_usual = matches!(folder.name(), "lib" | "lib64" | "bfd-plugins")
            || folder.name().contains("-linux-")
            || folder.as_str().split('/').any(|name| name == "gcc");
        self.path.name().contains(".so")
            && self.root != Root::Toolchain
            && !(self.is_system() && is_usual)
    }

    /// Whether this belongs neither to the build nor to the operating system.
    pub fn is_outside(&self) -> bool {
        matches!(self.root, Root::Home | Root::Machine) && !self.is_system()
    }

    /// Whether this is a Rust library, a macro or a build script in the target directory.
    pub fn is_compiled(&self) -> bool {
        self.is_rust_library()
            || self.root == Root::Target && self.path.name() == OutputArea::SCRIPT
    }

    /// Whether this is a Rust library or a macro in the target directory.
    pub fn is_rust_library(&self) -> bool {
        let extension = self.path.name().rsplit_once('.').map(|(_, extension)| extension);
        self.root == Root::Target && matches!(extension, Some("rlib" | "rmeta" | "so"))
    }

    /// Like [`Self::is_system`], but without `/usr/local`, which the distribution does not manage.
    pub fn is_distribution_file(&self) -> bool {
        self.is_system() && !self.path.is_within("usr/local")
    }
}

impl From<Root> for Place {
    fn from(root: Root) -> Self {
        Self { root, path: RelativePath::default() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(self.root.name())?;
        if self.path.is_empty() { Ok(()) } else { write!(to, "/{}", self.path) }
    }
}

impl FromStr for Place {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (root, path) = text.split_once('/').unwrap_or((text, ""));
        Ok(Self { root: root.parse()?, path: path.parse()? })
    }
}

as_text!(Root);
as_text!(Place);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_could_leave_its_root_is_refused() {
        for text in [
            "source/..",
            "source/a/../b",
            "source//etc",
            "source/a/",
            "source/./a",
            "/etc",
            "source/a\0",
        ] {
            assert!(text.parse::<Place>().is_err(), "{text:?}");
        }
        assert_eq!("source/a/..b".parse::<Place>().unwrap().to_string(), "source/a/..b");
    }

    #[test]
    fn only_the_systems_own_folders_count_as_system() {
        let is_system =
            |path: &str| format!("machine/{path}").parse::<Place>().unwrap().is_system();
        for path in ["usr/include/stdio.h", "usr/local/lib/libz.a", "lib", "etc/alternatives/cc"] {
            assert!(is_system(path), "{path}");
        }
        assert!(is_system("etc/python3.11/sitecustomize.py") && !is_system("etc/python3/pip.conf"));
        for path in
            ["usr/src/app/secret", "usr/local/cargo/credentials.toml", "etc/passwd", "library"]
        {
            assert!(!is_system(path), "{path}");
        }
    }
}
