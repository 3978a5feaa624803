//! The `shippy-harness` crate, and one constant that cargo gives only to this package's tests.

pub use shippy_harness::*;

pub mod checkout {
    pub use shippy_harness::checkout::*;

    pub const SHIPPY: &str = env!("CARGO_BIN_EXE_shippy");
}
