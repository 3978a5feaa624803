//! Source that uses its own path, as to find a file beside it. Such a unit needs the real one.
//!
//! `file!()` and `__FILE__` nearly always make the location in a message, and then the line's number
//! stands next to them. One that stands alone is taken for a path.

use std::io::Read as _;
use std::path::{Path, PathBuf};

use memchr::memmem;
use shippy_unit::{Recipe, Root, Rooted};
use walkdir::{DirEntry, WalkDir};

use crate::memo::open_regular;
use crate::{Execution, Layout, Remap};

/// How far from a file's name the line's number stands in a location, in bytes.
const MAX_DISTANCE: usize = 200;
/// No larger file is written by hand.
const MAX_SOURCE_BYTES: u64 = 4 << 20;
const C_EXTENSIONS: &[&str] = &["c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inc"];

fn text_of(file: &Path) -> Vec<u8> {
    let mut text = Vec::new();
    let _ = open_regular(file).map(|(it, _)| it.take(MAX_SOURCE_BYTES).read_to_end(&mut text));
    text
}

/// Where `name` stands outside a comment, with no `line` near it.
fn lone_uses<'a>(text: &'a [u8], name: &'a str, line: &'a str) -> impl Iterator<Item = usize> + 'a {
    memmem::find_iter(text, name.as_bytes()).filter(move |&at| {
        let near = &text[at.saturating_sub(MAX_DISTANCE)..text.len().min(at + MAX_DISTANCE)];
        let before = text[at.saturating_sub(MAX_DISTANCE)..at].rsplit(|byte| *byte == b'\n').next();
        let before = before.unwrap_or_default().trim_ascii_start();
        !before.last().is_some_and(|it| it.is_ascii_alphanumeric() || *it == b'_')
            && !["//", "/*", "* "].iter().any(|comment| before.starts_with(comment.as_bytes()))
            && memmem::find(near, line.as_bytes()).is_none()
    })
}

/// Whether this Rust source may use its own path. Only expanding it shows whether that code is compiled.
pub fn may_use_its_path(file: &Path) -> bool {
    lone_uses(&text_of(file), "file!", "line!").next().is_some()
}

/// The files with these extensions in a package's folder, apart from its tests and any build's outputs.
fn sources_in(folder: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let is_left_out = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        name.starts_with('.')
            || matches!(&*name, "benches" | "examples" | "test" | "tests")
            || entry.file_type().is_dir() && entry.path().join("CACHEDIR.TAG").exists()
    };
    let is_wanted = |path: &PathBuf| {
        path.extension().is_some_and(|found| extensions.iter().any(|it| found == *it))
    };
    let entries =
        WalkDir::new(folder).into_iter().filter_entry(|it| it.depth() == 0 || !is_left_out(it));
    entries.flatten().map(DirEntry::into_path).filter(is_wanted).collect()
}

/// Whether the C code of a script's package can do with a stable `__FILE__`. Only a dependency's may have one.
pub fn c_can_take_a_stable_name(recipe: &Recipe, layout: &Layout) -> bool {
    let is_a_dependency = recipe.directory.root != Root::Source || recipe.source_name.is_some();
    let uses_its_path =
        |file: &PathBuf| lone_uses(&text_of(file), "__FILE__", "LINE").next().is_some();
    let package = layout.path(&recipe.directory).filter(|_| recipe.arguments().is_none());
    is_a_dependency
        && package.is_some_and(|it| !sources_in(&it, C_EXTENSIONS).iter().any(uses_its_path))
}

impl Execution<'_> {
    /// Whether the crate, as it is compiled, takes a path from `file!()` that remapping would change.
    pub(crate) fn needs_its_real_path(&self, remap: &Remap) -> bool {
        let (recipe, layout) = (self.recipe, self.here.layout);
        let Some(arguments) = recipe.arguments().filter(|_| Remap::applies_to(recipe)) else {
            return false;
        };
        // A workspace's own sources are named by relative paths, which stay as they are.
        let source = arguments.source().ok().and_then(Rooted::place_in).and_then(|it| it.parent());
        let generated = recipe.variables.get("OUT_DIR").and_then(Rooted::place);
        let folders = source.iter().chain(&generated).filter_map(|place| layout.path(place));
        let names = folders.flat_map(|it| sources_in(&it, &["rs"])).filter_map(|file| {
            let text = text_of(&file);
            let last = lone_uses(&text, "file!", "line!").last()?;
            let place = layout.place(&file)?;
            // In a macro, `file!()` names the file that uses the macro.
            Some(match memmem::find(&text[..last], b"macro_rules!") {
                Some(_) => format!("\"{}/", remap.shown(place.root)),
                None => format!("\"{}/{}", remap.shown(place.root), place.path),
            })
        });
        let names = Vec::from_iter(names);
        !names.is_empty() && self.expands_to_any(self.expanding_command(remap.for_rustc()), &names)
    }
}
