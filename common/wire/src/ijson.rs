//! I-JSON (RFC 7493): the JSON that no two parsers read differently.
//!
//! serde_json checks the grammar. On its own it would accept duplicate keys, noncharacters,
//! integers that a double cannot hold and, in fields that a type skips, lone surrogates. So the
//! whole text is walked once for those before the type sees any of it.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// How deeply arrays and objects may nest.
pub const MAX_DEPTH: usize = 32;

/// The largest integer, either side of zero, that a message may hold. Inode numbers and times in
/// nanoseconds can be larger: send those as strings.
pub const MAX_INTEGER: u64 = (1 << 53) - 1;

/// Under this key, `serde_json::Value` parses a string as JSON, which would escape every check here.
const RAW_VALUE_KEY: &str = "$serde_json::private::RawValue";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not I-JSON: {0}")]
    Encoding(std::str::Utf8Error),
    #[error("not I-JSON: {0}")]
    Syntax(serde_json::Error),
    /// Good I-JSON, but not of the type wanted; or a value that JSON cannot express.
    #[error("{0}")]
    Shape(serde_json::Error),
}

/// Parses `bytes`, which must be one I-JSON text.
pub fn from_slice<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    serde_json::from_str(validate(bytes)?).map_err(Error::Shape)
}

/// `bytes` as text, if they are one I-JSON text.
pub fn validate(bytes: &[u8]) -> Result<&str, Error> {
    let text = std::str::from_utf8(bytes).map_err(Error::Encoding)?;
    let mut parser = serde_json::Deserializer::from_str(text);
    let check = Check { depth: 0, keys: &mut Vec::new() };
    check.deserialize(&mut parser).and_then(|()| parser.end()).map_err(Error::Syntax)?;
    Ok(text)
}

/// `value` as JSON on one line.
pub fn to_vec<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(value).map_err(Error::Shape)
}

/// Whether I-JSON forbids `character`, even escaped.
pub fn is_noncharacter(character: char) -> bool {
    matches!(character, '\u{FDD0}'..='\u{FDEF}') || u32::from(character) & 0xFFFE == 0xFFFE
}

fn check_text<E: de::Error>(text: &str) -> Result<(), E> {
    if text.is_ascii() {
        return Ok(());
    }
    match text.chars().find(|&character| is_noncharacter(character)) {
        Some(found) => Err(E::custom(format_args!("noncharacter U+{:04X}", u32::from(found)))),
        None => Ok(()),
    }
}

/// Checks one value. `keys` is a stack of the keys of every object now open.
struct Check<'k, 'de> {
    depth: usize,
    keys: &'k mut Vec<Cow<'de, str>>,
}

impl<'de> Check<'_, 'de> {
    fn inner(&mut self) -> Check<'_, 'de> {
        Check { depth: self.depth + 1, keys: self.keys }
    }

    fn check_depth<E: de::Error>(&self) -> Result<(), E> {
        if self.depth >= MAX_DEPTH {
            return Err(E::custom(format_args!("nested more than {MAX_DEPTH} deep")));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Check<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Check<'_, 'de> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    /// An integer past 64 bits also arrives here. It stays a float, which no integer field takes.
    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_u64(number.unsigned_abs())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        if number > MAX_INTEGER {
            return Err(E::custom("integer beyond 2^53 - 1"));
        }
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        check_text(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut array: A) -> Result<(), A::Error> {
        self.check_depth()?;
        while array.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<(), A::Error> {
        self.check_depth()?;
        let first = self.keys.len();
        while let Some(Key(key)) = object.next_key()? {
            check_text(&key)?;
            if key == RAW_VALUE_KEY {
                return Err(de::Error::custom(format_args!("reserved key {key:?}")));
            }
            self.keys.push(key);
            object.next_value_seed(self.inner())?;
        }
        let keys = &mut self.keys[first..];
        keys.sort_unstable();
        if let Some(pair) = keys.windows(2).find(|pair| pair[0] == pair[1]) {
            let shown: String = pair[0].chars().take(64).collect();
            return Err(de::Error::custom(format_args!("duplicate key {shown:?}")));
        }
        self.keys.truncate(first);
        Ok(())
    }
}

/// An object's key, which is copied only if it holds an escape.
#[derive(Deserialize)]
#[serde(transparent)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);
