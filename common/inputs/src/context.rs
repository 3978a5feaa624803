//! Computes the current value of each entry in a manifest.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::{getegid, geteuid};
use shippy_system::runtime;
use shippy_unit::{
    Digest, EntryKind, FileName, Locations, Manifest, Place, Read, Readings, RelativePath, Root,
    Unopened, Value,
};

use crate::names::Matches;
use crate::{
    Environment, FileStatus, FileView, Layout, Uncacheable, names, own_umask, surroundings,
};

/// What one unit would find if it ran now.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub layout: &'a Layout,
    /// The unit's whole environment.
    pub environment: &'a Environment,
    pub files: &'a dyn FileView,
    /// The root that holds the unit's package.
    pub base: Root,
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

fn opaque(bytes: &[u8]) -> Value {
    Value::Opaque(Digest::of_bytes(bytes))
}

impl<'a> BuildContext<'a> {
    /// Fails if a path in the manifest now goes through a symlink. Manifests hold resolved paths, so the
    /// recorded run saw a directory there, and `..` would now lead somewhere else.
    pub fn readings(&self, manifest: &Manifest) -> Result<Readings, Uncacheable> {
        let mut folders = HashSet::new();
        for read in &manifest.0 {
            let Some(place) = read.place() else { continue };
            let (path, root) = (place.path.as_str(), place.root);
            let mut folder = if matches!(read, Read::Listing(_)) { path } else { parent(path) };
            while root.is_supplied() && !folder.is_empty() && folders.insert((root, folder)) {
                if self.layout.real(root).is_some_and(|top| self.is_symlink(&top.join(folder))) {
                    return Err(Uncacheable(format!("{folder:?} is a link here")));
                }
                folder = parent(folder);
            }
        }
        let values = manifest.0.iter().map(|read| Ok((read.clone(), self.value(read)?)));
        values.collect::<Result<_, _>>().map(Readings)
    }

    /// Like [`Self::readings`], for a manifest from the box. `None` if it names something private that
    /// exists. Files outside the build are never opened, since the manifest's author chooses them.
    pub fn shareable_readings(&self, manifest: &Manifest) -> Option<Readings> {
        let is_outside_and_exists = |read: &Read| {
            let path =
                read.place().filter(|it| it.is_outside()).and_then(|it| self.layout.path(it));
            path.is_some_and(|path| self.files.has_entry(&path))
        };
        if manifest.0.iter().any(is_outside_and_exists) {
            return None;
        }
        self.readings(manifest).ok().filter(|readings| readings.private_reason().is_none())
    }

    pub fn value(&self, read: &Read) -> Result<Value, Uncacheable> {
        Ok(self.inspect(read)?.0)
    }

    /// The value of a read, with the stat result if it is an existing path.
    pub fn inspect(&self, read: &Read) -> Result<(Value, Option<FileStatus>), Uncacheable> {
        let value = match read {
            Read::Path(place) | Read::Status(place) => {
                let is_opened = matches!(read, Read::Path(_));
                return self
                    .inspect_path(place, is_opened)
                    .map_err(|error| unreadable(read, error));
            }
            Read::ReadOnly(place) => {
                let file = self.layout.path(place).and_then(|it| self.files.stat(&it).ok());
                let is_read_only = file.is_some_and(|it| it.is_read_only());
                Ok(if is_read_only { Value::Provided } else { Value::Absent })
            }
            Read::Listing(place) => self.listing(place),
            Read::Program(name) => Ok(self.program(name)),
            Read::Library(name) => Ok(self.library(name)),
            Read::Above(path) => Ok(self.above(self.base, path)),
            Read::AboveTarget(path) => Ok(self.above(Root::Target, path)),
            Read::Variable(name) => {
                Ok(self.variable(name).map_or(Value::Absent, |value| self.text(value, Value::Text)))
            }
            Read::Location(root) => Ok(self.location(*root)),
            Read::Processor => processor(),
            Read::Linker(name) => Ok(self.linker(name)),
            Read::Runtime(need) if runtime::provides(need) => Ok(Value::Provided),
            Read::Runtime(_) | Read::Refused(_) => Ok(Value::Absent),
            Read::Preloads => Ok(self.preloads()),
            Read::Names(place) => Ok(self.names(place)),
            Read::Suspect(_) | Read::Volatile(_) | Read::Unneeded(_) | Read::Incremental => {
                Ok(Value::Provided)
            }
            Read::WritablePackage(place) => {
                let is_writable =
                    self.layout.path(place).is_some_and(|it| self.files.is_writable(&it));
                Ok(if is_writable { Value::Provided } else { Value::Absent })
            }
            Read::Surrounding(what) => surroundings::value(*what),
            Read::Environment => Ok(self.whole_environment()),
            Read::Circumstances => Ok(self.circumstances()),
            Read::Modified(place) => {
                let file = self.layout.path(place).and_then(|it| self.files.stat(&it).ok());
                let status = file.map(|it| (it.modified.0, it.modified.1, it.mode));
                Ok(Value::Opaque(Digest::of_value("modified", &status)))
            }
            Read::Clock => Ok(opaque(format!("{:?}", SystemTime::now()).as_bytes())),
        };
        Ok((value.map_err(|error| unreadable(read, error))?, None))
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment.get(OsStr::new(name)).map(AsRef::as_ref)
    }

