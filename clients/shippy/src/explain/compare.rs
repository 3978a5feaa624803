//! Why a unit missed: how it differs from its earlier runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use shippy_unit::{
    Action, Digest, OutputArea, Place, Read, Readings, Recipe, Root, Rooted, Surrounding, Value,
};

use super::{guess, snapshot};
use crate::cache::{Context, Miss, Unit};
use crate::{cargo::library_stem, history::Cause, local::Snapshot};

/// A unit's own causes past this many are only counted.
pub const MAX_NAMED: usize = 8;

/// The id by which dependents refer to a unit. [`producer_of`] derives the same from one of its files.
pub fn id_of(recipe: &Recipe) -> Digest {
    if recipe.outputs().is_temporary {
        return Digest::of_value("test", &recipe.action);
    }
    let OutputArea { folder, stem, .. } = recipe.outputs();
    let stem = stem.as_ref().filter(|_| recipe.compiled_script().is_none());
    Digest::of_value("maker", &(folder, stem))
}

/// A unit's root source and where its outputs go, which no other unit of the build has.
pub fn variant_of(recipe: &Recipe) -> String {
    if let Action::Test { program, arguments, .. } = &recipe.action {
        let words = arguments.iter().map(|it| &*it.0);
        return Vec::from_iter([program.path.name()].into_iter().chain(words)).join(" ");
    }
    let OutputArea { folder, stem, .. } = recipe.outputs();
    let arguments = recipe.compiler_arguments().filter(|_| !recipe.policy().only_passes);
    let source = arguments
        .as_ref()
        .and_then(|it| it.source().ok())
        .filter(|it| Rooted::place_in(it).is_none());
    let (source, stem) =
        (source.map(|it| format!("{it} to ")), stem.as_ref().map(|it| format!("/{it}")));
    format!("{}{}{}", source.unwrap_or_default(), folder.path, stem.unwrap_or_default())
}

