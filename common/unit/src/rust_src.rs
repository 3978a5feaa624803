//! Where a toolchain has its optional `rust-src` component, which is the standard library's source.

use crate::{Place, Root};

pub const COMPONENT: &str = "lib/rustlib/src";
pub const SOURCE: &str = "lib/rustlib/src/rust";
/// rustc takes the source for installed if this exists.
pub const MARKER: &str = "lib/rustlib/src/rust/library/std/src/lib.rs";

/// Whether rustc looks at this place only to learn whether the source is installed.
pub fn shows_if_installed(place: &Place) -> bool {
    place.root == Root::Toolchain && [SOURCE, MARKER].contains(&place.path.as_str())
}
