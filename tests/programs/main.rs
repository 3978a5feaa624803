//! Black-box tests of the real programs.

mod client;
mod control;
mod faithful;
mod harness;
mod manual;
mod sandbox;
mod store;
mod supervision;
