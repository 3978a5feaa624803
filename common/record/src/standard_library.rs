//! The standard library's source, which a toolchain has only with its `rust-src` component.
//!
//! rustc looks for it as it starts. If it is there, rustc names the library's files by their real paths and
//! quotes them in messages. Remapping takes away the first difference, and each quoted file is keyed.

use std::fs;
use std::path::Path;

use memchr::memmem;
use shippy_inputs::Layout;
use shippy_unit::{Root, rust_src::SOURCE};

/// The start of the name that the library was built with. The compiler's commit follows.
const BUILT_AT: &str = "/rustc/";
const COMMIT_DIGITS: usize = 40;

/// Whether this is one of the library's files, by either name.
pub fn is_source_file(path: &Path, layout: &Layout) -> bool {
    let in_toolchain = layout.real(Root::Toolchain).and_then(|it| path.strip_prefix(it).ok());
    path.starts_with(BUILT_AT) || in_toolchain.is_some_and(|it| it.starts_with(SOURCE))
}

/// The source's real path, and its name in the library's own metadata. `None` if the source is behind a
/// link, which rustc would follow, or if the library was built otherwise than the official ones.
pub fn mapping(toolchain: &Path) -> Option<(String, String)> {
    let source = toolchain.join(SOURCE);
    (!source.is_symlink()).then_some(())?;
    let platforms = toolchain.join("lib/rustlib").read_dir().ok()?.flatten();
    let mut libraries =
        platforms.filter_map(|it| it.path().join("lib").read_dir().ok()).flatten().flatten();
    let name = libraries.find_map(|library| {
        // Every platform has this crate, and it is tiny.
        library.file_name().to_str()?.starts_with("librustc_std_workspace_core-").then_some(())?;
        let bytes = fs::read(library.path()).ok()?;
        let start = memmem::find(&bytes, BUILT_AT.as_bytes())?;
        let name =
            str::from_utf8(bytes.get(start..start + BUILT_AT.len() + COMMIT_DIGITS)?).ok()?;
        name.bytes().skip(BUILT_AT.len()).all(|it| it.is_ascii_hexdigit()).then(|| name.to_owned())
    })?;
    Some((source.into_os_string().into_string().ok()?, name))
}
