//! Finds the real function behind each one that this library interposes. It is the C library's, or that of a
//! library which the user preloads.

use core::ffi::{CStr, c_char, c_void};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::glibc_version::__confstr_chk;
use crate::{errno, object_at};

const RTLD_DEFAULT: *mut c_void = core::ptr::null_mut();
const RTLD_NEXT: *mut c_void = usize::MAX as _;
pub const ENOSYS: i32 = 38;

/// Every interposed function takes only integers and pointers, so one signature can forward any call.
pub type Arguments = [usize; 6];
pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

#[link(name = "dl")]
unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> usize;
    safe fn dlerror() -> *const c_char;
}

macro_rules! functions {
    ($($(#[$about:meta])* $list:ident: $($name:ident)*;)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy)]
        pub enum Real { $($($name,)*)* }

        const NAMES: &[&str] = &[$($(concat!(stringify!($name), "\0"),)*)*];
        $($(#[$about])* const $list: &[Real] = &[$(Real::$name),*];)*
    };
}

functions! {
    /// Calls to these are forwarded to the real function.
    FORWARDED:
        clock_gettime gettimeofday time timespec_get getrandom
        statx stat stat64 lstat lstat64 fstat fstat64 fstatat fstatat64
        open open64 openat openat64 opendir getcwd readlink sched_getaffinity setlocale newlocale
        write writev pwrite64 copy_file_range ftruncate64 mkdir fopen fopen64 fflush fclose
        pipe pipe2 socketpair fork posix_spawn posix_spawnp pthread_create
        wait4 waitid system pclose sigaction signal __sysv_signal;
    /// These are forwarded too, but few programs call them, so each is looked up on first use.
    #[allow(dead_code)]
    FORWARDED_LAZILY:
        __sigaction bsd_signal ssignal sysv_signal sigset siginterrupt
        __xstat __xstat64 __lxstat __lxstat64 __fxstat __fxstat64 __fxstatat __fxstatat64;
    /// This library implements these itself, unless a library that the user preloads overrides them too.
    REIMPLEMENTED:
        getenv strlen sysconf confstr gnu_get_libc_version realpath wait waitpid wait3 syscall;
}

static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];

/// Looks up the real functions at start-up, because `dlsym` is not safe in a signal handler.
pub fn resolve_all() {
    FORWARDED.iter().for_each(|real| _ = real.address());
    // Only glibc defines `__confstr_chk`, so its address identifies glibc.
    let glibc = object_at(__confstr_chk as *const () as usize);
    for real in REIMPLEMENTED {
        let user_override = real.look_up().filter(|address| object_at(*address) != glibc);
        ADDRESSES[*real as usize].store(user_override.unwrap_or(0), Relaxed);
    }
}

/// Whether the program or any of its libraries exports this.
pub fn is_defined(name: &CStr) -> bool {
    find(RTLD_DEFAULT, name.as_ptr()).is_some()
}

fn find(libraries: *mut c_void, name: *const c_char) -> Option<usize> {
    let before = errno().get();
    // SAFETY: the name ends in a NUL.
    let address = unsafe { dlsym(libraries, name) };
    if address == 0 {
        // Clears the error, so that the program's own `dlerror` does not return it.
        dlerror();
    }
    errno().set(before);
    (address != 0).then_some(address)
}

unsafe extern "C" fn missing(_: usize, _: usize, _: usize, _: usize, _: usize, _: usize) -> isize {
    errno().set(ENOSYS);
    -1
}

impl Real {
    fn look_up(self) -> Option<usize> {
        find(RTLD_NEXT, NAMES[self as usize].as_ptr().cast())
    }

    fn address(self) -> usize {
        let slot = &ADDRESSES[self as usize];
        if slot.load(Relaxed) == 0 {
            slot.store(self.look_up().unwrap_or(missing as Function as usize), Relaxed);
        }
        slot.load(Relaxed)
    }

    /// Whether the real function was found. An older C library lacks some, and a newer one hides others.
    pub fn exists(self) -> bool {
        self.address() != missing as Function as usize
    }

    /// For one of [`REIMPLEMENTED`]: the function of the user's own preloaded library, if that has one.
    pub fn user_override(self) -> Option<Function> {
        // SAFETY: the address is null or that of the function.
        unsafe { core::mem::transmute(ADDRESSES[self as usize].load(Relaxed)) }
    }

    /// Calls the [`Self::user_override`], if there is one.
    ///
    /// # Safety
    /// As for [`Self::call`].
    pub unsafe fn call_override(self, [a, b, c]: [usize; 3]) -> Option<isize> {
        // SAFETY: by this function's contract.
        self.user_override().map(|user_override| unsafe { user_override(a, b, c, 0, 0, 0) })
    }

    /// # Safety
    /// The arguments are what this function takes. Any beyond those are ignored.
    pub unsafe fn call(self, [a, b, c, d, e, f]: Arguments) -> isize {
        // SAFETY: the address is that of the function, which reads only the registers that it needs.
        unsafe { core::mem::transmute::<usize, Function>(self.address())(a, b, c, d, e, f) }
    }
}
