//! Checks that each module imports only from the layers below its own.

use std::fs;
use std::path::Path;

/// The highest first. Modules in one layer do not import each other.
const LAYERS: &[&[&str]] = &[
    &["roles"],
    &["verbs"],
    &["explain", "prefetch", "prime"],
    &["cache"],
    &["remote"],
    &["report", "session"],
    &["relay", "repository", "settings"],
    &["cargo", "git", "local", "token"],
    &["config_file", "history"],
    &["process"],
    &["logging", "signals"],
    &["output"],
];

fn layer_of(module: &str) -> usize {
    let layer = LAYERS.iter().position(|layer| layer.contains(&module));
    layer.unwrap_or_else(|| panic!("{module:?} is in no layer"))
}

/// The first name of each path in `a::b` or `{a::b, c::{d, e}}`.
fn first_names(paths: &str) -> Vec<&str> {
    let name = |at: usize| {
        paths[at..].trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next()
    };
    if !paths.starts_with('{') {
        return Vec::from_iter(name(0));
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, character) in paths.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => names.extend(name(at + 1).filter(|it| !it.is_empty())),
            _ => {}
        }
    }
    names
}

/// `path` is `depth` modules below the crate's root, within the top-level `module`.
fn check(module: &str, path: &Path, depth: usize) {
    if let Ok(entries) = path.read_dir() {
        for path in entries.map(|entry| entry.unwrap().path()) {
            check(module, &path, depth + usize::from(!path.ends_with("mod.rs")));
        }
        return;
    }
    let source = fs::read_to_string(path).unwrap();
    let source = source.split("#[cfg(test)]\nmod tests").next().unwrap();
    let (own, source) = (layer_of(module), source.replace(&"super::".repeat(depth), "crate::"));
    for imported in source.split("crate::").skip(1).flat_map(first_names) {
        let is_allowed = imported == module || layer_of(imported) > own;
        assert!(is_allowed, "{} imports {imported}, which is not below it", path.display());
    }
}

#[test]
fn imports_point_only_downward() {
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if !["lib", "layers"].contains(&module) {
            check(module, &path, 1);
        }
    }
}
