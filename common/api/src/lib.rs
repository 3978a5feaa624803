//! The messages of the box's HTTP interface: a module for each group of routes. Types only, with no I/O.

pub mod about;
pub mod http;
pub mod sign_in;
mod token;
pub mod work;

pub use token::Token;
