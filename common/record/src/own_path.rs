//! Detects source that uses its own path, such as to find a neighbouring file, and so must not be remapped.
//!
//! `file!()` and `__FILE__` nearly always form the location in a message, and then a line number is close by.
//! One without a line number is assumed to be used as a path.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memchr::memmem;
use shippy_inputs::{BuildContext, FileView};
use shippy_observe::Access;
use shippy_system::elf;
use shippy_unit::{Digest, Recipe, Root, Rooted};
use walkdir::{DirEntry, WalkDir};

use crate::{Execution, Remap};

/// The greatest distance in bytes between the file and line macros of one location.
const MAX_DISTANCE: usize = 200;
/// Larger files are assumed to be generated.
const MAX_SOURCE_BYTES: u64 = 4 << 20;
/// Bounds the memory for the names in one crate.
const MAX_NAMES: usize = 20_000;
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const C_EXTENSIONS: &[&str] = &["c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inc"];

/// The offsets where the macro `name` is used outside a comment, with no `line` macro nearby.
fn path_uses<'a>(text: &'a [u8], name: &'a str, line: &'a str) -> impl Iterator<Item = usize> + 'a {
    memmem::find_iter(text, name.as_bytes()).filter(move |&at| {
        let near = &text[at.saturating_sub(MAX_DISTANCE)..text.len().min(at + MAX_DISTANCE)];
        let before = text[at.saturating_sub(MAX_DISTANCE)..at].rsplit(|byte| *byte == b'\n').next();
        let before = before.unwrap_or_default().trim_ascii_start();
        let after = text[at + name.len()..].trim_ascii_start().first();
        (!name.ends_with('!') || matches!(after, Some(b'(' | b'[' | b'{')))
            && !before.last().is_some_and(|it| it.is_ascii_alphanumeric() || *it == b'_')
            && !["//", "/*", "* "].iter().any(|comment| before.starts_with(comment.as_bytes()))
            && memmem::find(near, line.as_bytes()).is_none()
    })
}

fn is_compiled(file: &Path) -> bool {
    file.extension()
        .is_some_and(|found| ["a", "o", "rlib", "rmeta", "so"].iter().any(|it| found == *it))
}

/// Whether this Rust source may use its own path. Only expanding it shows whether that code is compiled.
pub fn may_use_own_path(file: &Path, files: &dyn FileView) -> bool {
    !is_compiled(file)
        && path_uses(&files.read_start(file, MAX_SOURCE_BYTES), "file!", "line!").next().is_some()
}

/// Whether `__FILE__` may be remapped in the C code of a script's package. Only a dependency's may be.
pub fn can_remap_c_macros(recipe: &Recipe, context: BuildContext) -> bool {
    let is_a_dependency = recipe.directory.root != Root::Source || recipe.source_name.is_some();
    let package = context.layout.path(&recipe.directory);
    let Some(package) = package.filter(|_| is_a_dependency && !recipe.policy().runs_compiler)
    else {
        return false;
    };
    // No script compiles these. `CACHEDIR.TAG` marks a target directory.
    let is_left_out = |entry: &DirEntry| {
        matches!(entry.file_name().to_str(), Some(".git" | "examples" | "test" | "tests"))
            || entry.file_type().is_dir() && entry.path().join("CACHEDIR.TAG").exists()
    };
    let entries = WalkDir::new(package).min_depth(1).follow_links(true).into_iter();
    !entries.filter_entry(|it| !is_left_out(it)).flatten().any(|file| {
        file.path().extension().is_some_and(|found| C_EXTENSIONS.iter().any(|it| found == *it))
            && path_uses(
                &context.files.read_start(file.path(), MAX_SOURCE_BYTES),
                "__FILE__",
                "LINE",
            )
            .next()
            .is_some()
    })
}

/// Watches a compilation up to its dep-info, before any output, to see if it must restart with real paths.
pub struct PathUse<'a> {
    execution: &'a Execution<'a>,
    remap: &'a Remap<'a>,
    /// The prefixes of the stable names.
    prefixes: Vec<String>,
    dep_info: Option<PathBuf>,
    /// The stable names in the expanded source, computed on demand. The inner `None` means expansion failed.
    expanded: OnceCell<Option<BTreeSet<Vec<u8>>>>,
    differs: OnceCell<bool>,
    pub is_found: bool,
}

impl<'a> PathUse<'a> {
    pub fn new(execution: &'a Execution<'a>, remap: &'a Remap<'a>) -> Self {
        let (outputs, prefixes) = (execution.recipe.outputs(), remap.stable_names());
        let dep_info = execution.here.layout.path(&outputs.folder).zip(outputs.dep_info());
        let dep_info =
            dep_info.map(|(folder, name)| folder.join(name)).filter(|_| !prefixes.is_empty());
        Self {
            execution,
            remap,
            prefixes,
            dep_info,
            expanded: OnceCell::new(),
            differs: OnceCell::new(),
            is_found: false,
        }
    }

