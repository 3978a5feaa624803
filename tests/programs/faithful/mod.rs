//! Ways in which build caches go wrong. Plain cargo is the oracle: each case changes a workspace and
//! compares, and no expected value is written down.

mod circumstances;
mod compilers;
mod differential;
mod environment;
mod macros;
mod paths;
mod sandbox;
mod scripts;
mod second_runs;
mod trouble;
