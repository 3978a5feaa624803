//! What is known about a unit before it runs.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::rustc::Arguments;
use crate::{Blob, FileName, Invalid, Place, RecipeId, RelativePath, Root, Rooted};
use crate::{Site, ToolchainId, UnitKind, invalid, variables};

/// The prefix of a build script's crate name.
const SCRIPT_CRATE: &str = "build_script_";
/// The folder of the target directory that cargo gives to tests as `CARGO_TARGET_TMPDIR`.
const TEST_FOLDER: &str = "tmp";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Driver {
    Rustc,
    Clippy,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    /// Runs the toolchain's compiler. The runner adds the arguments that remap paths.
    Compile { driver: Driver, arguments: Vec<Rooted> },
    /// Runs a compiled build script.
    Script { program: Place },
    /// Runs a test program. `runner` is the user's own command that goes before it, and is mostly empty.
    Test { runner: Vec<Rooted>, program: Place, arguments: Vec<Rooted> },
    /// Runs the toolchain's `rustdoc --test`.
    Doctest { arguments: Vec<Rooted> },
    /// Runs the toolchain's rustdoc, which adds a crate to a site.
    Doc { arguments: Vec<Rooted> },
    /// Runs rustdoc for each crate in turn, and archives the folder.
    Site(Site),
}

/// A recipe before validation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecipeFields {
    /// The toolchain's other files enter the manifest as the run reads them.
    pub toolchain: ToolchainId,
    pub action: Action,
    /// The working directory.
    pub directory: Place,
    /// The source root's name in debug info, if that root is not the checkout.
    pub source_name: Option<FileName>,
    /// Where the workspace is in the source root, if that is the repository around it. For a package
    /// outside the workspace, this is the package's own folder.
    #[serde(default, skip_serializing_if = "RelativePath::is_empty")]
    pub workspace: RelativePath,
    /// Cargo's variables.
    pub variables: BTreeMap<String, Rooted>,
    /// The root source and direct dependencies, or the script. Indirect dependencies are in the manifest.
    pub inputs: BTreeMap<Place, Blob>,
}

/// A validated recipe: its outputs are in the target directory and do not overlap its inputs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "RecipeFields", into = "RecipeFields")]
pub struct Recipe {
    fields: RecipeFields,
    outputs: OutputArea,
}

/// Where a unit may leave files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputArea {
    /// Always below the target root.
    pub folder: Place,
    /// A compilation owns only the names with this stem. `None` for a script, which owns the directory.
    pub stem: Option<FileName>,
    /// A test or rustdoc may make files in the directory, and none of them is an output.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_temporary: bool,
}

impl OutputArea {
    /// The file name of a compiled build script. A launcher takes the name that cargo expects.
    pub const SCRIPT: &str = "shippy-script";

    /// Whether the unit owns this path, which is relative to the output directory.
    pub fn allows(&self, path: &RelativePath) -> bool {
        let Some(stem) = &self.stem else { return !path.is_empty() && !self.is_temporary };
        let has_stem = |name: &str| {
            name.strip_prefix(stem.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let name = path.as_str();
        if name == Self::SCRIPT && stem.as_str().starts_with(SCRIPT_CRATE) {
            return true;
        }
        !name.contains('/') && (has_stem(name) || name.strip_prefix("lib").is_some_and(has_stem))
    }

    pub fn holds(&self, place: &Place) -> bool {
        place.is_within(&self.folder)
            && place.path.as_str()[self.folder.path.as_str().len()..]
                .strip_prefix('/')
                .is_some_and(|rest| rest.parse().is_ok_and(|rest| self.allows(&rest)))
    }

    /// The name of a compilation's dep-info file.
    pub fn dep_info(&self) -> Option<String> {
        self.stem.as_ref().map(|stem| format!("{stem}.d"))
    }
}

impl Recipe {
    pub fn digest(&self) -> RecipeId {
        RecipeId::of_value("recipe 1", &self.fields)
    }

    pub fn outputs(&self) -> &OutputArea {
        &self.outputs
    }

    /// A compilation's arguments.
    pub fn arguments(&self) -> Option<Arguments<'_, Rooted>> {
        match &self.action {
            Action::Compile { arguments, .. } => Arguments::parse(arguments).ok(),
            _ => None,
        }
    }

    /// The arguments of rustc or of rustdoc.
    pub fn compiler_arguments(&self) -> Option<Arguments<'_, Rooted>> {
        match &self.action {
            Action::Doctest { arguments } | Action::Doc { arguments } => {
                Arguments::parse_for_rustdoc(arguments).ok()
            }
            _ => self.arguments(),
        }
    }

