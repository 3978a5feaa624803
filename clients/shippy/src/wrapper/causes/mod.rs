//! Why a unit missed: how it differs from its earlier runs.

mod guess;

use std::collections::{BTreeMap, BTreeSet};

use shippy_unit::{Digest, OutputArea, Place, Read, Readings, Recipe, Root, Value};

use super::{Work, basis::veiled};
use crate::history::Cause;
use crate::store::Basis;

/// A unit's own causes past this many are only counted.
const MOST_NAMED: usize = 8;

/// What the units that are built on this one call it.
pub fn id_of(recipe: &Recipe) -> Digest {
    let OutputArea { folder, stem } = recipe.outputs();
    let stem = stem.as_ref().filter(|_| recipe.compiled_script().is_none());
    Digest::of_value("maker", &(folder, stem))
}

/// The unit that made a file in the target directory.
fn maker_of(place: &Place) -> Option<Cause> {
    let name = place.path.name();
    let library = name.strip_prefix("lib").and_then(|rest| rest.split_once('.'));
    let stem =
        library.filter(|(_, ending)| matches!(*ending, "rlib" | "rmeta" | "so")).map(|it| it.0);
    let folder = match stem.is_some() || name == OutputArea::SCRIPT {
        true => place.parent()?,
        false => [place.clone()]
            .into_iter()
            .chain(place.ancestors())
            .filter(|it| it.path.name() == "out")
            .last()?,
    };
    let unhashed = |name: &str| name.rsplit_once('-').map_or(name, |it| it.0).to_owned();
    let name = match stem {
        Some(stem) => format!("the dependency {}", unhashed(stem)),
        None if name == OutputArea::SCRIPT => {
            format!("the build script of {}", unhashed(folder.path.name()))
        }
        None => {
            format!("what the build script of {} gives", unhashed(folder.parent()?.path.name()))
        }
    };
    Some(Cause::Dependency { id: Digest::of_value("maker", &(folder, stem)), name })
}

/// Causes, each once.
#[derive(Default)]
struct Found {
    own: Vec<String>,
    dependencies: BTreeMap<Digest, Cause>,
}

impl Found {
    fn add_maker(&mut self, place: &Place) -> bool {
        let cause = maker_of(place).filter(|_| place.root == Root::Target);
        let Some(cause @ Cause::Dependency { id, .. }) = cause else { return false };
        self.dependencies.insert(id, cause);
        true
    }

    fn len(&self) -> usize {
        self.own.len() + self.dependencies.len()
    }

    fn into_causes(mut self) -> Vec<Cause> {
        let mut seen = BTreeSet::new();
        self.own.retain(|text| seen.insert(text.clone()));
        let more = self.own.drain(self.own.len().min(MOST_NAMED)..).count();
        self.own.extend((more > 0).then(|| format!("and {more} more")));
        self.own.into_iter().map(Cause::Own).chain(self.dependencies.into_values()).collect()
    }
}