/// The unit that made a file in the target directory.
fn producer_of(place: &Place) -> Option<Cause> {
    let name = place.path.name();
    let stem = name.strip_prefix("lib").and_then(library_stem).filter(|it| !it.contains('.'));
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

#[derive(Default)]
pub struct Diagnosis {
    pub causes: Vec<Cause>,
    /// The earlier run that differs least.
    pub(super) compared_with: Option<Snapshot>,
}

#[derive(Default)]
pub struct Differences {
    pub own: Vec<String>,
    dependencies: BTreeMap<Digest, Cause>,
}

impl Differences {
    fn add_producer(&mut self, place: &Place) -> bool {
        let cause = producer_of(place).filter(|_| place.root == Root::Target);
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
        let more = self.own.drain(self.own.len().min(MAX_NAMED)..).count();
        self.own.extend((more > 0).then(|| format!("and {more} more")));
        self.own.into_iter().map(Cause::Own).chain(self.dependencies.into_values()).collect()
    }
}

/// Call it before the unit runs, since running replaces the outputs that it looks at.
pub fn diagnose(cx: &Context, unit: &Unit, miss: &Miss, is_edit: bool) -> Diagnosis {
    let earlier = snapshot::earlier(cx, unit);
    let now = (!earlier.is_empty()).then(|| snapshot::take(cx, unit, Readings::default()));
    let compared =
        earlier.into_iter().filter_map(|it| Some((compare(cx, unit, &it, now.as_ref()?), it)));
    let (mut found, nearest) = match compared.min_by_key(|(found, _)| found.len()) {
        Some((found, nearest)) => (found, Some(nearest)),
        None => (Differences::default(), None),
    };
    let otherwise = (found.len() == 0).then(|| match &nearest {
        Some(nearest) if nearest.recipe != unit.id => {
            "cargo names it differently, for a change in its profile or its dependencies".into()
        }
        Some(_) if is_edit => "cargo found it stale, and its last edit was not stored".into(),
        Some(_) => "its result had been evicted, withdrawn or damaged".into(),
        None if is_edit => since_plain_cargo(cx, unit, &mut found),
        None => guess::from_candidates(cx, unit, &miss.candidates, &mut found),
    });
    let otherwise = otherwise.filter(|_| found.own.is_empty());
    if otherwise.is_some() {
        let inputs = unit.recipe.inputs.keys().cloned().chain(unit.script_folder());
        inputs.for_each(|place| _ = found.add_producer(&place));
    }
    let mut causes = found.into_causes();
    causes.extend(otherwise.map(Cause::Otherwise));
    Diagnosis { causes, compared_with: nearest }
}

fn compare(cx: &Context, unit: &Unit, then: &Snapshot, now: &Snapshot) -> Differences {
    let mut found = Differences::default();
    if then.toolchain != now.toolchain {
        found.own.push("the toolchain changed".into());
        return found;
    } else if then.version != now.version {
        let (package, old, new) = (unit.recipe.package(), &then.version, &now.version);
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
        found.own.push("its flags changed in their order, or in a value that is not shown".into());
    }
    if then.instructions != now.instructions {
        unit.script_folder().iter().for_each(|folder| _ = found.add_producer(folder));
    }

    // Cargo renames a dependency's files when its flags change, so those are known by content.
    let was_built = Vec::from_iter(then.given.0.values());
    for read in BTreeSet::from_iter(then.given.0.keys().chain(now.given.0.keys())) {
        let [old, new] = [then, now].map(|it| it.given.0.get(read).unwrap_or(&Value::Absent));
        match read {
            Read::Path(place) if place.root == Root::Target => {
                let has_changed = *new != Value::Absent && !was_built.contains(&new);
                if has_changed && !found.add_producer(place) && unit.recipe.policy().only_passes {
                    found.own.push("its program changed".into());
                }
            }
            Read::Variable(name) if name == "CARGO_CFG_FEATURE" => {}
            _ => found.own.extend(change(unit, read, old, new)),
        }
    }
    let from_script = unit.variables_from_script();
    let here = cx.build_context(unit);
    let mut named = Vec::new();
    for (read, old) in &then.read.0 {
        let new = here.value(read).map_or(Value::Absent, |it| snapshot::hashed(read, it));
        match read {
            _ if new == *old => {}
            Read::Variable(name) if from_script.contains(name) => {}
            Read::Names(place) => named.push(place),
            Read::Path(place) | Read::Listing(place) if place.root == Root::Target => {
                let is_in_use = then.recipe == now.recipe || new != Value::Absent;
                if is_in_use && !found.add_producer(place) {
                    found.own.extend(change(unit, read, old, &new));
                }
            }
            _ => found.own.extend(change(unit, read, old, &new)),
        }
    }
    // A changed file can name other variables too, and is the cause then.
    if let Some(place) = named.first().filter(|_| found.len() == 0) {
        let [old, new] = [Value::Absent, Value::Provided];
        found.own.extend(change(unit, &Read::Names((*place).clone()), &old, &new));
    }
    found
}

/// A path as a user would write it.
pub fn shown_path(unit: &Unit, Place { root, path }: &Place) -> String {
    match (root, &unit.recipe.source_name) {
        (Root::Source, None) => {
            let workspace = Path::new(unit.recipe.workspace.as_str());
            let mut above = workspace.ancestors().enumerate();
            let found = above
                .find_map(|(up, it)| Some((up, Path::new(path.as_str()).strip_prefix(it).ok()?)));
            let shown = found.map(|(up, rest)| format!("{}{}", "../".repeat(up), rest.display()));
            shown.filter(|it| !it.is_empty()).unwrap_or(".".into())
        }
        (Root::Home, _) => format!("~/{path}"),
        _ => unit.path(&Place { root: *root, path: path.clone() }).display().to_string(),
    }
}

/// Says how one reading changed. `None` if it did not.
pub fn change(unit: &Unit, read: &Read, old: &Value, new: &Value) -> Option<String> {
    let verb = |[came, went]: [&'static str; 2]| match (old, new) {
        (Value::Absent, _) => came,
        (_, Value::Absent) => went,
        _ => "changed",
    };
    (old != new).then(|| match read {
        Read::Path(place) | Read::Status(place) => {
            format!("the file {} {}", shown_path(unit, place), verb(["appeared", "is gone"]))
        }
        Read::ReadOnly(place) => {
            let now = verb(["read-only", "writable"]);
            format!("the file {} became {now}", shown_path(unit, place))
        }
        Read::Listing(place) => {
            format!("the entries of the folder {} changed", shown_path(unit, place))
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
        Read::Surrounding(what) => match what {
            Surrounding::Host => "it asks for its host, which is another",
            Surrounding::Input => "it reads its standard input, which is not empty now",
            Surrounding::Superuser => "it asks whether it is root, and the answer changed",
            Surrounding::Terminal => "it asks for a terminal, and has one now",
            Surrounding::Umask => "it makes files, and the umask changed",
        }
        .into(),
        Read::Processor => "the processor is another".into(),
        Read::Runtime(need) => format!("this system's C runtime lacks {need}"),
        Read::Preloads => "LD_PRELOAD or LD_AUDIT changed".into(),
        Read::Environment => {
            "a variable changed, and a macro or a test goes through all of them".into()
        }
        Read::Names(place) => {
            format!("a variable was set that {} names", shown_path(unit, place))
        }
        Read::WritablePackage(place) => {
            format!(
                "the folder {} became {}",
                shown_path(unit, place),
                verb(["writable", "read-only"])
            )
        }
        Read::Refused(_)
        | Read::Volatile(_)
        | Read::Unneeded(_)
        | Read::Incremental
        | Read::Circumstances
        | Read::Modified(_)
        | Read::Clock
        | Read::Suspect(_) => {
            "no second run had shown that its result holds at another place or time".into()
        }
    })
}

/// For a unit that plain cargo last built. There is no snapshot, so this goes by times, as cargo does.
fn since_plain_cargo(cx: &Context, unit: &Unit, found: &mut Differences) -> String {
    let modified = |path: std::path::PathBuf| path.metadata().and_then(|it| it.modified()).ok();
    let built = unit.dep_info().and_then(modified);
    for read in snapshot::named_in_dep_info(cx, unit) {
        if let Read::Path(place) = read
            && modified(unit.path(&place)) > built
            && !found.add_producer(&place)
        {
            found.own.push(format!("the file {} changed", shown_path(unit, &place)));
        }
    }
    "cargo found it stale, and shippy has no record of its last run".into()
}
