//! Source that uses its own path, as to find a file beside it. Such a unit needs the real one.
//!
//! `file!()` and `__FILE__` nearly always make the location in a message, and then the line's number
//! stands next to them. One that stands alone is taken for a path.

use std::collections::BTreeSet;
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

/// The files with these extensions in a package's folder, apart from other packages and any build's outputs.
/// A package's tests, examples and benchmarks count only for the unit whose `source` is among them.
fn sources_in(folder: &Path, source: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let is_left_out = |entry: &DirEntry| {
        let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
        let is_a_target = matches!(&*name, "benches" | "examples" | "test" | "tests")
            && (entry.depth() == 1 || extensions == C_EXTENSIONS);
        entry.file_type().is_dir()
            && !source.starts_with(path)
            && (is_a_target
                || name.starts_with('.')
                || name == "node_modules"
                || ["CACHEDIR.TAG", "Cargo.toml"].iter().any(|sign| path.join(sign).exists()))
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
        && package.is_some_and(|it| !sources_in(&it, &it, C_EXTENSIONS).iter().any(uses_its_path))
}

impl Execution<'_> {
    /// Whether the crate, as it is compiled, takes a path from `file!()` that remapping would change.
    pub(crate) fn needs_its_real_path(&self, remap: &Remap) -> bool {
        let (recipe, layout) = (self.recipe, self.here.layout);
        let Some(arguments) = recipe.arguments().filter(|_| Remap::applies_to(recipe)) else {
            return false;
        };
        let source = layout.expand(&Rooted(arguments.source().unwrap_or_default().into()));
        let source = layout.path(&recipe.directory).unwrap_or_default().join(source);
        let folders = ["CARGO_MANIFEST_DIR", "OUT_DIR"].into_iter();
        let folders = folders.filter_map(|name| layout.path(&recipe.variables.get(name)?.place()?));
        // How the stable names that are sought end.
        let endings = folders.flat_map(|it| sources_in(&it, &source, &["rs"])).filter_map(|file| {
            let text = text_of(&file);
            let last = lone_uses(&text, "file!", "line!").last()?;
            // In a macro, `file!()` names the file that uses the macro.
            match memmem::find(&text[..last], b"macro_rules!") {
                Some(_) => Some(".rs".into()),
                None => Some(format!("/{}", file.file_name()?.to_str()?)),
            }
        });
        let (endings, starts) = (BTreeSet::from_iter(endings), remap.stable_names());
        let has_a_name = |source: &[u8]| {
            let found = starts.iter().flat_map(|it| memmem::find_iter(source, it.as_bytes()));
            let mut names = found.filter_map(|at| source[at..].split(|it| *it == b'"').next());
            names.any(|name| endings.iter().any(|it| memmem::find(name, it.as_bytes()).is_some()))
        };
        !endings.is_empty()
            && self.expands_to(self.expanding_command(remap.for_rustc()), &has_a_name)
    }
}
