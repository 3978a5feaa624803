//! Black-box tests of the real programs.

mod client;
mod control;
mod documentation;
mod faithful;
mod fleet;
mod harness;
mod layers;
mod manual;
mod neighbours;
mod operating;
mod profiles;
mod sandbox;
mod store;
mod supervision;
mod team;
mod test_runs;
