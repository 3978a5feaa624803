//! Detects code that copies the whole environment, as `env::vars` does. Such code calls `strlen` on every
//! entry, including the one for this library's settings, which nothing else has a reason to read.

use core::ffi::c_int;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{protocol, report};

/// The largest stack frame expected of `strlen`'s caller. This much of a stack is always mapped.
const MAX_FRAME_BYTES: usize = 512;

/// The address of the entry for [`protocol::SETTINGS`] in the environment.
pub static SETTINGS_ENTRY: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    /// The second of the four words is where the file at this address was loaded.
    safe fn dladdr(address: usize, about: &mut [usize; 4]) -> c_int;
}

/// Exports `strlen`, which jumps to `$then` with its caller's address, frame pointer and stack pointer.
macro_rules! interpose_strlen {
    ($then:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn strlen() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!("mov rsi, [rsp]", "mov rdx, rbp", "mov rcx, rsp", "jmp {}", sym $then);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!("mov x1, x30", "mov x2, x29", "mov x3, sp", "b {}", sym $then);
        }
    };
}
pub(crate) use interpose_strlen;

/// Reports a scan if `text` is [`SETTINGS_ENTRY`]. Rust's standard library has frame pointers, so for
/// `env::vars_os` the frame also shows which code called that.
pub fn report_if_scanning(text: usize, caller: usize, frame: usize, stack: usize) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    if text != SETTINGS_ENTRY.load(Relaxed) {
        return;
    }
    let is_a_frame = frame.wrapping_sub(stack) < MAX_FRAME_BYTES && frame % 8 == 0;
    // SAFETY: it lies in the stack, just above its pointer.
    let outer = if is_a_frame { unsafe { *(frame as *const usize).add(1) } } else { 0 };
    let base_of = |address| {
        let mut about = [0; 4];
        (dladdr(address, &mut about) != 0).then_some(about[1])
    };
    if LAST.swap(caller ^ outer.rotate_left(32), Relaxed) != caller ^ outer.rotate_left(32) {
        let base = base_of(outer).filter(|base| base_of(caller) == Some(*base));
        let offset = base.and_then(|base| i32::try_from(outer - base).ok());
        report(protocol::ENV_SCAN, offset.unwrap_or(0), caller);
    }
}
