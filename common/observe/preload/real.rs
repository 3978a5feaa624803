//! The functions that this library stands in front of: the C library's, or those of the user's own
//! preloaded one.

use core::ffi::{c_char, c_void};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::errno;

const RTLD_NEXT: *mut c_void = usize::MAX as _;
const ENOSYS: i32 = 38;

/// All of them take whole numbers and pointers alone, so one type passes any call on.
pub type Arguments = [usize; 6];
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

#[link(name = "dl")]
unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> usize;
    safe fn dlerror() -> *const c_char;
}

macro_rules! functions {
    ($($name:ident)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy)]
        pub enum Real { $($name),* }

        const ALL: &[(Real, &str)] = &[$((Real::$name, concat!(stringify!($name), "\0"))),*];
    };
}

functions! {
    clock_gettime gettimeofday time timespec_get getrandom
    statx stat stat64 lstat lstat64 fstat fstat64 fstatat fstatat64
    open open64 openat openat64 opendir getcwd readlink sched_getaffinity setlocale newlocale
    write writev pwrite64 copy_file_range ftruncate64 mkdir fopen fopen64 fflush fclose
    pipe pipe2 socketpair fork posix_spawn posix_spawnp pthread_create
    wait4 waitid system pclose
}

static ADDRESSES: [AtomicUsize; ALL.len()] = [const { AtomicUsize::new(0) }; ALL.len()];

/// Looks them all up now, because a look-up is not safe in a signal handler.
pub fn find_all() {
    ALL.iter().for_each(|(real, _)| _ = real.address());
}

unsafe extern "C" fn missing(_: usize, _: usize, _: usize, _: usize, _: usize, _: usize) -> isize {
    errno().set(ENOSYS);
    -1
}

impl Real {
    fn address(self) -> usize {
        let slot = &ADDRESSES[self as usize];
        if slot.load(Relaxed) == 0 {
            let before = errno().get();
            // SAFETY: the name ends in a NUL.
            let found = match unsafe { dlsym(RTLD_NEXT, ALL[self as usize].1.as_ptr().cast()) } {
                // An older C library lacks some. The program must not find that error as its own.
                0 => (dlerror(), missing as Function as usize).1,
                found => found,
            };
            slot.store(found, Relaxed);
            errno().set(before);
        }
        slot.load(Relaxed)
    }

    /// # Safety
    /// The arguments are what this function takes. Any beyond those are ignored.
    pub unsafe fn call(self, [a, b, c, d, e, f]: Arguments) -> isize {
        // SAFETY: the address is that of the function, which reads only the registers that it needs.
        unsafe { core::mem::transmute::<usize, Function>(self.address())(a, b, c, d, e, f) }
    }
}
