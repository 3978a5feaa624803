//! `shippy` as its users run it, alone and with a box.

mod ahead;
mod damaged_box;
mod dishonest_box;
mod distributions;
mod doctor;
mod editing;
mod exec;
mod explain;
mod faults;
mod kinds;
mod local_store;
mod priming;
mod privacy;
mod refill;
mod relay;
mod settings;
mod setup;
mod sharing;
mod status;
mod tls;
mod transfers;
mod verify;
mod withdrawal;
