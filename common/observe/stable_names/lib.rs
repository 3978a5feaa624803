//! Preloaded into a rustdoc that is not observed, for [`redirect`] alone. The observer's own library does the same.

#![no_std]

use core::ffi::{c_char, c_int};

mod redirect;

const AT_FDCWD: c_int = -100;

#[link(name = "c")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn getenv(name: *const c_char) -> *const c_char;
    fn openat64(folder: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
}

/// What Rust's `File::open` calls.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: u32) -> c_int {
    // SAFETY: the caller's own arguments.
    unsafe {
        let open = |path| openat64(AT_FDCWD, path, flags, mode);
        redirect::with_real_path(path, |name| getenv(name.as_ptr()), open)
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
