//! Compares the outputs of two runs.

use std::collections::{BTreeSet, HashSet};

use shippy_unit::{Digest, Readings, RelativePath, Rooted, UnitKind, UnitResult};

/// The parts of a run that are compared.
#[derive(Default)]
pub struct Outcome {
    pub readings: Readings,
    pub result: UnitResult,
    pub probes: BTreeSet<RelativePath>,
    pub leftovers: BTreeSet<String>,
    /// The digest of the expanded source, in place of `result`, if only macros were run.
    pub expansion: Option<Digest>,
}

impl Outcome {
    /// Describes the first difference. Of a script's output, only the instructions to cargo are compared.
    /// A probe may differ, unless it would be kept and the run `may_scan_env`.
    pub(super) fn difference_from(
        &self,
        other: &Self,
        kind: UnitKind,
        may_scan_env: bool,
    ) -> Option<String> {
        let (one, two) = (&self.result, &other.result);
        let is_leftover = |path: &&RelativePath| {
            let runs = [self, other].into_iter().filter(|it| it.result.files.contains_key(*path));
            runs.clone().all(|it| it.probes.contains(*path)) && !(may_scan_env && runs.count() == 2)
        };
        let file = one.differing_files(two).find(|path| !is_leftover(path));
        let differs = |part: bool, name: &str| part.then(|| name.to_owned());
        differs(self.expansion != other.expansion, "what its macros gave")
            .or(file.map(|path| format!("{:?}", path.as_str())))
            .or(match kind {
                UnitKind::Script => differs(one.folders != two.folders, "its folders")
                    .or(differs(instructions(one) != instructions(two), "its instructions")),
                UnitKind::Compile | UnitKind::Test | UnitKind::Doc | UnitKind::Site => {
                    let [one, two] = [one, two].map(with_sorted_dep_info);
                    one.differing_parts(&two).next().map(String::from)
                }
            })
    }

    /// A script's `first` result without the files that differ in this run. `None` if it gave other
    /// instructions, or other names apart from its probes'.
    pub(super) fn common_part_of(&self, first: &UnitResult) -> Option<UnitResult> {
        let own = &self.result;
        let has_same_names = own.folders == first.folders
            && own.files.len() == first.files.len()
            && own.files.keys().all(|it| first.files.contains_key(it) || self.probes.contains(it));
        let mut common = first.clone();
        common.files.retain(|path, blob| own.files.get(path) == Some(blob));
        (has_same_names && instructions(own) == instructions(first)).then_some(common)
    }
}

fn instructions(result: &UnitResult) -> Vec<&str> {
    let instructions = result.stdout.0.lines().filter(|it| is_instruction(it));
    // The order of `rerun-if-*` lines does not matter to cargo, and often follows readdir.
    let (watched, others): (Vec<_>, _) = instructions.partition(|it| it.contains(":rerun-if-"));
    others.into_iter().chain(BTreeSet::from_iter(watched)).collect()
}

/// The order in which dep-info names files means nothing to cargo.
fn with_sorted_dep_info(result: &UnitResult) -> UnitResult {
    let sorted = |text: &Rooted| {
        let (notes, rules): (Vec<_>, Vec<_>) = text.0.lines().partition(|it| it.starts_with('#'));
        let words = rules.into_iter().flat_map(str::split_whitespace).chain(notes);
        Rooted(Vec::from_iter(BTreeSet::from_iter(words)).join("\n"))
    };
    UnitResult { dep_info: result.dep_info.as_ref().map(sorted), ..result.clone() }
}

fn is_instruction(line: &str) -> bool {
    line.trim_start().starts_with("cargo:")
}

/// Removes from a script's result what the other run did not also produce: probe files with random names, and
/// log lines, which may contain a time or a variable that the key does not cover.
pub fn keep_shared(result: &mut UnitResult, other: &UnitResult) {
    crate::cmake::keep_shared_rules(result, other);
    let gone = result.files.extract_if(.., |path, _| !other.files.contains_key(path));
    for (path, _) in gone {
        result.modes.iter_mut().for_each(|rule| _ = rule.outputs.remove(&path));
    }
    for (text, other) in [(&mut result.stdout, &other.stdout), (&mut result.stderr, &other.stderr)]
    {
        let known: HashSet<_> = other.0.lines().collect();
        let is_known = |line: &&str| line.lines().all(|line| known.contains(line));
        text.0 = text.0.split_inclusive('\n').filter(is_known).collect();
    }
}
