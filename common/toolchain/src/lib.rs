//! The box's toolchains: copies of sysroots, each in a folder named by the BLAKE3 digest of its
//! `bin/rustc`.
//!
//! `shippy-box` installs the first with [`install`]. Later ones are read by an administrator's
//! `shippyctl`, which can open what the store cannot, and written by the store: see [`send`] and
//! [`receive`]. Every function here blocks.

#![forbid(unsafe_code)]

mod installed;
mod inventory;
mod sysroot;
mod transfer;

pub use installed::{has_sources, install, install_copy, list, remove, remove_leftovers};
pub use inventory::{Contents, Inventory};
pub use sysroot::{Sysroot, architecture};
pub use transfer::{receive, send};

/// The folders of a sysroot that a run can need.
const SYSROOT_FOLDERS: [&str; 3] = ["bin", "lib", "libexec"];

const COMPILER: &str = "bin/rustc";
