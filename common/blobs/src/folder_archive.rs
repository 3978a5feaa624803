//! A folder of many small files as one compressed tar file, which holds no time, owner or umask.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use shippy_unit::RelativePath;
use tar::{EntryType, Header};
use walkdir::WalkDir;

const LEVEL: i32 = 3;
/// A lock file is for its owner alone, whatever the umask. Every other file's mode follows the umask.
const LOCK: &str = ".lock";

/// Writes a new archive. It may lie in `folder`, and is then left out.
pub fn pack(folder: &Path, archive: &Path) -> io::Result<()> {
    let file = BufWriter::new(File::create_new(archive)?);
    let mut tar = tar::Builder::new(zstd::Encoder::new(file, LEVEL)?);
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let (path, found) = (entry.path(), entry.metadata()?);
        let name = path.strip_prefix(folder).map_err(io::Error::other)?;
        let mut header = Header::new_gnu();
        header.set_mode(if name == Path::new(LOCK) {
            found.permissions().mode() & 0o700
        } else {
            0o666
        });
        if found.is_dir() {
            header.set_entry_type(EntryType::Directory);
            header.set_size(0);
            tar.append_data(&mut header, name, io::empty())?;
        } else if !found.is_file() {
            return Err(io::Error::other(format!("{name:?} is not a regular file")));
        } else if path != archive {
            header.set_size(found.len());
            tar.append_data(&mut header, name, io::Read::take(File::open(path)?, found.len()))?;
        }
    }
    tar.into_inner()?.finish()?.flush()
}

/// `folder` must be empty. Only files and folders are made, so no entry can lead a later one outside.
pub fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
    let mut tar = tar::Archive::new(zstd::Decoder::new(File::open(archive)?)?);
    for entry in tar.entries()? {
        let mut entry = entry?;
        let name = entry
            .path()?
            .to_str()
            .and_then(|it| it.trim_end_matches('/').parse::<RelativePath>().ok());
        let path =
            folder.join(name.ok_or_else(|| io::Error::other("an entry's name is not allowed"))?);
        match entry.header().entry_type() {
            EntryType::Directory => fs::create_dir(path)?,
            EntryType::Regular => {
                let mode = entry.header().mode()? & 0o766;
                let mut file =
                    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
                io::copy(&mut entry, &mut file)?;
            }
            _ => return Err(io::Error::other("an entry is neither a file nor a folder")),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_leads_outside_its_folder_is_refused() {
        for (name, kind) in [
            ("../out", EntryType::Regular),
            ("/out", EntryType::Regular),
            ("link", EntryType::Symlink),
        ] {
            let scratch = tempfile::tempdir().unwrap();
            let (archive, folder) = (scratch.path().join("archive"), scratch.path().join("in"));
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_size(0);
            header.set_mode(0o666);
            header.set_cksum();
            fs::write(&archive, zstd::encode_all(&header.as_bytes()[..], 1).unwrap()).unwrap();
            fs::create_dir(&folder).unwrap();
            assert!(
                unpack(&archive, &folder).unwrap_err().to_string().contains("an entry"),
                "{name}"
            );
            assert_eq!(WalkDir::new(scratch.path()).into_iter().count(), 3);
        }
    }
}
