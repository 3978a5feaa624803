//! Having the box run a unit that missed, when its inputs are known beforehand.
//!
//! They are if its package is public and may go whole, or if this recipe has run here before. A wrong
//! guess costs only time: the box keys what its run read, and that key must be this machine's too.

use std::collections::BTreeSet;
use std::path::Path;

use shippy_inputs::Reason;
use shippy_messages::http::{Candidate, Exec, ExecAnswer};
use shippy_unit::{
    Blob, Inputs, Manifest, Place, Read, Readings, RelativePath, Root, Rooted, Value, variables,
};

use super::{Ending, Work, public::Public};
use crate::history::Outcome;
use crate::protocol::{Errand, Request};
use crate::store::{Marks, Origin};

impl Work<'_> {
    /// `None` unless misses are to run on the box.
    pub(super) fn run_on_box(&self) -> Option<Result<Ending, Reason>> {
        let project = self.session.exec.as_ref().filter(|_| self.remote.is_some())?;
        Some(self.errand(project).and_then(|errand| {
            match self.agent.exec(&errand) {
                Some(ExecAnswer::Finished { manifest, hint }) => self
                    .fetch(Candidate { manifest, hints: vec![hint] }, Outcome::Remote)
                    .ok_or("its run there read something that differs here".into()),
                Some(ExecAnswer::Failed { reason }) => Err(Reason(format!("{reason:.300}"))),
                _ => Err("the box cannot be used".into()),
            }
        }))
    }

    fn errand(&self, project: &Path) -> Result<Errand, Reason> {
        let marks = self.store.marks()?;
        let known = self.store.manifests(self.recipe_digest).unwrap_or_default();
        let seen = known.into_iter().find(|(_, origin)| *origin == Origin::Here);
        let readings = match seen {
            Some((manifest, _)) => {
                let readings = self.here().readings(&manifest)?.confirmed();
                self.check_withheld(&readings).map(|()| readings)?
            }
            None => self.without_ignored(self.guess(Public::new(&self.unit, project), &marks)?)?,
        };
        if let Some(root) = readings.bound_to() {
            return Err(Reason(format!("it depends on the path of the {root} folder")));
        }
        let inputs = self.shared_inputs(&readings, &marks)?;
        let paths = self.paths(inputs.files().map(|(place, blob)| (place.clone(), blob)));
        Ok(Errand { exec: Exec { recipe: self.unit.recipe.clone(), readings }, paths })
    }

    /// Waits for uploads, if those of what the unit is built from may be among them.
    fn shared_inputs(&self, readings: &Readings, marks: &Marks) -> Result<Inputs, Reason> {
        let inputs = Inputs::new(&self.unit.recipe, readings)?;
        let needs = self.needs(inputs.files());
        let unmet = || needs.iter().find(|need| !need.is_met(marks));
        if unmet().is_some() {
            self.agent.ask::<()>(&Request::Flush {});
        }
        match unmet() {
            Some(need) => {
                Err(Reason(format!("it is built from {}, which is not shared", need.name)))
            }
            None => Ok(inputs),
        }
    }

    /// A public package's files, and what the units before it made for it.
    fn guess(&self, mut public: Public, marks: &Marks) -> Result<Readings, Reason> {
        let package = self.unit.recipe.variables.get("CARGO_MANIFEST_DIR").and_then(Rooted::place);
        let manifest: RelativePath = "Cargo.toml".parse()?;
        let package = package.filter(|package| public.holds(&package.join(&manifest)));
        let package = package.ok_or("what it reads is not known beforehand")?;
        // What it is built from must be on the box before it can be named.
        self.shared_inputs(&Readings::default(), marks)?;

        let libraries = self.libraries(marks);
        let loaded =
            self.here().readings(&Manifest(libraries.iter().cloned().map(Read::Path).collect()))?;
        let loaded = loaded.0.into_values().filter_map(|value| match value {
            Value::File(blob) => Some(blob),
            _ => None,
        });
        // rustc reads a dependency's source when it expands a macro from there.
        let sources =
            self.files_below(&package).into_iter().chain(self.read_in_making(loaded, marks));
        let generated = self.folders_from_scripts().flat_map(|folder| self.files_below(&folder));
        let built =
            self.unit.recipe.inputs.keys().filter(|place| place.root == Root::Target).cloned();
        let places = sources
            .filter(|place| public.holds(place))
            .chain(generated)
            .chain(built)
            .chain(libraries);
        let mut readings = Readings::default();
        for read in places.map(Read::Path).chain(self.variables_from_script().map(Read::Variable)) {
            let one = self.here().readings(&Manifest([read].into()))?;
            // A link would lead out of the package, and an unshared file is nothing to guess at.
            let may_go = |(read, value): (&Read, &Value)| match (read, value) {
                (Read::Path(Place { root: Root::Target, .. }), Value::File(blob)) => {
                    marks.has(self.file_mark(blob.digest))
                }
                _ => matches!(value, Value::File(_) | Value::Folder | Value::Text(_)),
            };
            if one.private_because().is_none() && one.0.iter().all(may_go) {
                readings.0.extend(one.0);
            }
        }
        // The recipe's own inputs go too, and it follows links to them.
        match self
            .unit
            .recipe
            .inputs
            .keys()
            .find(|it| !readings.0.contains_key(&Read::Path((*it).clone())))
        {
            Some(place) => {
                Err(Reason(format!("{:?} is not one of the package's files", place.to_string())))
            }
            None => Ok(readings),
        }
    }

    /// A compilation's `OUT_DIR`, or the folders that a script hears of through `DEP_` variables.
    fn folders_from_scripts(&self) -> impl Iterator<Item = Place> {
        let from_script = |name: &str| {
            if self.is_script() { variables::is_metadata(name) } else { name == "OUT_DIR" }
        };
        let variables =
            self.unit.recipe.variables.iter().filter(move |(name, _)| from_script(name));
        variables.filter_map(|(_, value)| value.place()).filter(|place| place.root == Root::Target)
    }

    /// Every file and folder, following no link.
    pub(super) fn files_below(&self, top: &Place) -> Vec<Place> {
        let (mut found, mut folders) = (Vec::new(), vec![top.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in self.unit.path(&folder).read_dir().into_iter().flatten().flatten() {
                let name = entry.file_name().to_str().and_then(|name| name.parse().ok());
                let (Some(name), Ok(kind)) = (name, entry.file_type()) else { continue };
                folders.extend(kind.is_dir().then(|| folder.join(&name)));
                found.push(folder.join(&name));
            }
        }
        found
    }

    /// The paths in the manifests of the units that made these files.
    fn read_in_making(&self, files: impl Iterator<Item = Blob>, marks: &Marks) -> BTreeSet<Place> {
        let makers =
            BTreeSet::from_iter(files.filter_map(|blob| marks.setter(self.file_mark(blob.digest))));
        let manifests =
            makers.into_iter().flat_map(|it| self.store.manifests(it).unwrap_or_default());
        let paths = manifests.flat_map(|(manifest, _)| manifest.0).filter_map(|read| match read {
            Read::Path(place) => Some(place),
            _ => None,
        });
        paths.collect()
    }

    /// The libraries that the direct dependencies loaded, in the form that this compilation needs.
    fn libraries(&self, marks: &Marks) -> BTreeSet<Place> {
        let direct = self.unit.recipe.inputs.iter().filter(|_| !self.is_script());
        let read = self.read_in_making(direct.clone().map(|(_, blob)| *blob), marks);
        let loaded = read.into_iter().filter(|place| place.root == Root::Target);
        let links = direct.clone().any(|(place, _)| place.path.name().ends_with(".rlib"));
        let endings = if links { &["so", "rmeta", "rlib"][..] } else { &["so", "rmeta"] };
        let forms = loaded.chain(direct.map(|(place, _)| place.clone())).flat_map(|place| {
            let text = place.to_string();
            let stem = ["so", "rmeta", "rlib"]
                .iter()
                .find_map(|it| text.strip_suffix(it)?.strip_suffix('.'));
            let forms =
                endings.iter().filter_map(|ending| format!("{}.{ending}", stem?).parse().ok());
            Vec::from_iter(forms)
        });
        forms.collect()
    }
}
