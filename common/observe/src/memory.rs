//! Predicts whether the kernel will refuse a large allocation. A program may carry on after such a failure
//! with different output, and no preloaded library can see the result of the `mmap` inside `malloc`.

use std::io;

use rustix::process::{Resource, getrlimit};

use crate::process::Process;

/// Smaller requests are not checked. They fail only near a limit, where a run is not stored anyway.
pub const LARGE_REQUEST_BYTES: u32 = 64 << 20;

/// Whether a blocked `mmap` or `mremap` will succeed. It uses the observer's rlimits, which the run inherited
/// and can only have lowered itself.
pub fn has_room_for(process: Process, call: &libc::seccomp_data) -> io::Result<bool> {
    let [_, length, third, flags, ..] = call.args;
    let is_remap = libc::c_long::from(call.nr) == libc::SYS_mremap;
    let more = if is_remap { third.saturating_sub(length) } else { length };
    let is_data =
        is_remap || third as i32 & libc::PROT_WRITE != 0 && flags as i32 & libc::MAP_PRIVATE != 0;
    let fits = |resource, field| match getrlimit(resource).current {
        Some(limit) => io::Result::Ok(more.saturating_add(process.status(field)? << 10) <= limit),
        None => Ok(true),
    };
    let is_backed = || {
        let machine = rustix::system::sysinfo();
        !is_remap && flags as i32 & libc::MAP_NORESERVE != 0
            || more <= (machine.totalram + machine.totalswap) * u64::from(machine.mem_unit)
    };
    Ok(fits(Resource::As, "VmSize")?
        && (!is_data || is_backed() && fits(Resource::Data, "VmData")?))
}
