//! In the client and in the store, a module imports only from the layers below its own.

use std::fs;
use std::path::Path;

/// The highest first. Modules in one layer do not import each other.
type Layers = &'static [&'static [&'static str]];

const CLIENT: Layers = &[
    &["roles"],
    &["verbs"],
    &["explain", "prefetch", "prime"],
    &["cache"],
    &["remote"],
    &["report", "session"],
    &["relay", "repository", "settings"],
    &["cargo", "git", "local", "shares", "token"],
    &["config_file", "history"],
    &["process"],
    &["logging", "signals"],
    &["output"],
];

const STORE: Layers = &[
    &["api", "profile"],
    &["verify"],
    &["runners"],
    &["schedule"],
    &["catalog"],
    &["audit", "blobs"],
    &["error", "sync"],
];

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

/// The top-level modules that the source in or below `path` names. It is `depth` modules below the crate's root.
fn imports_in(path: &Path, depth: usize) -> Vec<String> {
    if let Ok(entries) = path.read_dir() {
        let paths = entries.map(|entry| entry.unwrap().path());
        return paths
            .flat_map(|it| imports_in(&it, depth + usize::from(!it.ends_with("mod.rs"))))
            .collect();
    }
    let source = fs::read_to_string(path).unwrap();
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let source = source.replace(&"super::".repeat(depth), "crate::");
    source.split("crate::").skip(1).flat_map(first_names).map(String::from).collect()
}

fn assert_layered(source: &str, layers: Layers) {
    let layer_of = |module: &str| {
        let layer = layers.iter().position(|layer| layer.contains(&module));
        layer.unwrap_or_else(|| panic!("{module:?} is in no layer of {source}"))
    };
    let mut checked = 0;
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(source).read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        for imported in imports_in(&path, 1).iter().filter(|it| module != "lib" && *it != module) {
            assert!(
                layer_of(imported) > layer_of(module),
                "{module} imports {imported}, which is not below it"
            );
            checked += 1;
        }
    }
    assert!(checked > 50, "only {checked} imports were found");
}

#[test]
fn the_clients_imports_point_only_downward() {
    assert_layered("clients/shippy/src", CLIENT);
}

#[test]
fn the_stores_imports_point_only_downward() {
    assert_layered("daemons/store/src", STORE);
}
