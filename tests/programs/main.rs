//! Black-box tests of the real programs.

mod control;
mod harness;
mod sandbox;
mod store;
mod supervision;
