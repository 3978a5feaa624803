//! Checkouts that need not exist.

use shippy_inputs::Layout;
use shippy_unit::Root;

/// A checkout at `top`, with its target directory inside.
pub fn at(top: &str) -> Layout {
    Layout::new([(Root::Source, top.into()), (Root::Target, format!("{top}/target").into())])
        .unwrap()
}
