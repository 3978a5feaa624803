//! Preloaded into a compiler that primes: sends what it writes in its output folder to another.
//!
//! Incremental state is reused only by a command with the same `--out-dir`, and the outputs that are
//! there must stay as cargo knows them. This guards nothing. Landlock keeps the real folder read-only,
//! so a call that is missed here fails.

#![no_std]

use core::ffi::{CStr, c_char, c_int};

mod agreed;

const AT_FDCWD: c_int = -100;
const PATH_MAX: usize = 4096;

type Text = *const c_char;

#[link(name = "c")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn getenv(name: Text) -> Text;
    fn link(old: Text, new: Text) -> c_int;
    fn mkdirat(folder: c_int, path: Text, mode: u32) -> c_int;
    fn openat(folder: c_int, path: Text, flags: c_int, ...) -> c_int;
    fn renameat(old_folder: c_int, old: Text, new_folder: c_int, new: Text) -> c_int;
}

/// SAFETY, here and below: each `Text` is null or a C string, as the C library asks of its callers.
unsafe fn bytes<'a>(text: Text) -> Option<&'a [u8]> {
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// Writes the other path to `room`, if this one is not another unit's library.
unsafe fn divert(path: Text, room: &mut [u8; PATH_MAX]) -> Option<Text> {
    let [from, to, stem] =
        [agreed::FROM, agreed::TO, agreed::STEM].map(|it| unsafe { bytes(getenv(it.as_ptr())) });
    let (to, stem, rest) = (to?, stem?, unsafe { bytes(path) }?.strip_prefix(from?)?);
    let name = rest.strip_prefix(b"/")?;
    let library = name.strip_prefix(b"lib").filter(|_| !name.starts_with(stem));
    if library.is_some_and(|it| !it.starts_with(stem)) || to.len() + rest.len() >= PATH_MAX {
        return None;
    }
    room.iter_mut().zip(to.iter().chain(rest)).for_each(|(place, byte)| *place = *byte);
    Some(room.as_ptr().cast())
}

unsafe fn with(path: Text, call: impl FnOnce(Text) -> c_int) -> c_int {
    let mut room = [0; PATH_MAX];
    call(unsafe { divert(path, &mut room) }.unwrap_or(path))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: Text, flags: c_int, mode: u32) -> c_int {
    unsafe { with(path, |path| openat(AT_FDCWD, path, flags, mode)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: Text, flags: c_int, mode: u32) -> c_int {
    unsafe { open(path, flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mkdir(path: Text, mode: u32) -> c_int {
    unsafe { with(path, |path| mkdirat(AT_FDCWD, path, mode)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(old: Text, new: Text) -> c_int {
    unsafe { with(old, |old| with(new, |new| renameat(AT_FDCWD, old, AT_FDCWD, new))) }
}

/// rustc gives no folder and no flag.
#[unsafe(no_mangle)]
unsafe extern "C" fn linkat(_: c_int, old: Text, _: c_int, new: Text, _: c_int) -> c_int {
    unsafe { with(old, |old| with(new, |new| link(old, new))) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
