//! Why the box's result did not serve a unit that has no history on this machine.

use shippy_api::http::Candidate;
use shippy_unit::{Key, Read, Reason, Value};

use super::compare::{Differences, MAX_NAMED, change};
use crate::cache::{Context, Unit};

/// Each guess at what the box's run found costs a key.
const MAX_GUESSES: usize = 64;

/// The box never shows values, so only a guess that gives one of its hints can name the difference.
/// Returns what to say if no guess does.
pub fn from_candidates(
    cx: &Context,
    unit: &Unit,
    candidates: &[Candidate],
    found: &mut Differences,
) -> String {
    if candidates.is_empty() {
        return String::from(match unit.box_id {
            Some(_) => {
                "it is new here, and the box gave nothing for this source, toolchain and flags"
            }
            None => "it is new to the local store",
        });
    }
    let (mut guesses, mut uses_the_system) = (0..MAX_GUESSES, false);
    for Candidate { manifest, hints } in candidates.iter().take(MAX_NAMED) {
        let Some(readings) = cx.build_context(unit).shareable_readings(manifest) else { continue };
        for (read, value) in &readings.0 {
            match (read, value) {
                (Read::Runtime(_), Value::Absent)
                | (Read::Linker(_), Value::Absent | Value::Opaque(_)) => {
                    found.own.extend(change(unit, read, &Value::Provided, value));
                }
                (Read::Path(place), Value::File(_)) => uses_the_system |= place.is_system(),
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
    let system = if uses_the_system { ", perhaps the system's compiler or linker" } else { "" };
    format!("{}{system}", Reason::OtherKeyOnBox)
}
