//! Black-box tests of the real programs.

mod client;
mod control;
mod faithful;
mod harness;
mod sandbox;
mod store;
mod supervision;
