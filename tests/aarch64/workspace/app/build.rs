//! Reads files and a variable without telling cargo, and does what the file `act` says. Each act reaches
//! a part of the observer that is written once for each architecture.

use std::io::{ErrorKind, Read};
use std::time::SystemTime;
use std::{env, fs, process::Command};

const SIGALRM: i32 = 14;
const RLIMIT_CORE: i64 = 4;
const SYS_GETRLIMIT: i64 = if cfg!(target_arch = "x86_64") { 97 } else { 163 };
const SYS_SETRLIMIT: i64 = if cfg!(target_arch = "x86_64") { 160 } else { 164 };
const SYS_MEMFD_CREATE: i64 = if cfg!(target_arch = "x86_64") { 319 } else { 279 };

unsafe extern "C" {
    fn signal(signal: i32, handler: extern "C" fn(i32)) -> usize;
    fn siginterrupt(signal: i32, interrupts: i32) -> i32;
    fn alarm(seconds: u32) -> u32;
    fn syscall(number: i64, ...) -> i64;
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success());
}

/// The observer wraps a handler without `SA_RESTART`, and must then fail the call itself.
fn interrupt_a_read() {
    extern "C" fn ignore(_: i32) {}
    let (mut reader, _writer) = std::io::pipe().unwrap();
    // SAFETY: the handler does nothing.
    unsafe {
        signal(SIGALRM, ignore);
        siginterrupt(SIGALRM, 1);
        alarm(1);
    }
    assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::Interrupted);
}

/// By calls that look like x86-64's older forms, but that aarch64 has too.
fn set_a_limit() {
    let mut limit = [0_u64; 2];
    for call in [SYS_GETRLIMIT, SYS_SETRLIMIT] {
        // SAFETY: `limit` is a `struct rlimit`.
        assert_eq!(unsafe { syscall(call, RLIMIT_CORE, &raw mut limit) }, 0);
    }
}

fn main() {
    let out = env::var("OUT_DIR").unwrap();
    let (object, archive) = (format!("{out}/number.o"), format!("{out}/libnumber.a"));
    run(Command::new("cc").args(["-c", "number.c", "-o", &object]));
    run(Command::new("ar").args(["crD", &archive, &object]));
    println!("cargo::rustc-link-search={out}\ncargo::rustc-link-lib=static=number");
    interrupt_a_read();
    set_a_limit();

    let file = fs::read_to_string("for-script").unwrap();
    let variable = match fs::read_to_string("act").unwrap().trim() {
        "scans" => env::vars().find(|(name, _)| name == "FOR_SCRIPT").map(|(_, value)| value),
        "dates" => Some((SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86400).to_string()),
        "is refused" => {
            // SAFETY: the name is a C string.
            unsafe { syscall(SYS_MEMFD_CREATE, c"file".as_ptr(), 0_i64) };
            None
        }
        _ => env::var("FOR_SCRIPT").ok(),
    };
    let variable = variable.unwrap_or("unset".into());
    println!("cargo::rustc-env=FROM_SCRIPT={} {variable}", file.trim());
}