impl Work<'_> {
    /// Also gives the earlier run that it was compared with.
    pub(super) fn causes(&self) -> (Vec<Cause>, Option<Basis>) {
        let earlier = self.earlier_bases();
        let now = (!earlier.is_empty()).then(|| self.basis(Readings::default()));
        let compared =
            earlier.into_iter().filter_map(|it| Some((self.compare(&it, now.as_ref()?), it)));
        let (mut found, basis) = match compared.min_by_key(|(found, _)| found.len()) {
            Some((found, basis)) => (found, Some(basis)),
            None => (Found::default(), None),
        };
        let otherwise = (found.len() == 0).then(|| match &basis {
            Some(basis) if basis.recipe != self.recipe_digest => {
                "cargo names it differently, for a change in its profile or its dependencies".into()
            }
            Some(_) if self.is_edit() => {
                "cargo found it stale, and its last edit was not stored".into()
            }
            Some(_) => "its result had been evicted, withdrawn or damaged".into(),
            None if self.is_edit() => self.since_plain_cargo(&mut found),
            None => self.on_the_box(&mut found),
        });
        let otherwise = otherwise.filter(|_| found.own.is_empty());
        if otherwise.is_some() {
            let inputs = self.unit.recipe.inputs.keys().cloned().chain(self.scripts_folder());
            inputs.for_each(|place| _ = found.add_maker(&place));
        }
        let mut causes = found.into_causes();
        causes.extend(otherwise.map(Cause::Otherwise));
        (causes, basis)
    }

    fn compare(&self, then: &Basis, now: &Basis) -> Found {
        let mut found = Found::default();
        if then.toolchain != now.toolchain {
            found.own.push("the toolchain changed".into());
            return found;
        } else if then.version != now.version {
            let (package, old, new) = (self.unit.recipe.package(), &then.version, &now.version);
            found.own.push(format!("{package} is at v{new}, and was last built at v{old}"));
            return found;
        }
        for (these, those, change) in
            [(&now.flags, &then.flags, "added"), (&then.flags, &now.flags, "removed")]
        {
            let flags = these.iter().filter(|flag| !those.contains(flag));
            found.own.extend(flags.map(|flag| match flag.strip_prefix("--cfg feature=") {
                Some(name) => format!("the feature {} was {change}", name.trim_matches('"')),
                None => format!("the flag `{flag}` was {change}"),
            }));
        }
        if found.own.is_empty() && then.flags_digest != now.flags_digest {
            found
                .own
                .push("its flags changed in their order, or in a value that is not shown".into());
        }
        if then.instructions != now.instructions {
            self.scripts_folder().iter().for_each(|folder| _ = found.add_maker(folder));
        }

        // Cargo renames a dependency's files when its flags change, so those are known by content.
        let was_built = Vec::from_iter(then.given.0.values());
        for read in BTreeSet::from_iter(then.given.0.keys().chain(now.given.0.keys())) {
            let [old, new] = [then, now].map(|it| it.given.0.get(read).unwrap_or(&Value::Absent));
            match read {
                Read::Path(place) if place.root == Root::Target => {
                    _ = (*new != Value::Absent && !was_built.contains(&new))
                        && found.add_maker(place)
                }
                Read::Variable(name) if name == "CARGO_CFG_FEATURE" => {}
                _ => found.own.extend(self.change(read, old, new)),
            }
        }
        let from_script = Vec::from_iter(self.variables_from_script());
        let mut named = Vec::new();
        for (read, old) in &then.read.0 {
            let new = self.here().value(read).map_or(Value::Absent, |it| veiled(read, it));
            match read {
                _ if new == *old => {}
                Read::Variable(name) if from_script.contains(name) => {}
                Read::Names(place) => named.push(place),
                Read::Path(place) | Read::Listing(place) if place.root == Root::Target => {
                    let is_in_use = then.recipe == now.recipe || new != Value::Absent;
                    if is_in_use && !found.add_maker(place) {
                        found.own.extend(self.change(read, old, &new));
                    }
                }
                _ => found.own.extend(self.change(read, old, &new)),
            }
        }
        // A changed file can name other variables too, and is the cause then.
        if let Some(place) = named.first().filter(|_| found.len() == 0) {
            let [old, new] = [Value::Absent, Value::Provided];
            found.own.extend(self.change(&Read::Names((*place).clone()), &old, &new));
        }
        found
    }

    /// As a user would write it.
    fn path_for_people(&self, Place { root, path }: &Place) -> String {
        match (root, &self.unit.recipe.source_name) {
            (Root::Source, None) if path.is_empty() => ".".into(),
            (Root::Source, None) => path.to_string(),
            (Root::Home, _) => format!("~/{path}"),
            _ => self.unit.path(&Place { root: *root, path: path.clone() }).display().to_string(),
        }
    }

    fn change(&self, read: &Read, old: &Value, new: &Value) -> Option<String> {
        let verb = |[came, went]: [&'static str; 2]| match (old, new) {
            (Value::Absent, _) => came,
            (_, Value::Absent) => went,
            _ => "changed",
        };
        (old != new).then(|| match read {
            Read::Path(place) | Read::Status(place) => {
                format!(
                    "the file {} {}",
                    self.path_for_people(place),
                    verb(["appeared", "is gone"])
                )
            }
            Read::ReadOnly(place) => {
                let now = verb(["read-only", "writable"]);
                format!("the file {} became {now}", self.path_for_people(place))
            }
            Read::Listing(place) => {
                format!("the entries of the folder {} changed", self.path_for_people(place))
            }
            Read::Variable(name) => match name.strip_prefix("CARGO_FEATURE_") {
                Some(feature) => {
                    let feature = feature.to_lowercase();
                    format!("the feature {feature} was {}", verb(["added", "removed"]))
                }
                None => format!("the variable {name} {}", verb(["was set", "was unset"])),
            },
            Read::Program(name) | Read::Linker(name) => format!("PATH leads to another {name}"),
            Read::Library(name) => format!("LD_LIBRARY_PATH leads to another {name}"),
            Read::Above(path) | Read::AboveTarget(path) => {
                format!("{path} in a folder above it {}", verb(["appeared", "is gone"]))
            }
            Read::Location(root) => {
                format!("it keeps the path of the {root} folder, which is another")
            }
            Read::Processor => "the processor is another".into(),
            Read::Runtime(need) => format!("this system's C runtime lacks {need}"),
            Read::Preloads => "LD_PRELOAD or LD_AUDIT changed".into(),
            Read::Environment => "a variable changed, and a macro goes through all of them".into(),
            Read::Names(place) => {
                format!("a variable was set that {} names", self.path_for_people(place))
            }
            Read::Refused(_) | Read::Circumstances | Read::Modified(_) | Read::Clock => {
                "no second run had shown that its result holds at another place or time".into()
            }
        })
    }

    /// shippy has not seen its last run, so this goes by times, as cargo does.
    fn since_plain_cargo(&self, found: &mut Found) -> String {
        let modified = |path: std::path::PathBuf| path.metadata().and_then(|it| it.modified()).ok();
        let built = self.unit.dep_info().and_then(modified);
        for read in self.named_in_dep_info() {
            if let Read::Path(place) = read
                && modified(self.unit.path(&place)) > built
                && !found.add_maker(&place)
            {
                found.own.push(format!("the file {} changed", self.path_for_people(&place)));
            }
        }
        "cargo found it stale, and shippy has no record of its last run".into()
    }
}
