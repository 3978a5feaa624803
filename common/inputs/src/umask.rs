//! Reading a process's umask.

use std::{fs, io, path::Path};

use shippy_unit::Mode;

/// Reads a umask from the process's directory in `/proc`, since umask(2) cannot read without changing it.
pub fn umask_of(process: &Path) -> io::Result<Mode> {
    let status = fs::read(process.join("status"))?;
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    let bits = digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok());
    bits.map(Mode::of).ok_or_else(|| io::Error::other("the kernel does not show the umask"))
}

pub fn own_umask() -> io::Result<Mode> {
    umask_of("/proc/self".as_ref())
}
