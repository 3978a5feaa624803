//! Reports the two calls that return glibc's version. No key covers glibc's files, so a unit that asks for
//! the version must be keyed on it.

use core::ffi::{c_char, c_int};

use crate::real::Real;
use crate::{interpose_with_caller, object_at, protocol, report};

const CS_GNU_LIBC_VERSION: c_int = 2;

unsafe extern "C" {
    /// glibc's own `confstr`, under a name that this library does not interpose.
    pub fn __confstr_chk(name: c_int, text: *mut c_char, length: usize, capacity: usize) -> usize;
}

interpose_with_caller!(confstr => on_confstr, "rcx", "x3");
interpose_with_caller!(gnu_get_libc_version => on_get_version, "rdi", "x0");

unsafe extern "C" fn on_confstr(
    name: c_int,
    text: *mut c_char,
    length: usize,
    caller: usize,
) -> usize {
    if name == CS_GNU_LIBC_VERSION {
        report(protocol::GLIBC_VERSION, 0, object_at(caller) as usize);
    }
    // SAFETY: the caller's own arguments.
    unsafe {
        let user_override = Real::confstr.call_override([name as usize, text as usize, length]);
        user_override.map_or_else(|| __confstr_chk(name, text, length, length), |it| it as usize)
    }
}

unsafe extern "C" fn on_get_version(caller: usize) -> *const c_char {
    const CAPACITY: usize = 64;
    static mut TEXT: [c_char; CAPACITY] = [0; CAPACITY];
    let text = (&raw mut TEXT).cast();
    // SAFETY: the length is that of `TEXT`, and threads that meet here write the same bytes.
    unsafe {
        on_confstr(CS_GNU_LIBC_VERSION, text, CAPACITY, caller);
        let user_override = Real::gnu_get_libc_version.call_override([0; 3]);
        user_override.map_or(text.add("glibc ".len()), |it| it as *mut c_char)
    }
}
