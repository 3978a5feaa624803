//! Giving large buffers back to the system.

#![allow(unsafe_code)]

/// By default glibc learns to keep buffers as large as the largest that was freed, once for each of its
/// arenas. An idle daemon would then hold several of zstd's windows for each thread that it once had.
pub fn release_large_buffers() {
    #[cfg(target_env = "gnu")]
    for setting in [nix::libc::M_MMAP_THRESHOLD, nix::libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes no pointer, and its caller has started no other thread yet.
        unsafe { nix::libc::mallopt(setting, 1 << 20) };
    }
}
