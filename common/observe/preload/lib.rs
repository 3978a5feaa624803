//! Preloaded into every process of a run, to do what a system-call filter cannot: see variables and
//! clocks being read, and by whose code, and see how calls end. It may be called before the allocator works.

#![no_std]

mod agreed;
mod c_compiler;
mod c_release;
mod circumstances;
mod real;
mod rustc;
mod trouble;
mod walk;

use core::cell::Cell;
use core::ffi::{CStr, c_char, c_int, c_long, c_ulong, c_void};
use core::ptr::null;
use core::sync::atomic::Ordering::Relaxed;

#[cfg(target_arch = "x86_64")]
const SYS_FACCESSAT: c_long = 269;
#[cfg(target_arch = "aarch64")]
const SYS_FACCESSAT: c_long = 48;
const AT_EXECFN: c_ulong = 31;
const PT_LOAD: u32 = 1;
const EINTR: c_int = 4;
const SIGCHLD: c_int = 17;
const SA_RESTART: c_int = 0x1000_0000;

type Strings = *const *const c_char;

#[repr(C)]
struct LoadedObject {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    memory_size: usize,
    alignment: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SignalAction {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

#[link(name = "c")]
unsafe extern "C" {
    static environ: Strings;
    safe fn __errno_location() -> *mut c_int;
    fn __sigaction(signal: c_int, new: *const SignalAction, old: *mut SignalAction) -> c_int;
    safe fn abort() -> !;
    fn dl_iterate_phdr(
        each: extern "C" fn(&LoadedObject, usize, &mut Search) -> c_int,
        data: *mut c_void,
    ) -> c_int;
    safe fn getauxval(kind: c_ulong) -> c_ulong;
    safe fn getppid() -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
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
    value_of(name)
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
    let (before, number) = (errno().get(), c_long::from(number));
    // SAFETY: the call touches no memory.
    while unsafe {
        syscall(SYS_FACCESSAT, agreed::REPORT as c_long, name.as_ptr(), number, address)
    } == -1
        && errno().get() == EINTR
    {}
    errno().set(before);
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

struct Search {
    address: usize,
    found: *const c_char,
}

/// The path of the program or library whose code is at this address.
fn object_at(address: usize) -> *const c_char {
    extern "C" fn each(object: &LoadedObject, _: usize, search: &mut Search) -> c_int {
        // SAFETY: the loader gives that many segments.
        let segments =
            unsafe { core::slice::from_raw_parts(object.segments, object.segment_count.into()) };
        let offset = search.address.wrapping_sub(object.base);
        let holds = segments
            .iter()
            .any(|it| it.kind == PT_LOAD && offset.wrapping_sub(it.address) < it.memory_size);
        // SAFETY: the name is a C string, and empty for the program itself.
        if holds && unsafe { *object.name } != 0 {
            search.found = object.name;
        }
        holds.into()
    }
    let mut search = Search { address, found: program() };
    // SAFETY: `each` is handed `search`, during this call only.
    unsafe { dl_iterate_phdr(each, (&raw mut search).cast()) };
    search.found
}

/// A call that waits for the observer can be interrupted, where `stat` or `open` never would be.
/// Shells handle `SIGCHLD` and do not expect that, so the kernel is told to restart the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sigaction(
    signal: c_int,
    new: Option<&SignalAction>,
    old: *mut SignalAction,
) -> c_int {
    let more = if signal == SIGCHLD { SA_RESTART } else { 0 };
    let new = new.map(|action| SignalAction { flags: action.flags | more, ..*action });
    // SAFETY: the caller's own arguments, one of them copied.
    unsafe { __sigaction(signal, new.as_ref().map_or(null(), |action| action), old) }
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
