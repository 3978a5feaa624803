//! `shippy` as its users run it, alone and with a box.

mod ahead;
mod dishonest_box;
mod editing;
mod exec;
mod faults;
mod kinds;
mod local_store;
mod priming;
mod privacy;
mod relay;
mod settings;
mod sharing;
mod tls;
mod withdrawal;
