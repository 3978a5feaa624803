//! Stands where cargo expects a compiled build script. Under shippy it hands the run to shippy; under
//! plain cargo, or if shippy is gone, it runs the script beside it.

#![no_std]
#![no_main]

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null;

const SCRIPT: &CStr = c"shippy-script";
const PATH_MAX: usize = 4096;

#[link(name = "c")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn execv(path: *const c_char, arguments: *const *const c_char) -> c_int;
    fn execvp(name: *const c_char, arguments: *const *const c_char) -> c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    fn perror(text: *const c_char);
}

/// Where the last name in a path begins.
fn name_at(path: &[u8]) -> usize {
    path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn main(_: c_int, arguments: *mut *const c_char) -> c_int {
    // SAFETY: cargo starts a script by its path, so there is a first argument. Every pointer that is
    // passed on is to a C string, or to a list of them that ends with null.
    unsafe {
        let own = CStr::from_ptr(*arguments).to_bytes();
        let mut script = [0u8; PATH_MAX + 32];
        let bytes = own.iter().take(name_at(own).min(PATH_MAX)).chain(SCRIPT.to_bytes());
        script.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        let script = script.as_ptr().cast();

        let wrapper = getenv(c"RUSTC_WRAPPER".as_ptr());
        if !wrapper.is_null() {
            let path = CStr::from_ptr(wrapper).to_bytes();
            if path.get(name_at(path)..) == Some(b"shippy") {
                execvp(wrapper, [wrapper, c"--run-build-script".as_ptr(), script, null()].as_ptr());
            }
        }
        *arguments = script;
        execv(script, arguments);
        perror(script);
    }
    127
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