    /// The name that rustc gives its output, if this compiles a build script.
    pub fn compiled_script(&self) -> Option<&FileName> {
        let stem =
            self.outputs.stem.as_ref().filter(|stem| stem.as_str().starts_with(SCRIPT_CRATE))?;
        let arguments = self.arguments()?;
        let is_program = arguments.has("--crate-type", "bin") && arguments.has("--emit", "link");
        (is_program && !self.variables.contains_key("CARGO_BIN_NAME")).then_some(stem)
    }

    /// Whether a variable of this name is keyed by the recipe, set or not.
    pub fn covers_variable(&self, name: &str) -> bool {
        self.action.covers_variable(name)
    }

    /// The package's name, for display.
    pub fn package(&self) -> &str {
        self.variables.get("CARGO_PKG_NAME").map_or("", AsRef::as_ref)
    }
}

impl Action {
    pub fn covers_variable(&self, name: &str) -> bool {
        match self {
            Self::Script { .. } => variables::is_set_by_cargo_for_scripts(name),
            _ => variables::is_set_by_cargo(name),
        }
    }
}

impl Deref for Recipe {
    type Target = RecipeFields;

    fn deref(&self) -> &RecipeFields {
        &self.fields
    }
}

impl From<Recipe> for RecipeFields {
    fn from(recipe: Recipe) -> Self {
        recipe.fields
    }
}

impl TryFrom<RecipeFields> for Recipe {
    type Error = Invalid;

    fn try_from(fields: RecipeFields) -> Result<Self, Invalid> {
        let outputs = output_area(&fields)?;
        if !fields.directory.root.is_supplied() {
            return invalid!("the working directory is outside the build");
        }
        for (name, value) in &fields.variables {
            if !variables::can_be_keyed(name)
                || !fields.action.covers_variable(name)
                || value.0.contains('\0')
            {
                return invalid!("{name:?} is not a variable that cargo sets");
            }
        }
        if let Some(place) =
            fields.inputs.keys().find(|place| !place.root.is_supplied() || outputs.holds(place))
        {
            return invalid!("{:?} cannot be an input", place.to_string());
        }
        if let Action::Script { program } | Action::Test { program, .. } = &fields.action
            && !fields.inputs.contains_key(program)
        {
            return invalid!("the program is not among the recipe's inputs");
        }
        Ok(Self { fields, outputs })
    }
}

fn output_area(fields: &RecipeFields) -> Result<OutputArea, Invalid> {
    let test_folder = Place { root: Root::Target, path: TEST_FOLDER.parse()? };
    let (folder, stem) = match &fields.action {
        Action::Test { .. } => (Some(test_folder), None),
        Action::Doctest { arguments } => {
            let arguments = Arguments::parse_for_rustdoc(arguments)?;
            arguments.source().and(arguments.only("--test"))?;
            (Some(test_folder), None)
        }
        Action::Doc { arguments } => {
            let arguments = Arguments::parse_for_rustdoc(arguments)?;
            arguments.source().and(arguments.only("--crate-name")?.parse::<FileName>())?;
            if ["--emit", "--out-dir", "--test"].iter().any(|it| arguments.values(it).count() > 0) {
                return invalid!("rustdoc is asked for something other than its usual pages");
            }
            (Rooted::place_in(arguments.only("-o")?), None)
        }
        Action::Site(site) => (Some(site.folder(fields.toolchain)?), None),
        Action::Script { .. } => (fields.variables.get("OUT_DIR").and_then(Rooted::place), None),
        Action::Compile { arguments, .. } => {
            let arguments = Arguments::parse(arguments)?;
            arguments.source()?;
            if arguments.codegen("incremental").is_some() {
                return invalid!("an incremental compilation cannot be shared");
            }
            if !arguments.has("--emit", "dep-info")
                || arguments.values("--emit").any(|list| list.contains('='))
            {
                return invalid!("--emit must ask for dep-info and name no file");
            }
            (Rooted::place_in(arguments.only("--out-dir")?), Some(arguments.stem()?.parse()?))
        }
    };
    match folder {
        Some(folder) if folder.root == Root::Target && !folder.path.is_empty() => {
            let is_temporary = matches!(fields.action.kind(), UnitKind::Test | UnitKind::Doc);
            Ok(OutputArea { folder, stem, is_temporary })
        }
        _ => invalid!("the outputs are outside the target directory"),
    }
}
