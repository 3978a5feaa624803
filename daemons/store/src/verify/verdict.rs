//! How a claim compares with the box's result. It is for the record: a difference is no proof of a
//! lie, and nothing is published or withheld because of one.

use std::fs::File;
use std::io::Read;

use shippy_blobs::ARCHIVE_MAGIC;
use shippy_ipc::records::Verdict;
use shippy_unit::{Blob, BlobId, RelativePath, UnitResult};

use super::archives;
use crate::blobs;
use crate::catalog::index::entry::{MAX_NAME_BYTES, MAX_REASON_BYTES, truncate};

const MAX_FILES_NAMED: usize = 3;

pub(super) fn failed(reason: &str) -> Verdict {
    Verdict::Failed(truncate(reason, MAX_REASON_BYTES))
}

/// Reads the first few files that differ, so call it off the main thread.
pub(super) fn compare(claimed: &UnitResult, public: &UnitResult) -> Verdict {
    let mut paths = claimed.differing_files(public);
    let named = paths.by_ref().take(MAX_FILES_NAMED);
    let mut parts: Vec<_> =
        named.map(|path| name(path, claimed.files.get(path).zip(public.files.get(path)))).collect();
    let more = paths.count();
    parts.extend((more > 0).then(|| format!("{more} more files")));
    parts.extend(claimed.differing_parts(public).map(String::from));
    // A claim that awaits a second run comes without CMake's files.
    if !claimed.rooted_files.is_empty() && claimed.rooted_files != public.rooted_files {
        parts.push("CMake's files".into());
    }
    match parts.is_empty() {
        true => Verdict::Matched,
        false => Verdict::Differed(truncate(&parts.join(", "), MAX_REASON_BYTES)),
    }
}

/// A file that differs and, if both versions are archives, where.
fn name(path: &RelativePath, versions: Option<(&Blob, &Blob)>) -> String {
    let members = versions.and_then(|(claimed, public)| {
        let [claimed, public] = [claimed, public].map(|blob| open_archive(blob.digest));
        archives::differences(&claimed?, &public?).ok()
    });
    let path = truncate(path.as_str(), MAX_NAME_BYTES);
    members.map_or_else(|| path.clone(), |members| format!("{path} ({members})"))
}

/// A decompressed copy of a blob, which is made only if the blob is an archive.
fn open_archive(digest: BlobId) -> Option<File> {
    let ((file, form), mut magic) = (blobs::open_with_form(digest).ok()?, [0; ARCHIVE_MAGIC.len()]);
    form.content_of(file).ok()?.read_exact(&mut magic).ok().filter(|()| magic == *ARCHIVE_MAGIC)?;
    blobs::copies::with_mode(Blob { digest, executable: false }).ok().map(|copy| copy.file)
}
