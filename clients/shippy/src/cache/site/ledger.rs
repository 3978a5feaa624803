//! Which files in a site's folder are rustdoc's. A build script, another cargo or anyone else may write there too.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

/// One state of a file or folder.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Stamp {
    path: PathBuf,
    /// A file's inode, size and time of change.
    file: Option<(u64, u64, i64, i64)>,
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let found = path.symlink_metadata()?;
        let file = (found.ino(), found.size(), found.ctime(), found.ctime_nsec());
        Ok(Self { path: path.into(), file: (!found.is_dir()).then_some(file) })
    }
}

/// Each state in which rustdoc, or a restored site, has left something in `folder`.
pub struct Ledger<'a> {
    pub folder: &'a Path,
    pub file: PathBuf,
}

/// Parents come before what they hold.
fn below(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(folder).min_depth(1).into_iter();
    entries.map(|it| Ok(it?.into_path())).collect()
}

impl Ledger<'_> {
    /// `paths` are relative to the folder. One that another crate's run has removed since is left out.
    pub fn add(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let stamps = paths.into_iter().filter_map(|it| Stamp::of(&self.folder.join(it)).ok());
        let line = serde_json::to_string(&Vec::from_iter(stamps))? + "\n";
        Ok(File::options()
            .create(true)
            .append(true)
            .open(&self.file)?
            .write_all(line.as_bytes())?)
    }

    fn stamps(&self) -> Result<HashSet<Stamp>> {
        let file = File::options().create(true).read(true).append(true).open(&self.file)?;
        let lines = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter();
        Ok(lines.collect::<Result<Vec<Vec<Stamp>>, _>>()?.into_iter().flatten().collect())
    }

    /// Fails unless the folder is just as rustdoc left it.
    pub fn check(&self) -> Result<()> {
        let stamps = self.stamps()?;
        for path in below(self.folder)? {
            ensure!(stamps.contains(&Stamp::of(&path)?), "something else has written {path:?}");
        }
        // rustdoc removes parts of the search index as it merges them, and never a page.
        let mut pages =
            stamps.iter().filter(|it| it.path.extension().is_some_and(|it| it == "html"));
        match pages.find(|it| !it.path.exists()) {
            Some(page) => bail!("something else has removed {:?}", page.path),
            None => Ok(()),
        }
    }

    /// Replaces the ledger's files with those in `new`, and leaves all others. Cargo takes a crate for documented
    /// once it has an `index.html`, so those go first, and the folders of `crates` come last.
    pub fn replace(&self, new: &Path, crates: &[&str]) -> Result<()> {
        let (stamps, mut old) = (self.stamps()?, below(self.folder)?);
        old.retain(|it| Stamp::of(it).is_ok_and(|it| stamps.contains(&it)));
        old.reverse();
        old.sort_by_key(|it| !it.ends_with("index.html"));
        for path in old {
            // A folder stays if it holds someone else's file.
            if path.is_dir() { drop(fs::remove_dir(path)) } else { fs::remove_file(path)? }
        }
        let relative = |it: PathBuf| anyhow::Ok(it.strip_prefix(new)?.to_owned());
        let names = below(new)?.into_iter().map(relative).collect::<Result<Vec<_>>>()?;
        let is_taken = |name: &&PathBuf| {
            let found = self.folder.join(name).symlink_metadata();
            found.is_ok_and(|it| !it.is_dir() || !new.join(name).is_dir())
        };
        if let Some(name) = names.iter().find(is_taken) {
            bail!("something else has written {:?}", self.folder.join(name));
        }
        let mut tops = Vec::from_iter(names.iter().filter(|it| it.iter().count() == 1));
        tops.sort_by_cached_key(|it| crates.iter().any(|name| it.as_os_str() == *name));
        for name in tops {
            merge(&new.join(name), &self.folder.join(name))?;
        }
        fs::remove_file(&self.file)?;
        self.add(names)
    }
}

fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !to.is_dir() {
        return fs::rename(from, to);
    }
    from.read_dir()?
        .try_for_each(|it| it.and_then(|it| merge(&it.path(), &to.join(it.file_name()))))
}
