//! `shippy` as its users run it, alone and with a box.

mod editing;
mod faults;
mod kinds;
mod local_store;
mod privacy;
mod settings;
mod sharing;
