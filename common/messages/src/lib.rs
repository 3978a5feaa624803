pub mod broker;
pub mod control;
pub mod http;
pub mod principal;
pub mod sandbox;
pub mod sign_in;
pub mod store;
pub mod store_admin;
