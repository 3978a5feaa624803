//! The messages on the box's local sockets: a module for each socket. Types only, with no I/O.

pub mod broker;
pub mod control;
pub mod directory;
pub mod overflow;
pub mod principal;
pub mod records;
pub mod sandbox;
pub mod signin;
pub mod status;
pub mod store;
pub mod store_admin;
