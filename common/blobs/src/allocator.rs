//! Giving large buffers back to the system.

#![allow(unsafe_code)]

/// By default glibc learns to keep buffers as large as the largest that was freed, once for each of its
/// arenas. An idle program would then hold several of zstd's windows for each thread that it once had.
pub fn release_large_buffers() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes no pointer, and sets these under the allocator's own lock.
        unsafe { libc::mallopt(setting, 512 << 10) };
    }
}

/// Gives back the free pages that lie between small allocations.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointer, and locks each arena in turn.
    unsafe {
        libc::malloc_trim(0)
    };
}
