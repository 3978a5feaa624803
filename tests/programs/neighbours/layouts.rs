//! Newer cargo's build directory, and others that are not the usual one.