    /// `path` is the call's argument, unresolved.
    pub fn on_access(&mut self, path: &Path, access: Access) {
        let Some(dep_info) = self.dep_info.as_ref().filter(|_| !self.is_found) else { return };
        if access == Access::Write && path.file_name() == dep_info.file_name() {
            self.dep_info = None;
            return;
        }
        let has_extension = |wanted: &str| path.extension().is_some_and(|it| it == wanted);
        // rustc remaps a path as it is written, even if `..` then leaves its root.
        let layout = self.execution.here.layout;
        let is_in_build =
            || layout.place(&layout.split_at_root(path).0).is_some_and(|it| it.root.is_supplied());
        self.is_found = match access {
            // A macro is using a stable name as a path.
            _ if self
                .prefixes
                .iter()
                .any(|it| path.as_os_str().as_bytes().starts_with(it.as_bytes())) =>
            {
                true
            }
            Access::Read if has_extension("rs") || !is_compiled(path) && is_in_build() => {
                self.compiles_path_use_in(path)
            }
            // The loader also tries the target directory for each of rustc's own libraries.
            Access::Load if has_extension("so") && is_in_build() => {
                self.execution.here.files.is_file(path)
                    && self.has_remapped_source()
                    && elf::calls_span_file(path)
                        .unwrap_or_else(|| self.remapping_changes_expansion())
            }
            _ => false,
        };
    }

    /// Whether the compilation is past the point where it could be restarted.
    pub fn is_decided(&self) -> bool {
        self.dep_info.is_none()
    }

    /// Whether any source gets a stable name. A workspace's are relative and do not, unless generated.
    fn has_remapped_source(&self) -> bool {
        let (recipe, arguments) = (self.execution.recipe, self.execution.recipe.arguments());
        recipe.variables.contains_key("OUT_DIR")
            || arguments
                .is_some_and(|it| it.source().is_ok_and(|it| Rooted::place_in(it).is_some()))
    }

    /// Whether remapping changes the expansion in more than the paths themselves. True in case of doubt.
    fn remapping_changes_expansion(&self) -> bool {
        let expanded = |remapping| {
            let (compiler, mut source) = (self.execution.expanding_command(remapping), Vec::new());
            let succeeded = self.execution.search_expansion(compiler, &mut |_, piece| {
                source.extend(piece.iter().take(MAX_EXPANDED_BYTES - source.len()));
            });
            let source = String::from_utf8(source).ok();
            let mut source = source.filter(|it| succeeded && it.len() < MAX_EXPANDED_BYTES)?;
            self.remap.undo(&mut source);
            // The printer breaks lines by their length, and ends a list that it has broken with a comma.
            source.retain(|it| !it.is_whitespace() && it != ',');
            Some(Digest::of_bytes(source.as_bytes()))
        };
        *self.differs.get_or_init(|| {
            expanded(self.remap.for_rustc())
                .is_none_or(|stable| expanded(Vec::new()) != Some(stable))
        })
    }

    fn compiles_path_use_in(&self, file: &Path) -> bool {
        let text = self.execution.here.files.read_start(file, MAX_SOURCE_BYTES);
        path_uses(&text, "file!", "line!").last().is_some_and(|last| {
            // In a macro, `file!()` names the file that uses the macro.
            let is_in_macro = memmem::find(&text[..last], b"macro_rules!").is_some();
            let name = file.file_name().filter(|_| !is_in_macro).unwrap_or_default();
            self.expansion_has_name(&[b"/", name.as_bytes()].concat())
        })
    }

    fn expansion_has_name(&self, part: &[u8]) -> bool {
        let names = self.expanded.get_or_init(|| {
            let (compiler, mut names) =
                (self.execution.expanding_command(self.remap.for_rustc()), BTreeSet::new());
            let succeeded = self.execution.search_expansion(compiler, &mut |source, _| {
                let found =
                    self.prefixes.iter().flat_map(|it| memmem::find_iter(source, it.as_bytes()));
                let found =
                    found.filter_map(|at| source[at..].split(|it| b"\"\n".contains(it)).next());
                names.extend(found.take(MAX_NAMES.saturating_sub(names.len())).map(Vec::from));
            });
            Some(names).filter(|names| succeeded && names.len() < MAX_NAMES)
        });
        names.as_ref().is_none_or(|names| names.iter().any(|it| memmem::find(it, part).is_some()))
    }
}
