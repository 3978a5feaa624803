pub mod broker;
pub mod http;
pub mod principal;
pub mod sandbox;
pub mod store;
pub mod store_admin;
