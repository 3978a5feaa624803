//! Text in which placeholders ("marks") replace the roots' real paths.

use serde::{Deserialize, Serialize};

use crate::{Place, Root};

/// An argument, a variable's value or a message, with `<~target~>` and the like in place of paths.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rooted(pub String);

const OPEN: &str = "<~";
const CLOSE: &str = "~>";

impl Rooted {
    pub fn mark(root: Root) -> String {
        format!("{OPEN}{root}{CLOSE}")
    }

    pub fn names(&self, root: Root) -> bool {
        self.0.contains(OPEN) && self.0.contains(&Self::mark(root))
    }

    pub fn contains_root(&self) -> bool {
        Root::BUILD.into_iter().any(|root| self.names(root))
    }

    /// The text with each mark replaced, in one pass.
    pub fn expand<T: AsRef<str>>(&self, path_of: impl Fn(Root) -> T) -> String {
        let mut pieces = self.0.split(OPEN);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match split_mark(piece) {
                Some((root, rest)) => text.extend([path_of(root).as_ref(), rest]),
                None => text.extend([OPEN, piece]),
            }
        }
        text
    }

    /// Parses `text` as a mark followed by a path without `..`.
    pub fn place_in(text: &str) -> Option<Place> {
        let (root, rest) = split_mark(text.strip_prefix(OPEN)?)?;
        let path = if rest.is_empty() { rest } else { rest.strip_prefix('/')? };
        Some(Place { root, path: path.trim_end_matches('/').parse().ok()? })
    }

    pub fn place(&self) -> Option<Place> {
        Self::place_in(&self.0)
    }
}

fn split_mark(after_open: &str) -> Option<(Root, &str)> {
    Root::BUILD
        .into_iter()
        .find_map(|root| Some((root, after_open.strip_prefix(root.name())?.strip_prefix(CLOSE)?)))
}

impl AsRef<str> for Rooted {
    fn as_ref(&self) -> &str {
        &self.0
    }
}
