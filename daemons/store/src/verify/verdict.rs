//! How a claim compares with the box's result. It is for the record: a difference is no proof of a
//! lie, and nothing is published or withheld because of one.

use shippy_messages::records::Verdict;
use shippy_unit::{Blob, Recipe, RelativePath, UnitResult};

use super::archives;
use crate::blobs;

/// Reasons and names quote what a client or its code wrote, so they are cut short.
pub const MOST_REASON_BYTES: usize = 2000;
const MOST_NAME_BYTES: usize = 200;
const MOST_FILES_NAMED: usize = 3;

pub(super) fn failed(reason: &str) -> Verdict {
    Verdict::Failed(cut(reason, MOST_REASON_BYTES))
}

/// Reads the first few files that differ.
pub(super) fn compare(claimed: &UnitResult, public: &UnitResult) -> Verdict {
    let mut paths = claimed.differing_files(public);
    let named = paths.by_ref().take(MOST_FILES_NAMED);
    let mut parts: Vec<_> =
        named.map(|path| name(path, claimed.files.get(path).zip(public.files.get(path)))).collect();
    let more = paths.count();
    parts.extend((more > 0).then(|| format!("{more} more files")));
    parts.extend(claimed.differing_parts(public).map(String::from));
    match parts.is_empty() {
        true => Verdict::Matched,
        false => Verdict::Differed(cut(&parts.join(", "), MOST_REASON_BYTES)),
    }
}

/// A file that differs and, if both versions are archives, where.
fn name(path: &RelativePath, versions: Option<(&Blob, &Blob)>) -> String {
    let members = versions.and_then(|(claimed, public)| {
        let [claimed, public] = [claimed, public].map(|blob| blobs::open(blob.digest).ok());
        archives::differences(&claimed?, &public?).ok()
    });
    let path = cut(path.as_str(), MOST_NAME_BYTES);
    members.map_or_else(|| path.clone(), |members| format!("{path} ({members})"))
}

/// A unit's name for people, such as `serde (build script)`.
pub fn describe(recipe: &Recipe) -> String {
    let stem = recipe.outputs().stem.as_ref();
    let part = stem.map_or("build script", |stem| stem.as_str());
    format!("{} ({part})", cut(recipe.package(), MOST_NAME_BYTES))
}

fn cut(text: &str, most_bytes: usize) -> String {
    text[..text.floor_char_boundary(most_bytes)].into()
}
