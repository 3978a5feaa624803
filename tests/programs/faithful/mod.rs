//! Ways in which build caches go wrong. Plain cargo is the oracle: each case changes a workspace and
//! compares, and no expected value is written down.

mod compilers;
mod differential;
mod macros;
mod paths;
mod scripts;
