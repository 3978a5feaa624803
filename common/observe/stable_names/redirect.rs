//! Makes a stable name lead to its file from any working directory.
//!
//! rustdoc opens a dependency's source to show a macro that is re-exported from it. It has only the stable name, and
//! no stable option to map that back. Such a name starts at the working directory, which for a dependency is its
//! own package.

use core::ffi::{CStr, c_char};

#[path = "agreed.rs"]
mod agreed;

use agreed::{STABLE_TARGET, VARIABLE};

const PATH_MAX: usize = 4096;

/// Calls `open` with the real path in place of a stable name, and otherwise with `path`.
/// `value_of` gives a variable's value, or null.
///
/// # Safety
/// `path` and a variable's value are null or C strings.
pub unsafe fn with_real_path<T>(
    path: *const c_char,
    value_of: impl FnOnce(&CStr) -> *const c_char,
    open: impl FnOnce(*const c_char) -> T,
) -> T {
    // SAFETY: by this function's contract.
    let bytes =
        |it: *const c_char| (!it.is_null()).then(|| unsafe { CStr::from_ptr(it) }.to_bytes());
    let stable = bytes(path).filter(|it| it.starts_with(STABLE_TARGET.as_bytes()));
    match stable.and_then(|stable| real_parts(stable, bytes(value_of(VARIABLE))?)) {
        Some((folder, rest)) if folder.len() + rest.len() < PATH_MAX => joined(folder, rest, open),
        _ => open(path),
    }
}

/// The real folder for a stable name, and the rest of that name.
fn real_parts<'a>(path: &'a [u8], lines: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    lines.split(|byte| *byte == b'\n').find_map(|line| {
        let mut pair = line.splitn(2, |byte| *byte == b'=');
        let rest = path.strip_prefix(pair.next()?).filter(|it| it.starts_with(b"/"))?;
        Some((pair.next()?, rest))
    })
}

/// Not inlined, so that no other call needs this much of its stack.
#[inline(never)]
fn joined<T>(start: &[u8], end: &[u8], open: impl FnOnce(*const c_char) -> T) -> T {
    let mut room = [0; PATH_MAX];
    room.iter_mut().zip(start.iter().chain(end)).for_each(|(place, byte)| *place = *byte);
    open(room.as_ptr().cast())
}
