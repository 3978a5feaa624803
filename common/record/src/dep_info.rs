//! rustc's dep-info: make rules, in which a space is escaped, then `# env-dep:` lines, where it is not.

use shippy_inputs::{Layout, replace_path};
use shippy_unit::{Root, Rooted};

fn escaped(path: &str) -> String {
    path.replace(' ', "\\ ")
}

/// `None` if the text already contains a mark.
pub fn rooted_dep_info(layout: &Layout, text: &str) -> Option<Rooted> {
    let mut text = text.to_owned();
    for (spelling, _) in layout.spellings().iter().filter(|(spelling, _)| spelling.contains(' ')) {
        replace_path(&mut text, &escaped(spelling), spelling);
    }
    layout.rooted(&text)
}

/// The dep-info as rustc would have written it here.
pub fn real_dep_info(layout: &Layout, text: &Rooted) -> String {
    let given = |root: Root| layout.given(root).unwrap_or_default();
    let real = |line: &str| match line.starts_with('#') {
        true => Rooted(line.into()).expand(given),
        false => Rooted(line.into()).expand(|root| escaped(given(root))),
    };
    layout.with_traded_names(text).0.split_inclusive('\n').map(real).collect()
}

/// Adds a file to the first rule, which is the only one that cargo reads.
pub fn with_prerequisite(dep_info: &str, file: &std::path::Path) -> String {
    dep_info.replacen('\n', &format!(" {}\n", escaped(&file.to_string_lossy())), 1)
}

/// The files that a compilation named. Each has an empty rule of its own.
pub fn named_files(dep_info: &str) -> impl Iterator<Item = String> {
    let rules = dep_info.lines().filter(|line| !line.starts_with('#'));
    rules.filter_map(|line| Some(line.strip_suffix(':')?.replace("\\ ", " ")))
}

/// The variables that a compilation asked for by name, with the values that it got.
pub fn named_variables(dep_info: &str) -> impl Iterator<Item = (String, Option<String>)> {
    dep_info.lines().filter_map(|line| {
        let entry = line.strip_prefix("# env-dep:")?;
        let (name, value) =
            entry.split_once('=').map_or((entry, None), |(name, value)| (name, Some(value)));
        Some((unescaped(name), value.map(unescaped)))
    })
}

fn unescaped(text: &str) -> String {
    let pieces: Vec<_> =
        text.split("\\\\").map(|piece| piece.replace("\\n", "\n").replace("\\r", "\r")).collect();
    pieces.join("\\")
}
