//! Cargo's configuration: its files with all that they include, `--config`, and its variables.
//!
//! What cannot be read is passed over. Cargo reports it, and builds nothing.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use shippy_inputs::Environment;
use toml::{Table, Value};

use crate::logging::OrLog;

/// Where a setting was made.
#[derive(Clone)]
pub enum Origin {
    /// `--config`, with the file that it names or includes.
    Argument(Option<PathBuf>),
    Variable(String),
    File(PathBuf),
}

impl fmt::Display for Origin {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Argument(None) => to.write_str("--config"),
            Self::Argument(Some(file)) | Self::File(file) => file.display().fmt(to),
            Self::Variable(name) => name.fmt(to),
        }
    }
}

#[derive(Clone)]
struct Layer {
    origin: Origin,
    table: Table,
}

#[derive(Clone)]
pub struct Configuration {
    /// In order of precedence, the strongest first.
    layers: Vec<Layer>,
    /// The files that exist and were passed over.
    pub(super) unreadable: Vec<PathBuf>,
    environment: Environment,
    /// Cargo's working directory.
    directory: PathBuf,
}

/// Cargo's home, for a cargo that starts in `directory` with these variables.
pub fn home(environment: &Environment, directory: &Path) -> Option<PathBuf> {
    let path = |name: &str| {
        environment.get(OsStr::new(name)).filter(|it| !it.is_empty()).map(|it| directory.join(it))
    };
    path("CARGO_HOME").or_else(|| Some(path("HOME").or_else(std::env::home_dir)?.join(".cargo")))
}

/// Takes each `..` out without looking at links, as cargo does.
pub(super) fn normalized(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for name in path {
        match name == ".." {
            true => _ = plain.pop(),
            false => plain.push(name),
        }
    }
    plain
}

/// Reading a pipe, as from `--config <(…)`, would leave nothing in it for cargo.
fn read_table(path: &Path) -> Option<Table> {
    let text = path.is_file().then(|| fs::read_to_string(path))?;
    text.or_log(format_args!("cannot read {}", path.display()))?.parse().ok()
}

impl Configuration {
    /// The search for files goes up from `start`. `settings` are the values of `--config`, the weakest
    /// first.
    pub fn read(
        start: &Path,
        settings: &[&OsStr],
        environment: &Environment,
        directory: &Path,
    ) -> Self {
        let mut found = Self {
            layers: Vec::new(),
            unreadable: Vec::new(),
            environment: environment.clone(),
            directory: directory.into(),
        };
        for setting in settings.iter().rev() {
            let file = Some(directory.join(setting)).filter(|it| it.exists());
            let table = match &file {
                Some(file) => read_table(file),
                None => setting.to_str().and_then(|text| text.parse().ok()),
            };
            found.add(Origin::Argument(file), table);
        }
        let mut folders = Vec::from_iter(start.ancestors().map(|folder| folder.join(".cargo")));
        folders.extend(home(environment, directory).filter(|home| !folders.contains(home)));
        folders.iter().for_each(|folder| found.add_folder(folder));
        found
    }

    /// Only the variables, and the file in `folder` with what it includes.
    pub(super) fn in_folder(folder: Option<&Path>, environment: &Environment) -> Self {
        let (environment, directory) = (environment.clone(), PathBuf::new());
        let mut found = Self { layers: Vec::new(), unreadable: Vec::new(), environment, directory };
        folder.inspect(|folder| found.add_folder(folder));
        found
    }

    fn add_folder(&mut self, folder: &Path) {
        // Where both exist, cargo reads only the one with the older name.
        let mut files = ["config", "config.toml"].map(|name| folder.join(name)).into_iter();
        if let Some(file) = files.find(|it| it.exists()) {
            let table = read_table(&file);
            self.add(Origin::File(file), table);
        }
    }

    /// Adds a table, and then what it includes: a table wins over those, and a later one over an earlier.
    fn add(&mut self, origin: Origin, table: Option<Table>) {
        let (mut pending, mut seen) = (vec![(origin, table)], HashSet::new());
        while let Some((origin, table)) = pending.pop() {
            if let (Origin::File(file), None) = (&origin, &table)
                && file.is_file()
            {
                self.unreadable.push(file.clone());
            }
            let Some(table) = table else { continue };
            let folder = match &origin {
                Origin::Argument(Some(file)) | Origin::File(file) => file.parent(),
                _ => None,
            };
            let included = table.get("include").and_then(Value::as_array).into_iter().flatten();
            for name in included.filter_map(|it| it.get("path").unwrap_or(it).as_str()) {
                let file = normalized(&folder.unwrap_or(&self.directory).join(name));
                let table = seen.insert(file.clone()).then(|| read_table(&file)).flatten();
                pending.push(match origin {
                    Origin::Argument(_) => (Origin::Argument(Some(file)), table),
                    _ => (Origin::File(file), table),
                });
            }
            self.layers.push(Layer { origin, table });
        }
    }

    /// The table of each file and argument, the strongest first.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.layers.iter().map(|layer| &layer.table)
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(OsStr::new(name))?.to_str()
    }

    /// A setting such as `["term", "quiet"]`. Its variable wins over the files, and `--config` over both.
    pub fn get(&self, keys: &[&str]) -> Option<(Value, Origin)> {
        let (first, below) = keys.split_first()?;
        let written = self.layers.iter().find_map(|Layer { origin, table }| {
            let value = below.iter().try_fold(table.get(*first)?, |value, key| value.get(key))?;
            Some((value.clone(), origin.clone()))
        });
        let name = format!("CARGO_{}", keys.join("_").replace('-', "_").to_uppercase());
        match (written, self.variable(&name)) {
            (written @ Some((_, Origin::Argument(_))), _) | (written, None) => written,
            (_, Some(text)) => {
                let value = text.parse().map_or_else(|_| text.into(), Value::Boolean);
                Some((value, Origin::Variable(name)))
            }
        }
    }

    /// The words that the user's alias of this name stands for.
    pub(super) fn alias(&self, name: &str) -> Option<Vec<String>> {
        match self.get(&["alias", name])?.0 {
            Value::String(text) => Some(text.split_whitespace().map(String::from).collect()),
            words => words.try_into().ok(),
        }
    }

    /// A path in a file starts from the folder above the file's own, and any other from cargo's.
    pub(super) fn path(&self, text: &str, origin: &Origin) -> PathBuf {
        let base = match origin {
            Origin::Argument(Some(file)) | Origin::File(file) => file.ancestors().nth(2),
            _ => None,
        };
        base.unwrap_or(&self.directory).join(text)
    }

    /// The folders that are named as `source.NAME.directory`.
    pub fn directory_sources(&self) -> impl Iterator<Item = PathBuf> {
        self.layers.iter().flat_map(move |Layer { origin, table }| {
            let sources = table.get("source").and_then(Value::as_table).into_iter().flatten();
            sources
                .filter_map(move |(_, it)| Some(self.path(it.get("directory")?.as_str()?, origin)))
        })
    }
}
