//! Keeps signals from interrupting system calls that are blocked only by the observer.
//!
//! To the kernel, a `stat` that waits for the observer is like a `read` that waits for input: it fails with
//! `EINTR` unless the signal's handler has `SA_RESTART`. So each handler without that flag is wrapped in one
//! that has it. The wrapper checks which call the thread is about to restart. If that call would block even
//! without the observer, the wrapper makes it fail with `EINTR`, as the program expects.

use core::ffi::c_int;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::blocking;
use crate::kernel::{self, EINTR};
use crate::real::{Arguments, Real};

pub const SA_SIGINFO: usize = 4;
const SA_RESTART: usize = 0x1000_0000;
const SA_RESETHAND: usize = 0x8000_0000;
const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;
const MAX_SIGNAL: usize = 64;
/// `SIGILL`, `SIGTRAP`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS` come from an instruction, and not during a call.
const SYNCHRONOUS: [usize; 6] = [4, 5, 7, 8, 11, 31];

type Handler = unsafe extern "C" fn(c_int, usize, &mut Context);

/// The kernel's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Action {
    handler: usize,
    flags: usize,
    restorer: usize,
    mask: u64,
}

/// The program's own handler and flags for a signal, from the last time that they had to be wrapped.
struct Wrapped {
    handler: AtomicUsize,
    flags: AtomicUsize,
}

/// Indexed by signal. A `vfork` child shares this memory with its parent, so resetting a signal to its
/// default must not clear the entry.
static WRAPPED: [Wrapped; MAX_SIGNAL + 1] =
    [const { Wrapped { handler: AtomicUsize::new(SIG_DFL), flags: AtomicUsize::new(0) } };
        MAX_SIGNAL + 1];

macro_rules! interpose {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(signal: usize, b: usize, c: usize) -> isize {
            // SAFETY: the caller's own arguments.
            while_unwrapped(signal, || unsafe { Real::$name.call([signal, b, c, 0, 0, 0]) })
        }
    )*};
}

interpose!(sigaction __sigaction signal bsd_signal ssignal sysv_signal __sysv_signal sigset siginterrupt);

/// Makes a call that sets or reads a signal's action. The wrapper is removed meanwhile, so that the program
/// sees only the action that it set itself.
pub fn while_unwrapped(signal: usize, call: impl FnOnce() -> isize) -> isize {
    let signal = signal as u32 as usize;
    let Some(wrapped) = WRAPPED.get(signal).filter(|_| !SYNCHRONOUS.contains(&signal)) else {
        return call();
    };
    if wrapped.handler.load(Acquire) != SIG_DFL {
        change(signal, |action| wrapped.unwrap(action));
    }
    let outcome = call();
    change(signal, |action| wrapped.wrap(action));
    outcome
}

impl Wrapped {
    fn wrap(&self, action: Action) -> Option<Action> {
        if action.handler <= SIG_IGN || action.flags & SA_RESTART != 0 {
            return None;
        }
        self.handler.store(action.handler, Release);
        self.flags.store(action.flags, Release);
        let flags = action.flags | SA_RESTART | SA_SIGINFO;
        Some(Action { handler: wrapper as Handler as usize, flags, ..action })
    }

    fn unwrap(&self, action: Action) -> Option<Action> {
        let (handler, flags) = (self.handler.load(Acquire), self.flags.load(Acquire));
        if action.handler == wrapper as Handler as usize {
            return Some(Action { handler, flags, ..action });
        }
        // Once an `SA_RESETHAND` handler has run, the kernel resets the handler but keeps the wrapper's flags.
        let has_run = action.handler == SIG_DFL
            && flags & SA_RESETHAND != 0
            && action.flags == flags | SA_RESTART | SA_SIGINFO;
        has_run.then_some(Action { flags, ..action })
    }
}

/// Replaces a signal's action with `changed(current action)`, unless that is `None`.
fn change(signal: usize, changed: impl Fn(Action) -> Option<Action>) {
    let swap = |new: Option<&Action>| {
        let mut old = Action::default();
        let (new, to) = (new.map_or(0, |it| (&raw const *it) as usize), (&raw mut old) as usize);
        // SAFETY: both are the kernel's structure. Where the call fails, `old` stays the default action.
        unsafe { kernel::call(kernel::RT_SIGACTION, [signal, new, to, size_of::<u64>(), 0, 0]) };
        old
    };
    let mut expected = swap(None);
    let mut next = changed(expected);
    while let Some(action) = next {
        // A handler or another thread may have set an action meanwhile, which must not be lost.
        let found = swap(Some(&action));
        next = (found != expected).then(|| changed(found).unwrap_or(found));
        expected = action;
    }
}

unsafe extern "C" fn wrapper(signal: c_int, about: usize, context: &mut Context) {
    // SAFETY: the arguments are those of a call that the thread is about to make.
    if context.restarted_call().is_some_and(|(it, args)| unsafe { blocking::blocks(it, args) }) {
        context.return_from_call(-EINTR);
    }
    let handler = WRAPPED[signal as usize].handler.load(Acquire);
    // SAFETY: it is the program's handler. One that takes only the signal ignores the other registers.
    unsafe { core::mem::transmute::<usize, Handler>(handler)(signal, about, context) }
}

/// The start of a `ucontext_t`: the registers with which a thread resumes after a handler.
#[cfg(target_arch = "x86_64")]
#[repr(C)]
struct Context {
    _head: [usize; 5],
    /// `r8` to `r15`.
    numbered: [usize; 8],
    rdi: usize,
    rsi: usize,
    _rbp_and_rbx: [usize; 2],
    rdx: usize,
    rax: usize,
    rcx: usize,
    _rsp: usize,
    rip: usize,
}

#[cfg(target_arch = "x86_64")]
impl Context {
    const SYSCALL: [u8; 2] = [0x0f, 0x05];

    fn restarted_call(&self) -> Option<(usize, Arguments)> {
        // The `syscall` instruction leaves the address after itself in `rcx`.
        let is_at_a_call = self.rcx == self.rip.wrapping_add(Self::SYSCALL.len())
            // SAFETY: the thread's next instruction is mapped.
            && unsafe { *(self.rip as *const [u8; 2]) } == Self::SYSCALL;
        let [r8, r9, r10, ..] = self.numbered;
        is_at_a_call.then_some((self.rax, [self.rdi, self.rsi, self.rdx, r10, r8, r9]))
    }

    fn return_from_call(&mut self, outcome: isize) {
        (self.rax, self.rip) = (outcome as usize, self.rcx);
    }
}

/// The start of a `ucontext_t`: the registers with which a thread resumes after a handler.
#[cfg(target_arch = "aarch64")]
#[repr(C)]
struct Context {
    _head: [usize; 23],
    x: [usize; 31],
    _sp: usize,
    pc: usize,
}

#[cfg(target_arch = "aarch64")]
impl Context {
    const SVC: u32 = 0xd400_0001;

    fn restarted_call(&self) -> Option<(usize, Arguments)> {
        let [a, b, c, d, e, f, _, _, number, ..] = self.x;
        // SAFETY: the thread's next instruction is mapped.
        (unsafe { *(self.pc as *const u32) } == Self::SVC).then_some((number, [a, b, c, d, e, f]))
    }

    fn return_from_call(&mut self, outcome: isize) {
        (self.x[0], self.pc) = (outcome as usize, self.pc + size_of::<u32>());
    }
}
