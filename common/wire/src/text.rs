//! Showing text that came from a peer.

use std::fmt::{self, Write};

/// Whether `character` could steer a terminal, start a new line of a log or reorder its neighbours.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || crate::ijson::is_noncharacter(character)
        || matches!(
            character,
            '\u{61C}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}'
        )
}

/// A name, a label or a comment, if it is short enough and can be shown as it is.
pub fn checked(field: &str, text: String, max_bytes: usize) -> Result<String, String> {
    if crate::tokens::is_in(&text) {
        return Err(format!("the {field} holds a token, which lists would show"));
    }
    if text.len() > max_bytes {
        return Err(format!("the {field} is longer than {max_bytes} bytes"));
    }
    match text.chars().find(|&character| is_unprintable(character)) {
        Some(found) => {
            Err(format!("the {field} holds the control character U+{:04X}", u32::from(found)))
        }
        None => Ok(text),
    }
}

/// Displays text with every [unprintable](is_unprintable) character spelt out, as `\n` or `\u{1b}`,
/// and with every token [redacted](crate::tokens::redact).
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::tokens::redact(self.0).chars().try_for_each(|character| {
            match is_unprintable(character) {
                true => write!(formatter, "{}", character.escape_default()),
                false => formatter.write_char(character),
            }
        })
    }
}