    /// The directories in a variable such as `PATH`.
    pub fn folders_in(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.variable(name)
            .into_iter()
            .flat_map(std::env::split_paths)
            .filter(|folder| folder.is_absolute())
    }

    fn inspect_path(
        &self,
        place: &Place,
        is_opened: bool,
    ) -> io::Result<(Value, Option<FileStatus>)> {
        let Some(path) = self.layout.path(place) else { return Ok((Value::Absent, None)) };
        let status = match self.files.lstat(&path) {
            Ok(status) => status,
            Err(error) => {
                return match error.kind() {
                    ErrorKind::NotADirectory if place.root.is_supplied() => {
                        // Which component is the file matters: it reveals which directories exist.
                        let is_last = path.parent().is_some_and(|it| self.files.is_file(it));
                        Ok((if is_last { Value::BehindAFile } else { opaque(b"behind") }, None))
                    }
                    // A search treats a directory that it may not enter as empty.
                    ErrorKind::NotFound
                    | ErrorKind::NotADirectory
                    | ErrorKind::PermissionDenied => Ok((Value::Absent, None)),
                    _ => Err(error),
                };
            }
        };
        let value = match status.kind {
            EntryKind::File if is_opened => Value::File(self.files.content(&path, &status)?),
            EntryKind::File => Value::Unopened(Unopened {
                bytes: status.bytes,
                executable: status.is_executable(),
            }),
            EntryKind::Folder => Value::Folder,
            EntryKind::Link => self.text(self.files.read_link(&path)?.as_os_str(), Value::Link),
            EntryKind::Other => return Err(io::Error::other("it is a device, a pipe or a socket")),
        };
        Ok((value, Some(status)))
    }

    fn text(&self, text: &OsStr, as_value: fn(shippy_unit::Rooted) -> Value) -> Value {
        text.to_str()
            .and_then(|text| self.layout.rooted(text))
            .map_or_else(|| opaque(text.as_bytes()), as_value)
    }

    /// What a search of `PATH` for this name finds.
    pub fn find_program(&self, name: &FileName) -> Option<PathBuf> {
        self.folders_in("PATH")
            .map(|folder| folder.join(name))
            .find(|path| self.files.is_program(path))
    }

    fn program(&self, name: &FileName) -> Value {
        self.search_result(self.find_program(name))
    }

    pub fn linker(&self, name: &FileName) -> Value {
        let found = self.find_program(name);
        let place =
            found.as_ref().and_then(|path| self.layout.place(&self.files.canonicalize(path).ok()?));
        if place.is_some_and(|it| it.is_distribution_file()) {
            Value::Provided
        } else {
            self.search_result(found)
        }
    }

    fn library(&self, name: &FileName) -> Value {
        // What is found in the toolchain is keyed as one of its files.
        let spellings = self.layout.spellings();
        let is_in_toolchain = |folder: &PathBuf| {
            spellings
                .iter()
                .any(|(root, kind)| *kind == Root::Toolchain && folder.starts_with(root))
        };
        let folders = self.folders_in("LD_LIBRARY_PATH").filter(|it| !is_in_toolchain(it));
        self.search_result(
            folders.map(|folder| folder.join(name)).find(|path| self.files.is_file(path)),
        )
    }

    /// The value of a search: the place that it found. That file's content is a separate manifest entry.
    fn search_result(&self, found: Option<PathBuf>) -> Value {
        let Some(path) = found else { return Value::Absent };
        let real = self.files.real_path(path);
        let place = self.layout.place(&real).map(|place| place.to_string());
        opaque(place.as_ref().map_or(real.as_os_str().as_bytes(), String::as_bytes))
    }

