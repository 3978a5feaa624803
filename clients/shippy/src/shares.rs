//! The folders in which plain cargo uses a box, as `shippy setup --share` has saved them.
//!
//! A repository can set cargo's variables through an editor, so those decide only which cargo home is
//! asked. That holds a list of the folders. Each one's settings and token are in the user's configuration.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shippy_inputs::Environment;
use shippy_unit::Digest;

use crate::config_file::{read_text, write_private};
use crate::logging::OrLog;

const LIST: &str = "shippy-shares.json";

#[derive(Serialize, Deserialize)]
pub struct Share {
    /// Without links.
    pub folder: PathBuf,
    /// The variables that its settings are read from, with the box's address and the token.
    pub variables: BTreeMap<String, String>,
}

/// Each shared folder, with the file that holds its [`Share`].
pub struct Shares {
    path: PathBuf,
    files: BTreeMap<PathBuf, PathBuf>,
}

/// An error quotes nothing, since the file may hold a token.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let damaged = || {
        format!("{} is damaged: remove it, and run `shippy setup --share` again", path.display())
    };
    let parse = |text: String| {
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok().with_context(damaged)
    };
    read_text(path)?.map(parse).transpose()
}

/// Whether a commit could have put this file there. The account's home is the user's own even if git tracks
/// it, and `HOME` may be the repository's choice.
fn is_in_checkout(file: &Path, project: &Path) -> bool {
    let home =
        User::from_uid(geteuid()).ok().flatten().and_then(|user| user.dir.canonicalize().ok());
    let checkouts = project
        .ancestors()
        .filter(|it| [".git", "Cargo.toml"].iter().any(|name| it.join(name).exists()));
    let mut checkouts =
        checkouts.filter(|it| !home.as_ref().is_some_and(|home| home.starts_with(it)));
    file.canonicalize().map_or(true, |file| checkouts.any(|it| file.starts_with(it)))
}

impl Share {
    pub fn environment(&self) -> Environment {
        self.variables.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }
}

impl Shares {
    pub fn read(cargo_home: &Path) -> Result<Self> {
        let path = cargo_home.join(LIST);
        Ok(Self { files: read_json(&path)?.unwrap_or_default(), path })
    }

    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(AsRef::as_ref)
    }

    /// The innermost share that holds `project`, which has no link in its path.
    pub fn find(&self, project: &Path) -> Result<Option<Share>> {
        let Some(file) = project.ancestors().find_map(|folder| self.files.get(folder)) else {
            return Ok(None);
        };
        let gone = || format!("{} is gone: run `shippy setup --share` again", file.display());
        let share: Share = read_json(file)?.with_context(gone)?;
        // The list may be a repository's, in a cargo home of its choosing.
        ensure!(!is_in_checkout(file, project), "{} is inside the checkout", file.display());
        ensure!(project.starts_with(&share.folder), "{} is for another folder", file.display());
        Ok(Some(share))
    }

    /// `configuration` is the folder of the user's settings.
    pub fn add(&mut self, share: &Share, configuration: &Path) -> Result<()> {
        let name = Digest::of_value("share", &(self.path.as_os_str(), share.folder.as_os_str()));
        let file = configuration.join(format!("shares/{:.16}.json", name.to_string()));
        write_private(&file, &serde_json::to_string_pretty(share)?)?;
        self.files.insert(share.folder.clone(), file);
        self.write()
    }

    /// Removes one folder, or with `None` all. Returns whether there was any.
    pub fn remove(&mut self, folder: Option<&Path>) -> Result<bool> {
        let removed = Vec::from_iter(
            self.files.extract_if(.., |it, _| folder.is_none_or(|folder| folder == it)),
        );
        for (_, file) in &removed {
            fs::remove_file(file).or_log("cannot remove a share's token");
        }
        if removed.is_empty() { Ok(false) } else { self.write().map(|()| true) }
    }

    fn write(&self) -> Result<()> {
        match self.files.is_empty() {
            true => Ok(fs::remove_file(&self.path)?),
            false => write_private(&self.path, &serde_json::to_string_pretty(&self.files)?),
        }
    }
}
