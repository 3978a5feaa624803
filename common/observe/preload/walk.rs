//! Code that copies the whole environment, as `env::vars` does. To do so it measures each entry.

use core::ffi::c_int;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{agreed, report};

/// No frame of the function that measures is larger, and this much of a stack is always mapped.
const MAX_FRAME_BYTES: usize = 512;

/// The entry of [`agreed::SETTINGS`] in the environment.
pub static LANDMARK: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    /// The second of the four words is where the file at this address was loaded.
    safe fn dladdr(address: usize, about: &mut [usize; 4]) -> c_int;
}

/// Defines `strlen`, which goes on with its caller's address, frame pointer and stack pointer.
macro_rules! strlen_with_its_callers_frame {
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
pub(crate) use strlen_with_its_callers_frame;

/// Reports a walk if `text` is the landmark. Rust's standard library has frame pointers, so for
/// `env::vars_os` the frame shows which code called that.
pub fn notice(text: usize, caller: usize, frame: usize, stack: usize) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    if text != LANDMARK.load(Relaxed) {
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
        report(agreed::WALK, offset.unwrap_or(0), caller);
    }
}
