//! The ways in for a build: the agent that a user starts, and the wrapper that cargo starts.

pub mod agent;
mod project;
pub mod runner;
pub mod rustdoc;
mod unit;
pub mod wrapper;
