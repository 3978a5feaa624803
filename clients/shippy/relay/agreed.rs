//! What the relay and shippy must agree on.

/// Holds the abstract name of the agent's socket.
pub const VARIABLE: &str = "SHIPPY_AGENT";
/// The endings of the relay's path and of shippy's. Being equally long, one can overwrite the other.
pub const RELAY: &str = "fast/shippy";
pub const FULL: &str = "full/shippy";

/// The relay's request, and the two replies after which it exits. On any other it becomes shippy.
pub const REQUEST: &str = r#"{"type":"relay"}"#;
pub const SERVED: &str = r#"{"type":"served"}"#;
pub const FAILED: &str = r#"{"type":"failed"}"#;
