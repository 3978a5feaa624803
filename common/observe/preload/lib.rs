//! Preloaded into every process of a run, to do what a system-call filter cannot: see variables and
//! clocks being read, and by whose code, and see how calls end. It may be called before the allocator works.

#![no_std]

mod agreed;
mod blocking;
mod c_compiler;
mod c_release;
mod circumstances;
mod kernel;
mod objects;
mod real;
mod rustc;
mod signals;
mod trouble;
mod walk;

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

/// Defines a function that goes on to another, with its caller's address as one more argument. The
/// two registers are that argument's, on x86-64 and on aarch64.
macro_rules! reports_its_caller {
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
use reports_its_caller;

reports_its_caller!(getenv => read_variable, "rsi", "x1");
// A run has `no_new_privs`, so `secure_getenv` never has reason to hide anything.
reports_its_caller!(secure_getenv => read_variable, "rsi", "x1");

unsafe extern "C" fn read_variable(name: *const c_char, caller: usize) -> *const c_char {
    // SAFETY: `getenv`'s contract is that `name` is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    report(name, 0, object_at(caller) as usize);
    // SAFETY: the caller's own argument.
    let theirs = unsafe { Real::getenv.call_replacement([name.as_ptr() as usize, 0, 0]) };
    theirs.map_or_else(|| value_of(name), |value| value as *const c_char)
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
    // SAFETY: the walk ends at the terminator.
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
        [agreed::REPORT as usize, name.as_ptr() as usize, number as usize, address, 0, 0];
    // SAFETY: the call touches no memory.
    while unsafe { kernel::call(kernel::FACCESSAT, arguments) } == -kernel::EINTR {}
}

/// See [`agreed::SETTINGS`].
#[derive(Clone, Copy)]
struct Settings {
    began: i64,
    is_disguised: bool,
    ids: [u32; 2],
    /// Only the run's first process has one.
    hash_seed: Option<i64>,
}

static mut SETTINGS: Settings =
    Settings { began: 0, is_disguised: false, ids: [0; 2], hash_seed: None };

fn settings() -> Settings {
    // SAFETY: only the constructor writes it.
    unsafe { SETTINGS }
}

/// A process that has dropped the variable is not reported as loaded, so it counts as unseen.
fn take_settings() -> Option<()> {
    let text = value_of(agreed::SETTINGS);
    // SAFETY: a variable's value is a C string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    let mut numbers = text.to_str().ok()?.split(' ').map(str::parse::<i64>);
    let mut next = || numbers.next()?.ok();
    let (began, is_sandboxed, is_disguised) = (next()?, next()? == 1, next()? == 1);
    let ids = [next()? as u32, next()? as u32];
    let (observer, seed) = (next()?, next()?);
    let hash_seed = (i64::from(getppid()) == observer).then_some(seed);
    // SAFETY: the constructor runs before the program can start a thread.
    unsafe { SETTINGS = Settings { began, is_disguised, ids, hash_seed } };
    let entry = text.as_ptr() as usize - agreed::SETTINGS.count_bytes() - "=".len();
    walk::LANDMARK.store(entry, Relaxed);
    if is_disguised && hash_seed.is_some() {
        circumstances::change_what_is_inherited();
    }
    if is_sandboxed {
        trouble::catch_refusals();
    }
    Some(())
}

fn program() -> *const c_char {
    getauxval(AT_EXECFN) as *const c_char
}

/// AddressSanitizer stops where another library comes before its own. A sanitized program never gets this
/// library, but one into which the user preloads the sanitizer does. All that it replaces is passed on.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: unsafe extern "C" fn(c_int, Strings, Strings) = at_start;

unsafe extern "C" fn at_start(_: c_int, arguments: Strings, environment: Strings) {
    real::find_all();
    if take_settings().is_some() {
        report(agreed::LOADED, 0, 0);
    }
    // SAFETY: glibc gives a constructor the arguments and environment that `main` will get.
    unsafe { c_compiler::restart_with_prefix_maps(arguments, environment) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
