//! Moving files into the local store and out of it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shippy_unit::{Blob, OutputArea, RelativePath, UnitResult};
use tempfile::NamedTempFile;

use super::{BLOBS, Folder, Store, TEMPORARY, discard_damaged, folder::mode, in_folder};

/// Whether an output can be a hard link to the store's file.
///
/// Links share one mtime, and cargo compares mtimes: touching a shared file for one checkout would make
/// another look fresh when it is stale. So a link keeps its old time, and only a file whose time cargo
/// ignores is linked. Cargo takes the newest of a unit's outputs, which is the copied `.rmeta`.
fn can_link(name: &RelativePath, result: &UnitResult) -> bool {
    let has_metadata =
        |stem| result.files.keys().any(|other| other.as_str().strip_suffix(".rmeta") == Some(stem));
    result.dep_info.is_some()
        && (name.as_str() == OutputArea::SCRIPT
            || name.as_str().strip_suffix(".rlib").is_some_and(has_metadata))
}

impl Store {
    /// One file for each mode, since links share theirs.
    pub(super) fn blob_name(blob: Blob) -> String {
        format!("{}{}", blob.digest, if blob.executable { ".x" } else { "" })
    }

    pub fn blob_path(&self, blob: Blob) -> PathBuf {
        self.folder.join(BLOBS).join(Self::blob_name(blob))
    }

    /// Whether the blob is here. One that does not match its digest is removed, and is an error.
    pub fn holds(&self, blob: Blob) -> Result<bool> {
        let path = self.blob_path(blob);
        match path.symlink_metadata().and_then(|metadata| self.memo.blob(&path, &metadata)) {
            Ok(found) if found == blob => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            _ => discard_damaged(&path),
        }
    }

    pub fn temporary(&self, executable: bool) -> Result<NamedTempFile> {
        let folder = self.folder.join(TEMPORARY);
        let permissions = Permissions::from_mode(mode(executable));
        in_folder(&folder, || {
            tempfile::Builder::new().permissions(permissions.clone()).tempfile_in(&folder)
        })
        .with_context(|| format!("cannot write in {}", folder.display()))
    }

    pub(super) fn put(&self, file: NamedTempFile, path: &Path) -> io::Result<File> {
        let (file, mut temporary) = file.into_parts();
        in_folder(path.parent().unwrap_or(path), || fs::rename(&temporary, path))?;
        temporary.disable_cleanup(true);
        self.count(file.metadata()?.len());
        Ok(file)
    }

    /// `file` is known to hold the blob.
    pub fn put_blob(&self, file: NamedTempFile, blob: Blob) -> io::Result<()> {
        self.memo.vouch(&self.put(file, &self.blob_path(blob))?.metadata()?, blob.digest);
        Ok(())
    }

    /// Takes in the files that a run has just left in `folder`.
    pub fn ingest(&self, folder: &Path, result: &UnitResult) -> Result<()> {
        for (name, &blob) in &result.files {
            if !self.holds(blob).unwrap_or(false) {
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
            && is_intact()?
            && in_folder(&self.folder.join(BLOBS), || fs::hard_link(output, self.blob_path(blob)))
                .is_ok()
        {
            let linked = output.symlink_metadata()?;
            self.memo.vouch(&linked, blob.digest);
            self.count(linked.len());
            return Ok(());
        }
        let mut copy = self.temporary(blob.executable)?;
        io::copy(&mut File::open(output)?, copy.as_file_mut())?;
        ensure!(is_intact()?, "it changed meanwhile");
        Ok(self.put_blob(copy, blob)?)
    }

    /// Puts a result's files in `folder`. False if one of them has been evicted.
    pub fn restore(&self, folder: &Folder, result: &UnitResult) -> Result<bool> {
        for &blob in result.files.values() {
            if !self.holds(blob)? {
                return Ok(false);
            }
        }
        for path in &result.folders {
            folder.make(path)?;
        }
        for (path, &blob) in &result.files {
            let inner =
                path.parent().filter(|up| !up.is_empty()).map(|up| folder.open(&up)).transpose()?;
            let (folder, stored) = (inner.as_ref().unwrap_or(folder), self.blob_path(blob));
            let linked =
                can_link(path, result).then(|| folder.link(&stored, path.name()).ok()).flatten();
            let placed =
                linked.map_or_else(|| folder.copy(&stored, path.name(), blob.executable), Ok);
            match placed {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
                placed => self
                    .memo
                    .vouch(&placed.with_context(|| format!("cannot restore {path}"))?, blob.digest),
            }
        }
        Ok(true)
    }
}
