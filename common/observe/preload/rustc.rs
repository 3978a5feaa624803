//! Spares the observer most of the calls by which rustc resolves its libraries' paths.

use core::ffi::{CStr, c_char, c_int};

use crate::real::Real;
use crate::{errno, program};

/// `O_PATH | O_CLOEXEC`.
const ONLY_THE_PATH: usize = 0o1200_0000;
const MAX_PATH_BYTES: usize = 1024;

unsafe extern "C" {
    safe fn close(descriptor: c_int) -> c_int;
    fn snprintf(text: *mut u8, room: usize, format: *const c_char, ...) -> c_int;
    fn strdup(text: *const c_char) -> *mut c_char;
}

/// A copy of the path if it is its own real path, which two calls show. `realpath` makes one for each
/// folder. In any other program those calls tell the observer that it is learning where a root is.
pub fn copy_if_real(path: &CStr) -> Option<*mut c_char> {
    // SAFETY: the kernel gives the program's path as a C string.
    let program = unsafe { CStr::from_ptr(program()) }.to_bytes();
    let is_rustc = program.ends_with(b"/bin/rustc") || program.ends_with(b"/bin/clippy-driver");
    if !is_rustc || !path.to_bytes().starts_with(b"/") {
        return None;
    }
    let (before, mut link, mut real) = (errno().get(), [0u8; 32], [0u8; MAX_PATH_BYTES]);
    // SAFETY: each call is given C strings, and buffers with their sizes.
    let length = unsafe {
        let opened = Real::open.call([path.as_ptr() as usize, ONLY_THE_PATH, 0, 0, 0, 0]) as c_int;
        (opened >= 0).then(|| {
            snprintf(link.as_mut_ptr(), link.len(), c"/proc/self/fd/%d".as_ptr(), opened);
            let buffer = real.as_mut_ptr() as usize;
            let length = Real::readlink.call([link.as_ptr() as usize, buffer, real.len(), 0, 0, 0]);
            close(opened);
            length as usize
        })
    };
    errno().set(before);
    let real = real.get(..length?).filter(|it| it.len() < MAX_PATH_BYTES)?;
    // SAFETY: it is a C string.
    (real == path.to_bytes()).then(|| unsafe { strdup(path.as_ptr()) })
}
