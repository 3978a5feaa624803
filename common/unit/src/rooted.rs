//! Text in which placeholders ("marks") replace the roots' real paths.

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Place, Root};

/// An argument, a variable's value or a message, with `<~target~>` and the like in place of paths.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rooted(pub String);

/// I-JSON has no way to write a noncharacter such as U+FFFF, which a compiler's message may quote. Text with
/// one is written as a list of these, and all other text as a string.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Piece {
    Text(String),
    CodePoint(u32),
}

fn is_noncharacter(character: char) -> bool {
    matches!(character, '\u{FDD0}'..='\u{FDEF}') || u32::from(character) & 0xFFFE == 0xFFFE
}

impl Serialize for Rooted {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if self.0.is_ascii() || !self.0.contains(is_noncharacter) {
            return to.serialize_str(&self.0);
        }
        let mut found =
            self.0.chars().filter(|it| is_noncharacter(*it)).map(|it| Piece::CodePoint(it.into()));
        let texts = self.0.split(is_noncharacter).map(|it| Piece::Text(it.into()));
        to.collect_seq(texts.flat_map(|text| [Some(text), found.next()]).flatten())
    }
}

impl<'de> Deserialize<'de> for Rooted {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct TextOrPieces;
        impl<'de> Visitor<'de> for TextOrPieces {
            type Value = String;

            fn expecting(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
                to.write_str("a string")
            }

            fn visit_str<E>(self, text: &str) -> Result<String, E> {
                Ok(text.into())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut pieces: A) -> Result<String, A::Error> {
                let mut whole = String::new();
                while let Some(piece) = pieces.next_element()? {
                    match piece {
                        Piece::Text(text) => whole += &text,
                        Piece::CodePoint(number) => whole.push(
                            char::from_u32(number)
                                .ok_or_else(|| A::Error::custom("that is no code point"))?,
                        ),
                    }
                }
                Ok(whole)
            }
        }
        from.deserialize_any(TextOrPieces).map(Self)
    }
}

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
