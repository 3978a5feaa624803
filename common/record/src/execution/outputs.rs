//! Finds the files that a run made, and whether any file holds a real path.

use std::collections::BTreeSet;
use std::io::{self, Read as _};
use std::path::{Path, PathBuf};

use memchr::memmem::Finder;
use shippy_unit::{Blob, Read, Recipe, RelativePath, UnitResult};

use crate::cmake::{self, OwnFile};
use shippy_inputs::{BuildContext, FileStatus, Reason};
use shippy_system::open_regular;

const CHUNK: usize = 256 << 10;

/// Looks for texts that tie a result to this machine.
#[derive(Default)]
pub struct PathScanner {
    wanted: Vec<(Finder<'static>, Read)>,
    /// What the result turned out to depend on.
    pub found: BTreeSet<Read>,
}

impl PathScanner {
    pub fn want(&mut self, text: &[u8], means: Read) {
        self.wanted.push((Finder::new(text).into_owned(), means));
    }

    /// Looks for what has not been found yet, apart from this search.
    fn afresh(&self) -> Self {
        Self { wanted: self.wanted.clone(), found: BTreeSet::new() }
    }

    pub fn search(&mut self, bytes: &[u8]) {
        let held = self.wanted.extract_if(.., |(finder, _)| finder.find(bytes).is_some());
        self.found.extend(held.map(|(_, means)| means));
    }

    /// Searches a file, handing each piece to `also`.
    fn stream(&mut self, mut file: impl io::Read, mut also: impl FnMut(&[u8])) -> io::Result<()> {
        let overlap =
            self.wanted.iter().map(|(finder, _)| finder.needle().len()).max().unwrap_or(0);
        let mut buffer = Vec::with_capacity(CHUNK + overlap);
        loop {
            buffer.drain(..buffer.len().saturating_sub(overlap));
            let old = buffer.len();
            if file.by_ref().take(CHUNK as u64).read_to_end(&mut buffer)? == 0 {
                return Ok(());
            }
            also(&buffer[old..]);
            self.search(&buffer);
        }
    }

    pub fn search_file(&mut self, path: &Path) -> io::Result<()> {
        self.stream(open_regular(path)?.0, |_| ())
    }
}

pub struct Collector<'a> {
    pub folder: &'a Path,
    pub here: BuildContext<'a>,
    pub scanner: &'a mut PathScanner,
    pub result: &'a mut UnitResult,
    /// Files of feature probes that nothing can have a use for. One that holds a real path is left out.
    pub dispensable: &'a dyn Fn(&Path) -> bool,
}

impl Collector<'_> {
    /// `made` is what the run wrote, apart from what a script wrote in its own folder.
    pub fn collect(&mut self, recipe: &Recipe, made: &BTreeSet<PathBuf>) -> Result<(), Reason> {
        let (top, area) = (self.folder, recipe.outputs());
        for path in made.iter().filter(|path| path.symlink_metadata().is_ok() && *path != top) {
            let name =
                path.strip_prefix(self.folder).ok().and_then(|name| name.to_str()?.parse().ok());
            match name.filter(|name| area.allows(name)) {
                Some(name) if Some(name.to_string()) == area.dep_info() => {}
                Some(name) => self.file(name)?,
                None => {
                    return Err(Reason(format!("it left {path:?} behind, outside its outputs")));
                }
            }
        }
        let mut pending =
            Vec::from_iter(recipe.policy().owns_output_folder.then(RelativePath::default));
        let mut rules = Vec::new();
        while let Some(folder) = pending.pop() {
            for entry in self.folder.join(&folder).read_dir()? {
                let entry = entry?;
                let name =
                    entry.file_name().to_str().ok_or("an output's name is not UTF-8")?.parse()?;
                let path = folder.join(&name);
                self.scanner.search(path.as_str().as_bytes());
                if self.result.entries() + rules.len() > UnitResult::MAX_FILES {
                    return Err(Reason(format!(
                        "it made more than {} files",
                        UnitResult::MAX_FILES
                    )));
                } else if entry.file_type()?.is_dir() {
                    self.result.folders.insert(path.clone());
                    pending.push(path);
                } else {
                    match cmake::own_file(&entry.path(), top) {
                        Some(OwnFile::Rules) if entry.file_type()?.is_file() => rules.push(path),
                        Some(_) => {}
                        None => {
                            cmake::blank_rule_hashes(&entry.path())?;
                            self.file(path)?;
                        }
                    }
                }
            }
        }
        self.result.rooted_files = cmake::read_rules(&rules, top, self.here);
        Ok(())
    }

    fn file(&mut self, name: RelativePath) -> Result<(), Reason> {
        let path = self.folder.join(&name);
        if !path.symlink_metadata()?.is_file() {
            return Err(Reason(format!("its output {:?} is not a regular file", name.as_str())));
        }
        let (file, metadata) = open_regular(&path)?;
        if (self.dispensable)(&path) {
            let mut scanner = self.scanner.afresh();
            scanner.search_file(&path)?;
            if !scanner.found.is_empty() {
                return Ok(());
            }
        }
        let mut hasher = blake3::Hasher::new();
        self.scanner.stream(file, |bytes| _ = hasher.update(bytes))?;
        let status = FileStatus::from(&metadata);
        let blob = Blob { digest: hasher.finalize().into(), executable: status.is_executable() };
        self.here.files.set_digest(&status, blob.digest);
        self.result.files.insert(name, blob);
        Ok(())
    }
}
