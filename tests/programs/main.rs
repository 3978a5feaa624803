//! Black-box tests of the real programs.

mod harness;
mod sandbox;
mod store;
