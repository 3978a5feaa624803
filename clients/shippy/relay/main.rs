//! Cargo's compiler wrapper in a build that has an agent. It asks the agent to serve its unit from the
//! cache, and otherwise becomes shippy itself.
//!
//! Loading shippy and the C library takes longer than most hits do, so this has neither.

#![no_std]
#![no_main]

use core::arch::{asm, naked_asm};
use core::ptr::null_mut;

#[allow(dead_code)]
mod agreed;

const AF_UNIX: usize = 1;
const SOCK_SEQPACKET_CLOEXEC: usize = 5 | 0o2000000;
const SOL_SOCKET: usize = 1;
const SO_PEERCRED: usize = 17;
const SCM_RIGHTS: usize = 1;
const MSG_NOSIGNAL: usize = 0x4000;
const MAX_NAME: usize = 100;

/// A system call's numbers on x86-64 and on aarch64.
struct Call(usize, usize);
const READ: Call = Call(0, 63);
const SOCKET: Call = Call(41, 198);
const CONNECT: Call = Call(42, 203);
const SENDMSG: Call = Call(46, 211);
const GETSOCKOPT: Call = Call(55, 209);
const EXECVE: Call = Call(59, 221);
const GETEUID: Call = Call(107, 175);
const EXIT_GROUP: Call = Call(231, 94);

/// SAFETY, here and below: each pointer is to a live value of the layout that the kernel documents.
unsafe fn call(Call(_x86_64, _aarch64): Call, [a, b, c, d, e]: [usize; 5]) -> Option<usize> {
    let result: isize;
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") _x86_64 => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") _aarch64, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e);
    }
    result.try_into().ok()
}

fn at<T: ?Sized>(value: *const T) -> usize {
    value.cast::<u8>().expose_provenance()
}

fn exit(code: usize) -> ! {
    loop {
        unsafe { call(EXIT_GROUP, [code, 0, 0, 0, 0]) };
    }
}

/// The reads and writes are volatile, so that the compiler makes no call to the C library of them.
unsafe fn text<'a>(start: *mut u8) -> &'a mut [u8] {
    let length = (0..).take_while(|&at| unsafe { start.add(at).read_volatile() } != 0).count();
    unsafe { core::slice::from_raw_parts_mut(start, length) }
}

fn copy(from: &[u8], to: &mut [u8]) {
    to.iter_mut().zip(from).for_each(|(to, from)| unsafe { (to as *mut u8).write_volatile(*from) });
}

unsafe fn agent_name<'a>(environment: *mut *mut u8) -> Option<&'a [u8]> {
    let entries =
        (0..).map(|at| unsafe { *environment.add(at) }).take_while(|it| *it != null_mut());
    entries.map(|entry| unsafe { text(entry) }).find_map(|entry| {
        let (name, value) = entry.split_at_checked(agreed::VARIABLE.len() + 1)?;
        name.iter().copied().eq(agreed::VARIABLE.bytes().chain(*b"=")).then_some(value)
    })
}

/// Passes standard output and error to the agent, which reads the command from `/proc`. Returns the
/// exit code if the agent has dealt with the command.
unsafe fn ask(name: &[u8]) -> Option<usize> {
    let mut address = [0; 3 + MAX_NAME];
    address[0] = AF_UNIX as u8;
    copy(name, &mut address[3..]);
    let (mut peer, mut peer_length, mut answer) = ([0u32; 3], 12u32, [0u8; 32]);
    let body = [at(agreed::REQUEST), agreed::REQUEST.len()];
    let descriptors = [24, SOL_SOCKET | SCM_RIGHTS << 32, 1 | 2 << 32];
    let message = [0, 0, at(&body), 1, at(&descriptors), size_of_val(&descriptors), 0];
    let length = unsafe {
        let socket = call(SOCKET, [AF_UNIX, SOCK_SEQPACKET_CLOEXEC, 0, 0, 0])?;
        call(CONNECT, [socket, at(&address), 3 + name.len().min(MAX_NAME), 0, 0])?;
        call(
            GETSOCKOPT,
            [socket, SOL_SOCKET, SO_PEERCRED, at(&raw mut peer), at(&raw mut peer_length)],
        )?;
        // Anyone can take an abstract name once its owner has gone.
        (peer[1] as usize == call(GETEUID, [0; 5])?).then_some(())?;
        call(SENDMSG, [socket, at(&message), MSG_NOSIGNAL, 0, 0])?;
        call(READ, [socket, at(&raw mut answer), answer.len(), 0, 0])?
    };
    let is = |reply: &str| answer.iter().copied().take(length).eq(reply.bytes());
    if is(agreed::SERVED) { Some(0) } else { is(agreed::FAILED).then_some(127) }
}

/// `stack` holds the number of arguments, then they, and then the environment, each list ending in null.
unsafe extern "C" fn relay(stack: *mut usize) -> ! {
    unsafe {
        let arguments = stack.add(1).cast::<*mut u8>();
        let (own_path, environment) = (*arguments, arguments.add(*stack + 1));
        if let Some(code) = agent_name(environment).and_then(|name| ask(name)) {
            exit(code);
        }
        if let Some(ending) = text(own_path).last_chunk_mut::<{ agreed::FULL.len() }>() {
            copy(agreed::FULL.as_bytes(), ending);
            call(EXECVE, [at(own_path), at(arguments), at(environment), 0, 0]);
        }
    }
    exit(127)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rdi, rsp", "call {}", sym relay);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x0, sp", "bl {}", sym relay);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(127)
}
