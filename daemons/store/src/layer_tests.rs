//! Checks the order of the layers, by the paths that each source file names.

use std::path::Path;

/// A module may name itself, and those in later rows.
const LAYERS: &[&[&str]] = &[
    &["api"],
    &["verify"],
    &["runners"],
    &["schedule"],
    &["catalog"],
    &["audit", "blobs"],
    &["error", "sync"],
];

fn rank(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

/// The first name of the path that `text` begins with, or of each path in a group in braces.
fn first_names(text: &str) -> Vec<&str> {
    fn name(path: &str) -> &str {
        path.trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap()
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, character) in text.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => names.push(name(&text[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    if names.is_empty() { vec![name(text)] } else { names }
}

#[test]
fn each_layer_imports_only_those_below_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = 0;
    for entry in walkdir::WalkDir::new(&source) {
        let path = entry.unwrap().into_path();
        let relative = path.strip_prefix(&source).unwrap().with_extension("");
        let modules = Vec::from_iter(relative.iter().filter(|it| *it != "mod"));
        let Some(own) = modules.first().and_then(|it| it.to_str()) else { continue };
        if path.is_dir() || ["lib", "layer_tests", "profile"].contains(&own) {
            continue;
        }
        let own_rank = rank(own).unwrap_or_else(|| panic!("{own} is in no layer"));
        let text = std::fs::read_to_string(&path).unwrap();
        let after = |root: &str| Vec::from_iter(text.split(root).skip(1).flat_map(first_names));
        // In an inline module, as many `super`s stop short of the crate's root, and name no layer.
        let mut names = after(&"super::".repeat(modules.len()));
        names.retain(|name| rank(name).is_some());
        for name in names.into_iter().chain(after("crate::")) {
            let is_below = rank(name).is_some_and(|rank| rank > own_rank);
            assert!(name == own || is_below, "{} imports {name}", path.display());
            imports += 1;
        }
    }
    assert!(imports > 50, "only {imports} imports were found");
}
