//! Cargo's configuration and arguments count as cargo reads them.
