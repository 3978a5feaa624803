//! Why the box's result did not serve a unit that has no history on this machine.

use std::collections::BTreeSet;
use std::fmt;

use shippy_api::http::Candidate;
use shippy_unit::{Key, Read, Reason, Root, Value, variables};

use super::compare::{Differences, MAX_NAMED, change, shown_path};
use crate::cache::{Context, Unit};
use crate::cargo;

/// Each guess at what the box's run found costs a key.
const MAX_GUESSES: usize = 64;

/// The box never shows values, so only a guess that gives one of its hints can name the difference.
/// Returns what to say if no guess does, which lists the inputs that may differ.
pub fn from_candidates(
    cx: &Context,
    unit: &Unit,
    candidates: &[Candidate],
    found: &mut Differences,
) -> String {
    if candidates.is_empty() {
        return match unit.box_id {
            Some(_) => format!(
                "it is new here, and the box gave nothing for this source, toolchain and flags{}",
                flag_variables(cx)
            ),
            None => "it is new to the local store".into(),
        };
    }
    let (mut guesses, mut suspects) = (0..MAX_GUESSES, Suspects::default());
    for Candidate { manifest, hints } in candidates.iter().take(MAX_NAMED) {
        let Some(readings) = cx.build_context(unit).shareable_readings(manifest) else { continue };
        for (read, value) in &readings.0 {
            suspects.add(unit, read, value);
            match (read, value) {
                (Read::Runtime(_), Value::Absent)
                | (Read::Linker(_), Value::Absent | Value::Opaque(_)) => {
                    found.own.extend(change(unit, read, &Value::Provided, value));
                }
                (Read::Variable(name), Value::Text(_)) if guesses.next().is_some() => {
                    let mut without = readings.clone();
                    without.0.insert(read.clone(), Value::Absent);
                    if hints.contains(&Key::new(unit.id, &without).hint()) {
                        found.own.push(format!(
                            "the variable {name} is set here, and was not for the box's result"
                        ));
                    }
                }
                _ => {}
            }
        }
    }
    format!("{}{suspects}", Reason::OtherKeyOnBox)
}

/// Names the variables that give this build flags of its own.
fn flag_variables(cx: &Context) -> String {
    let names =
        cx.session.cargo.iter().flat_map(|it| it.environment.keys()).filter_map(|it| it.to_str());
    let names = Vec::from_iter(names.filter(|name| cargo::sets_flags(name)));
    if names.is_empty() {
        String::new()
    } else {
        format!("; flags are set here by {}", names.join(", "))
    }
}

/// The inputs in which the box's result may differ. Nothing says which of them do.
#[derive(Default)]
struct Suspects {
    files: BTreeSet<String>,
    /// Those that are set here come first.
    variables: BTreeSet<(bool, String)>,
    others: BTreeSet<String>,
}

impl Suspects {
    fn add(&mut self, unit: &Unit, read: &Read, value: &Value) {
        let other = match (read, value) {
            (Read::Variable(name), _) => {
                let is_unset = *value == Value::Absent;
                if !(is_unset && is_read_by_every_build(unit, name)) {
                    self.variables.insert((is_unset, name.clone()));
                }
                return;
            }
            (Read::Location(root), _) => format!("the path of the {root} folder"),
            (Read::Path(place) | Read::Status(place) | Read::Listing(place), _) => match place.root
            {
                _ if unit.recipe.inputs.contains_key(place) => return,
                Root::Source
                    if matches!(read, Read::Path(_) | Read::Listing(_))
                        || *value != Value::Absent =>
                {
                    self.files.insert(shown_path(unit, place));
                    return;
                }
                Root::Toolchain if place.path.is_within("lib/rustlib/src") => {
                    "whether rust-src is installed".into()
                }
                _ if *value == Value::Absent => return,
                Root::Target => "what its dependencies or its build script made".into(),
                _ if place.is_system() => "the system's compiler or linker".into(),
                _ => return,
            },
            _ => return,
        };
        self.others.insert(other);
    }
}

/// Whether the compiler, the linker or the cc crate asks for this variable whatever is built. There are
/// about a hundred, which would bury the others.
fn is_read_by_every_build(unit: &Unit, name: &str) -> bool {
    const PREFIXES: &[&str] =
        &["CLIPPY_", "COLLECT_", "GCC_", "LD_", "LLD_", "LLVM_", "RUSTC_", "RUST_", "_RJEM_"];
    let target = unit.recipe.variables.get("TARGET").map_or("", AsRef::as_ref);
    PREFIXES.iter().any(|it| name.starts_with(it))
        || variables::c_toolchain_names(target).iter().any(|it| it == name)
}

impl fmt::Display for Suspects {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let listed = |what: &str, names: Vec<&str>| {
            let more = names.len().checked_sub(MAX_NAMED).filter(|it| *it > 0);
            let more = more.map(|count| format!(" and {count} more")).unwrap_or_default();
            (!names.is_empty())
                .then(|| format!("{what} {}{more}", names[..names.len().min(MAX_NAMED)].join(", ")))
        };
        let files = listed("the files", self.files.iter().map(AsRef::as_ref).collect());
        let variables = listed("the variables", self.variables.iter().map(|it| &*it.1).collect());
        let all =
            Vec::from_iter(files.into_iter().chain(variables).chain(self.others.iter().cloned()));
        if all.is_empty() { Ok(()) } else { write!(to, ", perhaps {}", all.join("; or ")) }
    }
}
