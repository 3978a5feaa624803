//! Why the box's result did not serve a unit that has no history on this machine.

use shippy_messages::http::{Candidate, Candidates};
use shippy_unit::{Key, Read, Value};

use super::{Found, MOST_NAMED, Work};
use crate::protocol::Request;

/// Each guess at what the box's run found costs a key.
const MOST_GUESSES: usize = 64;

impl Work<'_> {
    /// The box never shows values, so only a guess that gives one of its hints can name the difference.
    pub(super) fn on_the_box(&self, found: &mut Found) -> String {
        let asked = self
            .remote
            .and_then(|_| self.agent.ask(&Request::Lookup { recipe: self.recipe_digest }));
        let Some(Candidates { candidates }) =
            asked.filter(|it: &Candidates| !it.candidates.is_empty())
        else {
            return match self.remote {
                Some(_) => {
                    "it is new here, and the box gave nothing for this source, toolchain and flags"
                }
                None => "it is new to the local store",
            }
            .into();
        };
        let (mut guesses, mut uses_the_system) = (0..MOST_GUESSES, false);
        for Candidate { manifest, hints } in candidates.into_iter().take(MOST_NAMED) {
            let Some(readings) = self.here().shareable_readings(&manifest) else { continue };
            for (read, value) in &readings.0 {
                match (read, value) {
                    (Read::Runtime(_), Value::Absent)
                    | (Read::Linker(_), Value::Absent | Value::Opaque(_)) => {
                        found.own.extend(self.change(read, &Value::Provided, value));
                    }
                    (Read::Path(place), Value::File(_)) => uses_the_system |= place.is_system(),
                    (Read::Variable(name), Value::Text(_)) if guesses.next().is_some() => {
                        let mut without = readings.clone();
                        without.0.insert(read.clone(), Value::Absent);
                        if hints.contains(&Key::new(self.recipe_digest, &without).hint()) {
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
        format!("the box has it, but a file or a variable that it reads differs here{system}")
    }
}
