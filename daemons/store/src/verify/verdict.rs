//! How a claim compares with the box's result. It is for the record: a difference is no proof of a
//! lie, and nothing is published or withheld because of one.

use std::fmt;

use serde::{Deserialize, Serialize};
use shippy_unit::{Recipe, UnitResult};

/// Reasons and names quote what a client or its code wrote, so they are cut short.
const MOST_REASON: usize = 2000;
const MOST_NAME: usize = 200;
const MOST_FILES_NAMED: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Matched,
    Differed(String),
    Failed(String),
}

impl Verdict {
    pub const MATCHED: &str = "matched";
    pub const DIFFERED: &str = "differed";
    pub const FAILED: &str = "failed";

    pub(super) fn failed(reason: &str) -> Self {
        Self::Failed(cut(reason, MOST_REASON))
    }

    pub(super) fn compare(claimed: &UnitResult, public: &UnitResult) -> Self {
        let only_public = public.files.keys().filter(|path| !claimed.files.contains_key(path));
        let paths = claimed.files.keys().chain(only_public);
        let mut paths = paths.filter(|path| claimed.files.get(path) != public.files.get(path));
        let named = paths.by_ref().take(MOST_FILES_NAMED);
        let mut parts: Vec<_> = named.map(|path| cut(path.as_str(), MOST_NAME)).collect();
        let more = paths.count();
        let others = [
            (more > 0, &*format!("{more} more files")),
            (claimed.folders != public.folders, "its folders"),
            (claimed.dep_info != public.dep_info, "its dep-info"),
            (claimed.stdout != public.stdout, "its standard output"),
            (claimed.stderr != public.stderr, "its standard error"),
        ]
        .map(|(differs, part)| differs.then(|| part.to_owned()));
        parts.extend(others.into_iter().flatten());
        if parts.is_empty() { Self::Matched } else { Self::Differed(parts.join(", ")) }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Matched => Self::MATCHED,
            Self::Differed(_) => Self::DIFFERED,
            Self::Failed(_) => Self::FAILED,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Matched => to.write_str(self.name()),
            Self::Differed(why) | Self::Failed(why) => write!(to, "{}: {why}", self.name()),
        }
    }
}

/// A unit's name for people, such as `serde (build script)`.
pub(super) fn describe(recipe: &Recipe) -> String {
    let stem = recipe.outputs().stem.as_ref();
    let part = stem.map_or("build script", |stem| stem.as_str());
    format!("{} ({part})", cut(recipe.package(), MOST_NAME))
}

fn cut(text: &str, most: usize) -> String {
    text.chars().take(most).collect()
}
