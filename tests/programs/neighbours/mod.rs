//! Tools, signals and other checkouts cannot tell shippy from cargo.

mod configuration;
mod files;
mod layouts;
mod observing;
mod paths;
mod processes;
