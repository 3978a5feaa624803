pub mod broker;
pub mod principal;
pub mod store_admin;
