//! `shippy` as its users run it, alone and with a box.

mod ahead;
mod dishonest_box;
mod distributions;
mod doctor;
mod editing;
mod exec;
mod explain;
mod faults;
mod ignored;
mod kinds;
mod local_store;
mod locks;
mod priming;
mod privacy;
mod relay;
mod roots;
mod settings;
mod setup;
mod sharing;
mod status;
mod tls;
mod tokens;
mod transfers;
mod verify;
mod withdrawal;
