//! What may go to the box.
//!
//! A unit may go when it read nothing private and all that it was built from has gone. The second is
//! kept as marks: one for each file that the box has from a shared unit, and one for each shared script
//! run, since a script also reaches its dependents through variables and flags.

use std::os::unix::fs::MetadataExt;
use std::process::ExitStatus;

use serde::Serialize;
use shippy_messages::http::Keyed;
use shippy_unit::{Action, Blob, Digest, Key, Offer, Place, Record, Root, Rooted, UnitResult};

use super::{Ending, Work};
use crate::history::Outcome;
use crate::protocol::{Need, Paths, Sharing, Trace, Upload};
use crate::store::Origin;

impl Work<'_> {
    fn mark(&self, purpose: &str, subject: impl Serialize) -> Digest {
        Digest::of_value(purpose, &(self.remote, subject))
    }

    pub(super) fn file_mark(&self, content: Digest) -> Digest {
        self.mark("file", content)
    }

    pub(super) fn is_script(&self) -> bool {
        matches!(self.unit.recipe.action, Action::Script { .. })
    }

    /// Stands for the latest run of the package's script. Cargo renews the timestamp for every run, also
    /// for one that shippy does not see.
    fn script_mark(&self) -> Option<Digest> {
        let folder =
            self.unit.path(&self.unit.recipe.variables.get("OUT_DIR").and_then(Rooted::place)?);
        let stamps = ["invoked.timestamp", "run/invoked.timestamp"]
            .map(|name| folder.with_file_name(name).metadata());
        let invoked =
            stamps.into_iter().flatten().next().map(|file| (file.mtime(), file.mtime_nsec()));
        Some(self.mark("script", (folder.to_str(), invoked)))
    }

    /// Stands for the latest run of the script that sets `DEP_<links>_…`.
    fn links_mark(&self, links: &str) -> Digest {
        self.mark(
            "links",
            (self.unit.layout.given(Root::Target), links.to_uppercase().replace('-', "_")),
        )
    }

    /// Stands for a key and a value that a script told its dependents' scripts. In `CARGO_DEP_<name>_<key>`
    /// the name is the dependent's own for the package, and does not show which script that was.
    fn metadata_mark(&self, key: &str, value: &str) -> Digest {
        self.mark("metadata", (key.to_uppercase().replace('-', "_"), value.trim_end()))
    }

    fn metadata_marks(&self, result: &UnitResult) -> Vec<Digest> {
        let told = shippy_record::instructions(&result.stdout.0).filter(|_| self.is_script());
        let metadata = told.filter_map(|(name, value)| match name {
            "metadata" => value.split_once('='),
            _ if name.starts_with("rustc-") || name.starts_with("rerun-if-") => None,
            _ => Some((name, value)).filter(|_| name != "warning"),
        });
        metadata.map(|(key, value)| self.metadata_mark(key, value)).collect()
    }

    fn run_marks(&self) -> impl Iterator<Item = Digest> {
        let links = self
            .unit
            .recipe
            .variables
            .get("CARGO_MANIFEST_LINKS")
            .map(|links| self.links_mark(&links.0));
        self.is_script().then(|| self.script_mark().into_iter().chain(links)).into_iter().flatten()
    }

    pub(super) fn forget_earlier_run(&self) {
        if let Some(Ok(marks)) =
            self.remote.filter(|_| self.is_script()).map(|_| self.store.marks())
        {
            self.run_marks().for_each(|mark| marks.clear(mark));
        }
    }

    /// The ending of a unit whose record is in the local store.
    pub(super) fn ending(
        &self,
        outcome: Outcome,
        origin: Origin,
        reason: &str,
        key: Key,
        record: &Record,
    ) -> Ending {
        self.unit.link_sources(&record.readings);
        self.order_priming(key, &record.readings);
        self.remember_result(key, &record.readings);
        let mut clauses = Vec::from_iter((!reason.is_empty()).then(|| reason.to_owned()));
        if let Some(root) = record.readings.bound_to() {
            clauses.push(format!(
                "it depends on the path of the {root} folder, so it is reused only at that path"
            ));
        }
        if record.readings.awaits_a_second_run() {
            clauses.push(match self.second_run_failure.get() {
                Some(why) => {
                    format!("it is reused only in this place, as a second run failed: {why}")
                }
                None => "it is reused elsewhere only after a second run, which is costly".into(),
            });
        }
        let sharing = match record.private_because() {
            Some(why) => Err(why),
            None => self.sharing(outcome, origin, key, record),
        };
        clauses
            .extend(sharing.as_ref().err().map(|why| format!("it stays on this machine: {why}")));
        Ending {
            sharing: sharing.ok().flatten(),
            ..Ending::new(Ok(ExitStatus::default()), outcome, clauses.join("; "))
        }
    }

    /// `None` if there is no box. A result that came from a box is never offered: a trusted principal
    /// would vouch for it, and its manifest would decide what is sent.
    fn sharing(
        &self,
        outcome: Outcome,
        origin: Origin,
        key: Key,
        record: &Record,
    ) -> Result<Option<Sharing>, String> {
        let Some(marks) = self.remote.and_then(|_| self.store.marks().ok()) else {
            return Ok(None);
        };
        let mut trace = self.trace(key, record);
        // A plan knows a script by its run's marks alone, since two scripts can make equal files.
        let files = record.result.files.values().filter(|_| self.is_script());
        let files = files.map(|blob| self.file_mark(blob.digest));
        let gives: Vec<_> = files
            .chain(trace.gives.iter().copied())
            .chain([trace.shared])
            .chain(self.metadata_marks(&record.result))
            .collect();
        if origin == Origin::Box || outcome == Outcome::Local && marks.has(trace.shared) {
            marks.set(&gives, self.recipe_digest);
            trace.is_news = outcome != Outcome::Local;
        }
        if origin == Origin::Box {
            return Ok(Some(Sharing { trace, upload: None }));
        }
        // This box has had these very files before, so a warm build need not ask git about them.
        if trace.is_news {
            self.check_withheld(&record.readings).map_err(|reason| reason.0)?;
        }
        let Record { readings, result } = record.clone();
        let offer = Offer { recipe: self.unit.recipe.clone(), readings, result };
        let inputs = offer.inputs().map_err(|invalid| invalid.0)?;
        let files = inputs.files().map(|(place, blob)| (place.clone(), blob));
        let (paths, needs) = (self.paths(files.chain(offer.outputs())), self.needs(inputs.files()));
        Ok(Some(Sharing { trace, upload: Some(Box::new(Upload { offer, paths, needs, gives })) }))
    }

    fn trace(&self, key: Key, Record { readings, result }: &Record) -> Trace {
        let recipe = &self.unit.recipe;
        let package = recipe.variables.get("CARGO_MANIFEST_DIR").and_then(Rooted::place);
        let files = result.files.values().filter(|_| !self.is_script());
        // The box publishes the unit under this key, once it has made the second run.
        let public_key = match readings.awaits_a_second_run() {
            true => Key::new(self.recipe_digest, &readings.confirmed()),
            false => key,
        };
        Trace {
            unit: Keyed { recipe: self.recipe_digest, key: public_key },
            manifest: readings.manifest().digest(),
            source: self.unit.layout.real(Root::Source).map(Into::into),
            package: package.unwrap_or_else(|| recipe.directory.clone()),
            shared: self.mark("key", key),
            needs: self.needs(recipe.inputs.iter().map(|(place, blob)| (place, *blob))),
            gives: files.map(|blob| self.file_mark(blob.digest)).chain(self.run_marks()).collect(),
            is_news: true,
        }
    }

    pub(super) fn paths(&self, files: impl Iterator<Item = (Place, Blob)>) -> Paths {
        files.map(|(place, blob)| (blob.digest, self.unit.path(&place))).collect()
    }

    /// What must have gone to the box before a unit with these inputs may.
    pub(super) fn needs<'p>(&self, inputs: impl Iterator<Item = (&'p Place, Blob)>) -> Vec<Need> {
        let built = inputs.filter(|(place, _)| place.root == Root::Target);
        let built = built.map(|(place, blob)| Need {
            name: place.path.name().into(),
            marks: vec![self.file_mark(blob.digest)],
        });
        self.needs_of_scripts().into_iter().chain(built).collect()
    }

    fn needs_of_scripts(&self) -> Vec<Need> {
        if !self.is_script() {
            let own = self
                .script_mark()
                .map(|mark| Need { name: "its build script's run".into(), marks: vec![mark] });
            return Vec::from_iter(own);
        }
        // Nothing shows where the name ends and the key begins.
        let from_links = self.unit.recipe.variables.keys().filter_map(|name| {
            let rest = name.strip_prefix("DEP_")?;
            let marks =
                rest.match_indices('_').map(|(end, _)| self.links_mark(&rest[..end])).collect();
            Some(Need { name: name.clone(), marks })
        });
        let from_packages = self.unit.recipe.variables.iter().filter_map(|(name, value)| {
            let rest = name.strip_prefix("CARGO_DEP_")?;
            let keys = rest.match_indices('_').map(|(end, _)| &rest[end + 1..]);
            let marks = keys.map(|key| self.metadata_mark(key, &value.0)).collect();
            Some(Need { name: name.clone(), marks })
        });
        from_links.chain(from_packages).collect()
    }
}
