//! Recognising a bearer token in text, so that no message shows one that was put in the wrong place.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;

/// Begins every token, before its hexadecimal digits. Secret scanners know a token by it too.
pub const PREFIX: &str = "shippy_";
/// What a message shows in a token's place.
pub const REDACTED: &str = "[a token]";
/// Fewer digits than a token has, so that a truncated token is recognised too.
const MIN_DIGITS: usize = 20;

fn token_ranges(text: &str) -> impl Iterator<Item = Range<usize>> {
    text.match_indices(PREFIX).filter_map(|(start, _)| {
        let rest = &text[start + PREFIX.len()..];
        let digits = rest.bytes().take_while(u8::is_ascii_hexdigit).count();
        (digits >= MIN_DIGITS).then(|| start..start + PREFIX.len() + digits)
    })
}

pub fn is_in(text: impl AsRef<OsStr>) -> bool {
    token_ranges(&text.as_ref().to_string_lossy()).next().is_some()
}

/// `text` with [`REDACTED`] for each token.
pub fn redact(text: &str) -> Cow<'_, str> {
    let mut redacted = Cow::Borrowed(text);
    for range in Vec::from_iter(token_ranges(text)).into_iter().rev() {
        redacted.to_mut().replace_range(range, REDACTED);
    }
    redacted
}

/// Ends the program as a usage error does, if one of its arguments holds a token. No program takes a
/// token there, and a parser's error would quote it.
pub fn refuse_in_arguments(program: &str) {
    if let Some(index) = std::env::args_os().skip(1).position(is_in) {
        eprintln!(
            "{program}: error: argument {} holds a token, and no argument takes one. A client finds \
             its token in SHIPPY_TOKEN, and `shippyctl token list` shows each token's id",
            index + 1
        );
        std::process::exit(2);
    }
}
