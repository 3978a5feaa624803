//! A faster `realpath` for rustc, which resolves the path of every library that it loads. glibc's makes one
//! observed system call for each component.

use core::ffi::{CStr, c_char, c_int};

use crate::real::Real;
use crate::{errno, program};

/// `O_PATH | O_CLOEXEC`.
const PATH_ONLY_FLAGS: usize = 0o1200_0000;
const MAX_PATH_BYTES: usize = 1024;

unsafe extern "C" {
    safe fn close(descriptor: c_int) -> c_int;
    fn snprintf(text: *mut u8, capacity: usize, format: *const c_char, ...) -> c_int;
    fn strdup(text: *const c_char) -> *mut c_char;
}

/// In rustc, a copy of the path if it is already canonical, which takes two system calls to check. Other
/// programs use glibc's `realpath`, whose calls show the observer that they are learning a root's path.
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
        let opened =
            Real::open.call([path.as_ptr() as usize, PATH_ONLY_FLAGS, 0, 0, 0, 0]) as c_int;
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