    fn preloads(&self) -> Value {
        let lists = ["LD_PRELOAD", "LD_AUDIT"].map(|it| self.variable(it).unwrap_or_default());
        match lists.iter().all(|list| list.is_empty()) {
            true => Value::Absent,
            false => Value::Opaque(Digest::of_value("preloads", &lists)),
        }
    }

    fn names(&self, place: &Place) -> Value {
        let file =
            self.layout.path(place).filter(|it| self.files.lstat(it).is_ok_and(|it| it.is_file()));
        let Some(file) = file else { return Value::Absent };
        let Matches { named, guessed, secrets } = self.variables_named_in(&file);
        // The box gets this digest and could try passwords against it. So it holds only that a secret is set.
        let value = |name| match secrets.contains(name) {
            true => Value::Provided,
            false => self.text(self.variable(name).unwrap_or_default(), Value::Text),
        };
        let guessed = guessed.into_iter().map(|name| (name, value(name)));
        Value::Opaque(Digest::of_value("names", &(named, Vec::from_iter(guessed))))
    }

    /// Omits the variables that differ between any two builds. A second run varies those instead.
    fn whole_environment(&self) -> Value {
        let counted = self
            .environment
            .iter()
            .filter(|(name, _)| name.to_str().is_none_or(names::is_keyed_by_value));
        let values = counted.map(|(name, value)| (name, self.text(value, Value::Text)));
        Value::Opaque(Digest::of_value("environment", &Vec::from_iter(values)))
    }

    fn circumstances(&self) -> Value {
        // The jobserver's file descriptors differ in every build.
        let variables = self.environment.iter().filter(|(name, _)| *name != "CARGO_MAKEFLAGS");
        let roots = Root::BUILD.map(|root| self.location(root));
        let (system, user) = (rustix::system::uname(), (geteuid().as_raw(), getegid().as_raw()));
        let host = [system.nodename(), system.release(), system.version()];
        let all = (roots, host, user, own_umask().ok(), Vec::from_iter(variables));
        Value::Opaque(Digest::of_value("circumstances", &all))
    }

    fn is_symlink(&self, path: &Path) -> bool {
        self.files.lstat(path).is_ok_and(|it| it.kind == EntryKind::Link)
    }

    /// The set variables whose names appear in this file, whole or in parts.
    pub fn variables_named_in(&self, file: &Path) -> Matches<'a> {
        names::search(self.files, file, self.environment)
    }

    fn listing(&self, folder: &Place) -> io::Result<Value> {
        let entries = match self.layout.path(folder).map(|it| self.files.entries(&it)) {
            None => return Ok(Value::Absent),
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Value::Absent);
            }
            Some(entries) => entries?.into_iter(),
        };
        let entries = entries.map(|(name, kind)| Some((name.to_str()?.parse().ok()?, kind)));
        let entries = entries.collect::<Option<_>>();
        entries.map(Value::Listing).ok_or_else(|| io::Error::other("a name in it is not UTF-8"))
    }

    fn above(&self, root: Root, path: &RelativePath) -> Value {
        let folders = self.layout.real(root).into_iter().flat_map(|base| base.ancestors().skip(1));
        let found: Vec<_> =
            folders.filter(|folder| self.files.has_entry(&folder.join(path))).collect();
        if found.is_empty() {
            Value::Absent
        } else {
            Value::Opaque(Digest::of_value("above", &found))
        }
    }

    fn location(&self, root: Root) -> Value {
        let mirror = self.layout.mirror().filter(|_| root == Root::Registry);
        Locations::value(self.layout.given(root), mirror.as_deref().or(self.layout.real(root)))
    }
}

fn unreadable(read: &Read, error: io::Error) -> Uncacheable {
    Uncacheable(format!("its input {:?} cannot be keyed: {error}", read.to_string()))
}

fn processor() -> io::Result<Value> {
    const FIELDS: [&str; 8] =
        ["vendor_id", "cpu family", "model", "stepping", "cache size", "flags", "CPU ", "Features"];
    let text = std::fs::read_to_string("/proc/cpuinfo")?;
    let lines: BTreeSet<_> =
        text.lines().filter(|line| FIELDS.iter().any(|field| line.starts_with(field))).collect();
    Ok(Value::Opaque(Digest::of_value("processor", &lines)))
}
