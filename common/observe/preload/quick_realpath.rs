//! A faster `realpath` for compilers: rustc resolves the path of every library that it loads, and gcc that of
//! every object that it links. glibc's makes one observed system call for each component.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::c_compiler::is_c_compiler;
use crate::real::Real;
use crate::{errno, program};

/// `O_PATH | O_CLOEXEC`.
const PATH_ONLY_FLAGS: usize = 0o1200_0000;
const MAX_PATH_BYTES: usize = 1024;
const ENOENT: c_int = 2;
const EINVAL: c_int = 22;

/// The hashes of some folders whose paths this process has found to be canonical.
static REAL_FOLDERS: [AtomicU64; 13] = [const { AtomicU64::new(0) }; 13];

unsafe extern "C" {
    safe fn close(descriptor: c_int) -> c_int;
    fn snprintf(text: *mut u8, capacity: usize, format: *const c_char, ...) -> c_int;
    fn strdup(text: *const c_char) -> *mut c_char;
}

/// In a compiler, what `realpath` would return, if one or two system calls show that. Other programs use
/// glibc's, whose calls show the observer that they are learning a root's path.
pub fn resolve(path: &CStr) -> Option<*mut c_char> {
    // SAFETY: the kernel gives the program's path as a C string.
    let program = unsafe { CStr::from_ptr(program()) };
    let is_rustc = [&b"/bin/rustc"[..], b"/bin/clippy-driver"]
        .iter()
        .any(|it| program.to_bytes().ends_with(it));
    ((is_rustc || is_c_compiler(program)) && path.to_bytes().starts_with(b"/")).then_some(())?;
    let mut parts = path.to_bytes().rsplitn(2, |byte| *byte == b'/');
    parts.next().filter(|name| !matches!(*name, b"" | b"." | b".."))?;
    let folder = hash(parts.next()?);
    let slot = &REAL_FOLDERS[folder as usize % REAL_FOLDERS.len()];
    let before = errno().get();
    let is_real = if slot.load(Relaxed) == folder {
        match read_link(path.as_ptr().cast(), &mut [0]) {
            None if errno().get() == ENOENT => return Some(null_mut()),
            found => found.is_none() && errno().get() == EINVAL,
        }
    } else {
        is_canonical(path)
    };
    errno().set(before);
    is_real.then(|| {
        slot.store(folder, Relaxed);
        // SAFETY: it is a C string.
        unsafe { strdup(path.as_ptr()) }
    })
}

/// 64-bit FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn read_link(link: *const u8, text: &mut [u8]) -> Option<&[u8]> {
    // SAFETY: the call is given a C string, and a buffer with its size.
    let length = unsafe {
        Real::readlink.call([link as usize, text.as_mut_ptr() as usize, text.len(), 0, 0, 0])
    };
    text.get(..length as usize)
}

fn is_canonical(path: &CStr) -> bool {
    let (mut link, mut real) = ([0u8; 32], [0u8; MAX_PATH_BYTES]);
    // SAFETY: it is a C string.
    let opened =
        unsafe { Real::open.call([path.as_ptr() as usize, PATH_ONLY_FLAGS, 0, 0, 0, 0]) } as c_int;
    if opened < 0 {
        return false;
    }
    // SAFETY: the buffer comes with its size, and the format takes one integer.
    unsafe { snprintf(link.as_mut_ptr(), link.len(), c"/proc/self/fd/%d".as_ptr(), opened) };
    let real = read_link(link.as_ptr(), &mut real);
    close(opened);
    real.is_some_and(|it| it.len() < MAX_PATH_BYTES && it == path.to_bytes())
}
