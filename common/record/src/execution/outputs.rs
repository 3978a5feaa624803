//! Collects a run's output files, and scans them for real paths.

use std::collections::BTreeSet;
use std::io::{self, Read as _};
use std::path::{Path, PathBuf};

use memchr::memmem::Finder;
use shippy_inputs::{BuildContext, FileStatus, Uncacheable};
use shippy_system::open_regular;
use shippy_unit::{Blob, Read, Recipe, RelativePath, UnitResult};

use crate::cmake::{self, CMakeFile};

const CHUNK_BYTES: usize = 256 << 10;

/// Searches for strings, such as real paths, that tie a result to this machine.
#[derive(Default)]
pub struct PathScanner {
    patterns: Vec<(Finder<'static>, Read)>,
    /// The reads whose strings were found, which the result must be keyed on.
    pub found: BTreeSet<Read>,
}

impl PathScanner {
    pub fn add_pattern(&mut self, text: &[u8], read: Read) {
        self.patterns.push((Finder::new(text).into_owned(), read));
    }

    /// A scanner for the strings not found so far, whose matches do not affect this one.
    fn fork(&self) -> Self {
        Self { patterns: self.patterns.clone(), found: BTreeSet::new() }
    }

    pub fn search(&mut self, bytes: &[u8]) {
        let matched = self.patterns.extract_if(.., |(finder, _)| finder.find(bytes).is_some());
        self.found.extend(matched.map(|(_, read)| read));
    }

    /// Searches a file, also passing each chunk to `on_chunk`.
    fn stream(
        &mut self,
        mut file: impl io::Read,
        mut on_chunk: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let overlap =
            self.patterns.iter().map(|(finder, _)| finder.needle().len()).max().unwrap_or(0);
        let mut buffer = Vec::with_capacity(CHUNK_BYTES + overlap);
        loop {
            buffer.drain(..buffer.len().saturating_sub(overlap));
            let old = buffer.len();
            if file.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut buffer)? == 0 {
                return Ok(());
            }
            on_chunk(&buffer[old..]);
            self.search(&buffer);
        }
    }

    pub fn search_file(&mut self, path: &Path) -> io::Result<()> {
        self.stream(open_regular(path)?.0, |_| ())
    }
}

pub struct OutputCollector<'a> {
    pub folder: &'a Path,
    pub context: BuildContext<'a>,
    pub scanner: &'a mut PathScanner,
    pub result: &'a mut UnitResult,
    /// Whether a file is an unused probe output. Such a file is omitted if it contains a real path.
    pub is_optional: &'a dyn Fn(&Path) -> bool,
}

impl OutputCollector<'_> {
    /// `created` is what the run wrote, other than in a script's output directory.
    pub fn collect(
        &mut self,
        recipe: &Recipe,
        created: &BTreeSet<PathBuf>,
    ) -> Result<(), Uncacheable> {
        let (top, area) = (self.folder, recipe.outputs());
        for path in created.iter().filter(|path| path.symlink_metadata().is_ok() && *path != top) {
            let name =
                path.strip_prefix(self.folder).ok().and_then(|name| name.to_str()?.parse().ok());
            match name.filter(|name| area.allows(name)) {
                Some(name) if Some(name.to_string()) == area.dep_info() => {}
                Some(name) => self.file(name)?,
                None => {
                    return Err(Uncacheable(format!(
                        "it left {path:?} behind, outside its outputs"
                    )));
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
                    return Err(Uncacheable(format!(
                        "it made more than {} files",
                        UnitResult::MAX_FILES
                    )));
                } else if entry.file_type()?.is_dir() {
                    self.result.folders.insert(path.clone());
                    pending.push(path);
                } else {
                    match cmake::classify(&entry.path(), top) {
                        Some(CMakeFile::Rules) if entry.file_type()?.is_file() => rules.push(path),
                        Some(_) => {}
                        None => {
                            cmake::blank_rule_hashes(&entry.path())?;
                            self.file(path)?;
                        }
                    }
                }
            }
        }
        self.result.rooted_files = cmake::read_rules(&rules, top, self.context);
        Ok(())
    }

    fn file(&mut self, name: RelativePath) -> Result<(), Uncacheable> {
        let path = self.folder.join(&name);
        if !path.symlink_metadata()?.is_file() {
            return Err(Uncacheable(format!(
                "its output {:?} is not a regular file",
                name.as_str()
            )));
        }
        let (file, metadata) = open_regular(&path)?;
        if (self.is_optional)(&path) {
            let mut scanner = self.scanner.fork();
            scanner.search_file(&path)?;
            if !scanner.found.is_empty() {
                return Ok(());
            }
        }
        let mut hasher = blake3::Hasher::new();
        self.scanner.stream(file, |bytes| _ = hasher.update(bytes))?;
        let status = FileStatus::from(&metadata);
        let blob = Blob { digest: hasher.finalize().into(), executable: status.is_executable() };
        self.context.files.set_digest(&status, blob.digest);
        self.result.files.insert(name, blob);
        Ok(())
    }
}
