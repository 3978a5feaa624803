//! The functions that this library stands in front of: the C library's, or those of the user's own
//! preloaded one.

use core::ffi::{CStr, c_char, c_void};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::c_release::__confstr_chk;
use crate::{errno, object_at};

const RTLD_DEFAULT: *mut c_void = core::ptr::null_mut();
const RTLD_NEXT: *mut c_void = usize::MAX as _;
pub const ENOSYS: i32 = 38;

/// All of them take whole numbers and pointers alone, so one type passes any call on.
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
    /// Calls to these are passed on.
    PASSED_ON:
        clock_gettime gettimeofday time timespec_get getrandom
        statx stat stat64 lstat lstat64 fstat fstat64 fstatat fstatat64
        open open64 openat openat64 opendir getcwd readlink sched_getaffinity setlocale newlocale
        write writev pwrite64 copy_file_range ftruncate64 mkdir fopen fopen64 fflush fclose
        pipe pipe2 socketpair fork posix_spawn posix_spawnp pthread_create
        wait4 waitid system pclose sigaction signal __sysv_signal;
    /// So are calls to these, which few programs make. Each is looked up when it is first called.
    #[allow(dead_code)]
    RARE:
        __sigaction bsd_signal ssignal sysv_signal sigset siginterrupt
        __xstat __xstat64 __lxstat __lxstat64 __fxstat __fxstat64 __fxstatat __fxstatat64;
    /// This library does their work itself, unless another library replaces them too.
    REIMPLEMENTED:
        getenv strlen sysconf confstr gnu_get_libc_version realpath wait waitpid wait3 syscall;
}

static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];

/// Looks them up now, because a look-up is not safe in a signal handler.
pub fn find_all() {
    PASSED_ON.iter().for_each(|real| _ = real.address());
    // No other library has this function.
    let glibc = object_at(__confstr_chk as *const () as usize);
    for real in REIMPLEMENTED {
        let theirs = real.look_up().filter(|address| object_at(*address) != glibc);
        ADDRESSES[*real as usize].store(theirs.unwrap_or(0), Relaxed);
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
        // The program must not find that error as its own.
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

    /// An older C library lacks some functions, and a newer one hides others.
    pub fn exists(self) -> bool {
        self.address() != missing as Function as usize
    }

    /// For one of [`REIMPLEMENTED`]: the function of the user's own preloaded library, if that has one.
    pub fn replacement(self) -> Option<Function> {
        // SAFETY: the address is null or that of the function.
        unsafe { core::mem::transmute(ADDRESSES[self as usize].load(Relaxed)) }
    }

    /// Calls the [`Self::replacement`], if there is one.
    ///
    /// # Safety
    /// As for [`Self::call`].
    pub unsafe fn call_replacement(self, [a, b, c]: [usize; 3]) -> Option<isize> {
        // SAFETY: by this function's contract.
        self.replacement().map(|theirs| unsafe { theirs(a, b, c, 0, 0, 0) })
    }

    /// # Safety
    /// The arguments are what this function takes. Any beyond those are ignored.
    pub unsafe fn call(self, [a, b, c, d, e, f]: Arguments) -> isize {
        // SAFETY: the address is that of the function, which reads only the registers that it needs.
        unsafe { core::mem::transmute::<usize, Function>(self.address())(a, b, c, d, e, f) }
    }
}
