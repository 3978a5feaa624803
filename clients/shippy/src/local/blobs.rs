//! Moving files into the local store and out of it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shippy_blobs::TempFile;
use shippy_unit::{Blob, Mode, OutputArea, OutputMode, RelativePath, UnitResult};

use super::{BLOBS, Folder, Store, TEMPORARY, discard_damaged, in_folder};
use crate::logging::OrLog;

/// The mode of each output that has a rule for it.
pub type OutputModes = HashMap<RelativePath, OutputMode>;

/// Whether an output can be a hard link to the store's file.
///
/// Links share their mode, their time and their content, so only one target directory at a time has a
/// link, and the store checks the file before each use. Tools such as `strip` change programs in place,
/// which would cost the store its file. So only what cargo and rustc alone use is linked.
fn can_link(name: &RelativePath, result: &UnitResult) -> bool {
    let has_metadata =
        |stem| result.files.keys().any(|other| other.as_str().strip_suffix(".rmeta") == Some(stem));
    result.dep_info.is_some()
        && (name.as_str() == OutputArea::SCRIPT
            || name.as_str().strip_suffix(".rlib").is_some_and(has_metadata))
}

impl Store {
    pub fn blob_path(&self, blob: Blob) -> PathBuf {
        self.folder.join(BLOBS).join(shippy_blobs::file_name(blob))
    }

    /// Whether the blob is here. One that does not match its digest is removed, and is an error. Its mode
    /// does not count, since a checkout that has a link to it can change that.
    pub fn holds(&self, blob: Blob) -> Result<bool> {
        let path = self.blob_path(blob);
        match path.symlink_metadata().and_then(|metadata| self.memo.blob(&path, &metadata)) {
            Ok(found) if found.digest == blob.digest => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            _ => discard_damaged(&path),
        }
    }

    /// Like [`Self::holds`], for a caller that replaces a damaged blob.
    pub fn holds_intact(&self, blob: Blob) -> bool {
        self.holds(blob).or_log("cannot use a stored blob").unwrap_or(false)
    }

    pub fn temporary(&self, executable: bool) -> Result<TempFile> {
        let folder = self.folder.join(TEMPORARY);
        in_folder(&folder, || TempFile::create_in(&folder, Mode::usual(executable).bits()))
            .with_context(|| format!("cannot write in {}", folder.display()))
    }

    pub(super) fn put(&self, temp: TempFile, to: &Path) -> io::Result<File> {
        let TempFile { file, mut path } = temp;
        in_folder(to.parent().unwrap_or(to), || path.persist(to))?;
        self.add_usage(file.metadata()?.len());
        Ok(file)
    }

    /// The caller has checked that `file` holds the blob.
    pub fn put_blob(&self, file: TempFile, blob: Blob) -> io::Result<()> {
        self.memo.remember(&self.put(file, &self.blob_path(blob))?.metadata()?, blob.digest);
        Ok(())
    }

    /// Stores the files that a run has just left in `folder`.
    pub fn ingest(&self, folder: &Path, result: &UnitResult) -> Result<()> {
        for (name, &blob) in &result.files {
            if !self.holds_intact(blob) {
                let output = folder.join(name);
                self.ingest_file(&output, blob, can_link(name, result)).with_context(|| {
                    format!("cannot store {} in {}", output.display(), self.folder.display())
                })?;
            }
        }
        Ok(())
    }

    fn ingest_file(&self, output: &Path, blob: Blob, link: bool) -> Result<()> {
        let is_intact =
            || io::Result::Ok(self.memo.blob(output, &output.symlink_metadata()?)? == blob);
        if link
            && output.symlink_metadata()?.nlink() == 1
            && is_intact()?
            && in_folder(&self.folder.join(BLOBS), || fs::hard_link(output, self.blob_path(blob)))
                .is_ok()
        {
            let linked = output.symlink_metadata()?;
            self.memo.remember(&linked, blob.digest);
            self.add_usage(linked.len());
            return Ok(());
        }
        let mut copy = self.temporary(blob.executable)?;
        io::copy(&mut File::open(output)?, &mut copy.file)?;
        ensure!(is_intact()?, "it changed meanwhile");
        Ok(self.put_blob(copy, blob)?)
    }

    /// False if one of the result's files has been evicted.
    pub fn holds_all(&self, result: &UnitResult) -> Result<bool> {
        for &blob in result.files.values() {
            if !self.holds(blob)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Puts in `folder` the files of a result that [`Self::holds_all`] has just found. False if one of
    /// them has been evicted since.
    pub fn restore(
        &self,
        folder: &Folder,
        result: &UnitResult,
        modes: &OutputModes,
        is_selected: impl Fn(&RelativePath) -> bool,
    ) -> Result<bool> {
        let mode_of = |path, executable| *modes.get(path).unwrap_or(&OutputMode::usual(executable));
        for path in &result.folders {
            folder.make_for(path, mode_of(path, true))?;
        }
        for (path, &blob) in result.files.iter().filter(|(path, _)| is_selected(path)) {
            let inner =
                path.parent().filter(|up| !up.is_empty()).map(|up| folder.open(&up)).transpose()?;
            let (folder, stored) = (inner.as_ref().unwrap_or(folder), self.blob_path(blob));
            let (name, mode) = (path.name(), mode_of(path, blob.executable));
            let link =
                || folder.link_alone(&stored, name, mode).or_log("copying in place of a link");
            let placed = match can_link(path, result).then(link).flatten() {
                Some(linked) => linked,
                None => match folder.copy(&stored, name, mode) {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
                    // The checkout that has a link to the file may have written to it meanwhile.
                    Ok(_) if can_link(path, result) && !self.holds(blob)? => return Ok(false),
                    copied => copied.with_context(|| format!("cannot restore {path}"))?,
                },
            };
            self.memo.remember(&placed, blob.digest);
        }
        // Inner folders come first, since a mode can bar the way to them.
        for path in result.folders.iter().rev().chain([&RelativePath::default()]) {
            if let Some(&mode) = modes.get(path) {
                folder.open(path)?.set_mode(mode)?;
            }
        }
        Ok(true)
    }
}
