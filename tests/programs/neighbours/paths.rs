//! A path that anything uses leads to the real file.
