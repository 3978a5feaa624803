//! The two ways to ask which release of glibc this is. Its files are in no key, so asking must count.

use core::ffi::{c_char, c_int};

use crate::real::Real;
use crate::{agreed, object_at, report, reports_its_caller};

const CS_GNU_LIBC_VERSION: c_int = 2;

unsafe extern "C" {
    /// glibc's own `confstr`, by a name that is not replaced here.
    pub fn __confstr_chk(name: c_int, text: *mut c_char, length: usize, room: usize) -> usize;
}

reports_its_caller!(confstr => read_setting, "rcx", "x3");
reports_its_caller!(gnu_get_libc_version => read_release, "rdi", "x0");

unsafe extern "C" fn read_setting(
    name: c_int,
    text: *mut c_char,
    length: usize,
    caller: usize,
) -> usize {
    if name == CS_GNU_LIBC_VERSION {
        report(agreed::C_RELEASE, 0, object_at(caller) as usize);
    }
    // SAFETY: the caller's own arguments.
    unsafe {
        let theirs = Real::confstr.call_replacement([name as usize, text as usize, length]);
        theirs.map_or_else(|| __confstr_chk(name, text, length, length), |it| it as usize)
    }
}

unsafe extern "C" fn read_release(caller: usize) -> *const c_char {
    const ROOM: usize = 64;
    static mut TEXT: [c_char; ROOM] = [0; ROOM];
    let text = (&raw mut TEXT).cast();
    // SAFETY: the length is that of `TEXT`, and threads that meet here write the same bytes.
    unsafe {
        read_setting(CS_GNU_LIBC_VERSION, text, ROOM, caller);
        let theirs = Real::gnu_get_libc_version.call_replacement([0; 3]);
        theirs.map_or(text.add("glibc ".len()), |it| it as *mut c_char)
    }
}
