//! Signals, pipes and nested builds behave as under cargo.
