//! What the programs say to one another: a module for each socket, and for each group of HTTP routes.

pub mod about;
pub mod broker;
pub mod control;
pub mod http;
pub mod overflow;
pub mod principal;
pub mod records;
pub mod sandbox;
pub mod sign_in;
pub mod status;
pub mod store;
pub mod store_admin;
pub mod work;
