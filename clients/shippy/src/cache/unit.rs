//! A described unit: its recipe, and where that lies on this machine.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use shippy_inputs::{Environment, Layout};
use shippy_unit::{
    Digest, Place, Read, Readings, Recipe, RecipeId, Root, Rooted, UnitKind, variables,
};

use super::describe::VENDOR;
use crate::{cargo::Call, local::Folder};

/// It is serialized when the agent hands a miss to a wrapper, which then calls [`Self::set_environment`].
#[derive(Serialize, Deserialize)]
pub struct Unit {
    pub recipe: Recipe,
    pub id: RecipeId,
    #[serde(serialize_with = "serialize_layout", deserialize_with = "deserialize_layout")]
    pub layout: Layout,
    #[serde(skip)]
    pub environment: Environment,
    pub rustc: PathBuf,
    /// Arguments that the recipe leaves out: see [`shippy_record::Execution::unkeyed_arguments`].
    pub unkeyed_arguments: Vec<String>,
    /// Where cargo asked for incremental state to be kept.
    pub incremental: Option<String>,
    /// Whether the target directory held this compilation before this build.
    pub was_built: bool,
    /// Whether it is built as in an empty target directory even so.
    pub starts_afresh: bool,
    /// Identifies the build's box, if it has one. Uploads are remembered per box.
    pub box_id: Option<Digest>,
}

/// In the order that describing gives them, which decides between two roots at one path.
fn roots_of(layout: &Layout) -> Vec<(Root, PathBuf)> {
    let roots =
        [Root::Target, Root::Source, Root::Toolchain, Root::Home, Root::Registry, Root::Git];
    let roots = roots.into_iter().filter_map(|root| Some((root, layout.given(root)?.into())));
    roots.chain(layout.mirror().map(|it| (Root::Registry, it))).collect()
}

fn serialize_layout<S: Serializer>(layout: &Layout, to: S) -> Result<S::Ok, S::Error> {
    roots_of(layout).serialize(to)
}

fn deserialize_layout<'de, D: Deserializer<'de>>(from: D) -> Result<Layout, D::Error> {
    Layout::new(Vec::deserialize(from)?).map_err(D::Error::custom)
}

impl Unit {
    pub fn set_environment(&mut self, call: &Call) {
        self.environment = call.environment.clone();
        // Behind rustup's proxy a probe would read the user's rustup settings, and could not be shared.
        if self.recipe.policy().runs_probes {
            self.environment.insert("RUSTC".into(), OsString::from(&self.rustc));
        }
    }

    /// The variables with which another process can repeat a run that had these readings. `None` if that
    /// would write a secret down.
    pub fn keyed_environment(&self, readings: &Readings) -> Option<BTreeMap<String, String>> {
        let mut kept = BTreeMap::new();
        for (name, value) in &self.environment {
            let Some(name) = name.to_str() else { continue };
            let is_keyed = readings.0.contains_key(&Read::Variable(name.into()));
            (!is_keyed || !variables::is_secret(name, &value.to_string_lossy())).then_some(())?;
            // No jobserver outlives its build.
            let is_machines = variables::is_machine_specific(name) && name != "CARGO_MAKEFLAGS";
            if is_keyed || self.recipe.covers_variable(name) || is_machines {
                kept.insert(name.into(), value.to_str()?.into());
            }
        }
        Some(kept)
    }

    pub fn roots(&self) -> Vec<(Root, PathBuf)> {
        roots_of(&self.layout)
    }

    /// The workspace's root, or the folder of a package outside it.
    pub fn workspace(&self) -> Place {
        Place { root: Root::Source, path: self.recipe.workspace.clone() }
    }

    /// Whether a place is in the repository around the workspace, and not in the workspace.
    pub fn is_beside_workspace(&self, place: &Place) -> bool {
        place.root == Root::Source && !place.path.is_within(self.recipe.workspace.as_str())
    }

    pub fn path(&self, place: &Place) -> PathBuf {
        self.layout.path(place).unwrap_or_default()
    }

    /// The folder that one of cargo's variables names, such as `OUT_DIR`.
    pub fn place_in(&self, variable: &str) -> Option<Place> {
        self.recipe.variables.get(variable).and_then(Rooted::place)
    }

    /// The path of a compilation's dep-info file.
    pub fn dep_info(&self) -> Option<PathBuf> {
        let outputs = self.recipe.outputs();
        Some(self.path(&outputs.folder).join(outputs.dep_info()?))
    }

    pub fn target(&self) -> io::Result<Folder> {
        Folder::at(&self.path(&Root::Target.into()))
    }

    pub fn outputs_folder(&self) -> io::Result<Folder> {
        self.target()?.open(&self.recipe.outputs().folder.path)
    }

    /// Every file and folder below `top`, following no link.
    pub fn files_below(&self, top: &Place) -> Vec<Place> {
        let (mut found, mut folders) = (Vec::new(), vec![top.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in self.path(&folder).read_dir().into_iter().flatten().flatten() {
                let name = entry.file_name().to_str().and_then(|name| name.parse().ok());
                let (Some(name), Ok(kind)) = (name, entry.file_type()) else { continue };
                folders.extend(kind.is_dir().then(|| folder.join(&name)));
                found.push(folder.join(&name));
            }
        }
        found
    }

    /// Whether this is the user's own crate or script, and would build on its earlier outputs.
    pub fn is_edit(&self) -> bool {
        match self.recipe.kind() {
            _ if self.starts_afresh => false,
            UnitKind::Test | UnitKind::Doc | UnitKind::Site => false,
            UnitKind::Compile => self.incremental.is_some() && self.was_built,
            UnitKind::Script => {
                let recipe = &self.recipe;
                let is_editable = recipe.directory.root == Root::Source
                    && recipe.source_name.as_ref().is_none_or(|name| name.as_str() != VENDOR);
                let folder = self.path(&recipe.outputs().folder);
                is_editable
                    && folder.read_dir().is_ok_and(|mut entries| entries.next().is_some())
                    && !shippy_record::has_restored_build_tree(&folder)
            }
        }
    }

    /// The `OUT_DIR` that the package's build script has filled, unless this unit is that script.
    pub fn script_folder(&self) -> Option<Place> {
        self.place_in("OUT_DIR").filter(|_| !self.recipe.policy().prints_instructions)
    }

    /// What the package's build script printed. Cargo keeps that beside `OUT_DIR`.
    pub fn script_output(&self) -> String {
        let folder = self.script_folder().map(|folder| self.path(&folder));
        let files = folder
            .iter()
            .flat_map(|it| ["output", "run/stdout"].map(|name| it.with_file_name(name)));
        files.filter_map(|file| fs::read_to_string(file).ok()).collect()
    }

    /// The variables that the package's build script set with `rustc-env`.
    pub fn variables_from_script(&self) -> Vec<String> {
        let printed = self.script_output();
        let set = shippy_record::instructions(&printed).filter(|(name, _)| *name == "rustc-env");
        let names = set.filter_map(|(_, set)| Some(set.split_once('=')?.0.to_owned()));
        names.filter(|it| variables::can_be_keyed(it) && !self.recipe.covers_variable(it)).collect()
    }
}
