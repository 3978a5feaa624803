//! Names, labels and comments that callers give.

use shippy_wire::text::is_unprintable;

use crate::refusal::Refusal;

/// `text`, if it is short enough and can be shown as it is.
pub fn checked_text(field: &str, text: String, max_bytes: usize) -> Result<String, Refusal> {
    if shippy_wire::tokens::is_in(&text) {
        return Err(Refusal::invalid(format!("the {field} holds a token, which lists would show")));
    }
    if text.len() > max_bytes {
        return Err(Refusal::invalid(format!("the {field} is longer than {max_bytes} bytes")));
    }
    match text.chars().find(|&character| is_unprintable(character)) {
        Some(found) => Err(Refusal::invalid(format!(
            "the {field} holds the control character U+{:04X}",
            u32::from(found)
        ))),
        None => Ok(text),
    }
}
