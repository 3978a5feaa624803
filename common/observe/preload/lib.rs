//! A library that is preloaded into every process of a run. It observes what a seccomp filter cannot: reads
//! of variables and clocks, which code made them, and the results of system calls. Its functions may be
//! called before the allocator works.

#![no_std]

mod blocking;
mod c_compiler;
mod env_scan;
mod failures;
mod glibc_version;
mod kernel;
mod objects;
mod protocol;
mod queries;
mod quick_realpath;
mod real;
#[path = "../stable_names/redirect.rs"]
mod redirect;
mod signals;

use core::cell::Cell;
use core::ffi::{CStr, c_char, c_int, c_ulong};
use core::ptr::null;
use core::sync::atomic::Ordering::Relaxed;

use objects::object_at;
use real::Real;

const AT_EXECFN: c_ulong = 31;

type Strings = *const *const c_char;

#[link(name = "c")]
unsafe extern "C" {
    static environ: Strings;
    safe fn __errno_location() -> *mut c_int;
    safe fn abort() -> !;
    safe fn getauxval(kind: c_ulong) -> c_ulong;
    safe fn getppid() -> c_int;
}

/// Exports `$name`, which jumps to `$then` with the caller's address as one extra argument. `$x86` and `$arm`
/// are the register of that argument on x86-64 and on aarch64.
macro_rules! interpose_with_caller {
    ($name:ident => $then:ident, $x86:literal, $arm:literal) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(concat!("mov ", $x86, ", [rsp]"), "jmp {}", sym $then);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(concat!("mov ", $arm, ", x30"), "b {}", sym $then);
        }
    };
}
use interpose_with_caller;

interpose_with_caller!(getenv => on_getenv, "rsi", "x1");
// A run has `no_new_privs`, so `secure_getenv` never has reason to hide anything.
interpose_with_caller!(secure_getenv => on_getenv, "rsi", "x1");

unsafe extern "C" fn on_getenv(name: *const c_char, caller: usize) -> *const c_char {
    // SAFETY: `getenv`'s contract is that `name` is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    report(name, 0, object_at(caller) as usize);
    // SAFETY: the caller's own argument.
    let user_override = unsafe { Real::getenv.call_override([name.as_ptr() as usize, 0, 0]) };
    user_override.map_or_else(|| value_of(name), |value| value as *const c_char)
}

fn value_of(name: &CStr) -> *const c_char {
    // SAFETY: `environ` is null or a null-terminated array of C strings, as the real `getenv` assumes.
    let mut entries = unsafe { strings(environ) };
    let value = entries
        .find_map(|entry| entry.to_bytes().strip_prefix(name.to_bytes())?.strip_prefix(b"="));
    value.map_or(null(), |value| value.as_ptr().cast())
}

/// # Safety
/// `list` is null, or a null-terminated array of C strings that outlive the iterator.
unsafe fn strings(list: Strings) -> impl Iterator<Item = &'static CStr> + Clone {
    // SAFETY: the iteration ends at the terminator.
    (0..).map_while(move |at| unsafe {
        (!list.is_null() && !(*list.add(at)).is_null()).then(|| CStr::from_ptr(*list.add(at)))
    })
}

fn errno() -> &'static Cell<c_int> {
    // SAFETY: it is this thread's own, and no reference to it leaves the thread.
    unsafe { &*__errno_location().cast() }
}

fn report(name: &CStr, number: i32, address: usize) {
    let arguments =
        [protocol::REPORT_FD as usize, name.as_ptr() as usize, number as usize, address, 0, 0];
    // SAFETY: the call touches no memory.
    while unsafe { kernel::call(kernel::FACCESSAT, arguments) } == -kernel::EINTR {}
}

/// See [`protocol::SETTINGS`].
#[derive(Clone, Copy)]
struct Settings {
    start_time_ms: i64,
    is_spoofed: bool,
    ids: [u32; 2],
    /// The seed for Rust's hash tables. Only the run's first process has one.
    hash_seed: Option<i64>,
}

static mut SETTINGS: Settings =
    Settings { start_time_ms: 0, is_spoofed: false, ids: [0; 2], hash_seed: None };

fn settings() -> Settings {
    // SAFETY: only the constructor writes it.
    unsafe { SETTINGS }
}

/// Parses [`protocol::SETTINGS`]. A process without that variable is not reported as loaded, so the observer
/// treats it as unobserved.
fn load_settings() -> Option<()> {
    let text = value_of(protocol::SETTINGS);
    // SAFETY: a variable's value is a C string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    let mut numbers = text.to_str().ok()?.split(' ').map(str::parse::<i64>);
    let mut next = || numbers.next()?.ok();
    let (start_time_ms, is_sandboxed, is_spoofed) = (next()?, next()? == 1, next()? == 1);
    let ids = [next()? as u32, next()? as u32];
    let (observer, seed) = (next()?, next()?);
    let hash_seed = (i64::from(getppid()) == observer).then_some(seed);
    // SAFETY: the constructor runs before the program can start a thread.
    unsafe { SETTINGS = Settings { start_time_ms, is_spoofed, ids, hash_seed } };
    let entry = text.as_ptr() as usize - protocol::SETTINGS.count_bytes() - "=".len();
    env_scan::SETTINGS_ENTRY.store(entry, Relaxed);
    if is_spoofed && hash_seed.is_some() {
        queries::lower_descriptor_limit();
    }
    if is_sandboxed {
        failures::catch_refusals();
    }
    Some(())
}

fn program() -> *const c_char {
    getauxval(AT_EXECFN) as *const c_char
}

/// AddressSanitizer aborts if another library is loaded before its own. A sanitized program never gets this
/// library, but a program into which the user preloads the sanitizer does. The check can be turned off
/// because this library forwards every function that the sanitizer intercepts.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: unsafe extern "C" fn(c_int, Strings, Strings) = at_start;

unsafe extern "C" fn at_start(_: c_int, arguments: Strings, environment: Strings) {
    real::resolve_all();
    if load_settings().is_some() {
        report(protocol::LOADED, 0, 0);
    }
    // SAFETY: glibc gives a constructor the arguments and environment that `main` will get.
    unsafe { c_compiler::restart_with_prefix_maps(arguments, environment) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
