//! Which recipes the box runs, and which runs it publishes.

use std::collections::{BTreeMap, BTreeSet};

use shippy_unit::{
    FileName, Input, Inputs, Invalid, Locations, Place, Read, Readings, Recipe, Record, Root,
    Rooted, Value,
};

/// Refuses a recipe that brings a linker of its own.
pub fn may_run(recipe: &Recipe) -> Result<(), Invalid> {
    let Some(arguments) = recipe.arguments() else { return Ok(()) };
    let mut linkers = arguments.items.iter().filter_map(|item| item.setting("-C", "linker"));
    match linkers.find(|linker| !is_system_program(linker)) {
        Some(linker) => {
            Err(Invalid(format!("its linker {linker:?} is neither a bare name nor a system path")))
        }
        None => Ok(()),
    }
}

fn is_system_program(program: &str) -> bool {
    match program.strip_prefix('/') {
        _ if Rooted(program.into()).contains_root() => false,
        Some(path) => {
            path.parse().is_ok_and(|path| Place { root: Root::Machine, path }.is_system())
        }
        None => program.parse::<FileName>().is_ok(),
    }
}

/// The variables that a run was given and that its key would not cover. It may have found them by
/// walking its environment, so such a run is not published.
pub(super) fn unread(given: &BTreeMap<String, Rooted>, readings: &Readings) -> BTreeSet<String> {
    let is_keyed = |name: &String| {
        matches!(readings.0.get(&Read::Variable(name.clone())), Some(Value::Text(_)))
    };
    given.keys().filter(|name| !is_keyed(name)).cloned().collect()
}

/// Refuses a run whose result would be wrong on another machine, or is not the unit's own. `links` are
/// those among its inputs. One that the key lacks may have led the run past its observer.
pub(super) fn may_publish<'a>(
    recipe: &Recipe,
    mut links: impl Iterator<Item = &'a Place>,
    locations: &Locations,
    record: &Record,
) -> Result<(), Invalid> {
    let is_keyed = |link: &&Place| {
        matches!(record.readings.0.get(&Read::Path((*link).clone())), Some(Value::Link(_)))
    };
    if let Some(link) = links.find(|link| !is_keyed(link)) {
        return Err(Invalid(format!(
            "it was given the link {:?}, and did not read it",
            link.to_string()
        )));
    }
    if let Some(reason) = record.private_reason() {
        return Err(Invalid(format!("the box's run cannot be shared: {reason}")));
    }
    if !locations.match_with(&record.readings) {
        let root = record.readings.bound_to().unwrap_or(Root::Source);
        return Err(Invalid(format!("its output depends on where the {root} folder is")));
    }
    if record.readings.needs_second_run() || !record.readings.0.contains_key(&Read::Preloads) {
        return Err(Invalid("its runner made no second run, and may be of another version".into()));
    }
    record.result.fits(recipe.outputs())
}

/// Whether every honest machine with the box's toolchain and image gives this record: only the compiler
/// ran, with cargo's usual options, on the given files. Any code of a client's could tell one machine from
/// another, and so make an honest worker look like a liar.
pub(super) fn cannot_vary(recipe: &Recipe, inputs: &Inputs, record: &Record) -> bool {
    #[rustfmt::skip]
    const USUAL: &[&str] = &[
        "codegen-units", "debug-assertions", "debuginfo", "embed-bitcode", "extra-filename", "lto",
        "linker-plugin-lto", "metadata", "opt-level", "overflow-checks", "panic", "strip",
    ];
    let Some(arguments) = recipe.arguments() else { return false };
    let is_usual = |item: &shippy_unit::rustc::Item<Rooted>| match item.option {
        "-C" => USUAL.iter().any(|name| item.setting("-C", name).is_some()),
        "--crate-type" => matches!(item.value, "lib" | "rlib"),
        "-L" | "--extern" => {
            let place = item.value.split_once('=').and_then(|(_, path)| Rooted::place_in(path));
            place.is_some_and(|it| it.root == Root::Target)
                || item.option == "--extern" && !item.value.contains('=')
        }
        "--target" => !item.value.contains(['/', '.']),
        other => !matches!(other, "-Z" | "-l" | "--sysroot" | "--test"),
    };
    let is_data = |(place, input): (&Place, &Input)| {
        !matches!(input, Input::Link(_)) && !place.path.name().contains(".so")
    };
    // Dep-info is searched too, because manifests leave out paths such as `/proc/self/maps`.
    let names =
        record.result.dep_info.iter().flat_map(|it| it.0.lines()).filter(|it| !it.starts_with('#'));
    let leaves_the_build = |name: &str| name.starts_with('/') || name.contains("..");
    arguments.values("--crate-type").next().is_some()
        && arguments.items.iter().all(is_usual)
        && !inputs.variables.keys().any(|name| name.starts_with("RUST"))
        && inputs.tree.iter().all(is_data)
        && inputs.locations.is_empty()
        && !names.flat_map(|line| line.split(' ')).any(leaves_the_build)
        && !record.readings.0.iter().any(|(read, value)| {
            matches!(
                (read, value),
                (Read::Path(Place { root: Root::Machine, .. }), Value::File(_))
                    | (Read::Listing(Place { root: Root::Machine, .. }), _)
            )
        })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn compilation(more: &str) -> Recipe {
        let line =
            format!("a.rs --crate-name a --emit dep-info,link --out-dir <~target~>/deps {more}");
        let arguments = line.split(' ').map(|word| Rooted(word.into())).collect();
        let action = shippy_unit::Action::Compile { driver: shippy_unit::Driver::Rustc, arguments };
        let (toolchain, directory) = (shippy_unit::ToolchainId::of_bytes(&[]), Root::Source.into());
        let (source_name, variables, inputs) = Default::default();
        let fields = shippy_unit::RecipeFields {
            toolchain,
            action,
            directory,
            source_name,
            workspace: Default::default(),
            variables,
            inputs,
        };
        fields.try_into().unwrap()
    }

    fn is_deterministic(more: &str, input: (&str, Input), variable: &str, named: &str) -> bool {
        let tree = [(input.0.parse().unwrap(), input.1)].into();
        let inputs = Inputs {
            tree,
            variables: [(variable.into(), Rooted::default())].into(),
            ..Inputs::default()
        };
        let dep_info = Some(Rooted(format!("<~target~>/deps/a.d: a.rs {named}")));
        let result = shippy_unit::UnitResult { dep_info, ..Default::default() };
        cannot_vary(&compilation(more), &inputs, &Record { readings: Readings::default(), result })
    }

    #[test]
    fn only_a_plain_compilation_of_a_library_can_prove_a_lie() {
        let plain = "--crate-type lib -C opt-level=3 -L dependency=<~target~>/deps --extern b=<~target~>/deps/libb.rmeta";
        let library = || ("target/deps/libb.rmeta", Input::Unread);
        assert!(is_deterministic(plain, library(), "NAME", "b.rs"));
        for more in [
            "-L /usr/bin",
            "-L all=<~target~>/..",
            "-Z threads=9",
            "-C llvm-args=x",
            "--crate-type bin",
            "--test",
        ] {
            assert!(
                !is_deterministic(&format!("{plain} {more}"), library(), "NAME", "b.rs"),
                "{more}"
            );
        }
        for input in [
            ("target/deps/libm.so", Input::Unread),
            ("source/b.rs", Input::Link(Rooted::default())),
        ] {
            assert!(!is_deterministic(plain, input, "NAME", "b.rs"));
        }
        assert!(!is_deterministic(plain, library(), "RUSTC_BOOTSTRAP", "b.rs"));
        assert!(!is_deterministic(plain, library(), "NAME", "/proc/self/status"));
    }

    #[test]
    fn only_bare_names_and_system_paths_are_the_boxs_linkers() {
        for linker in ["cc", "aarch64-linux-gnu-gcc", "/usr/bin/clang"] {
            assert!(is_system_program(linker), "{linker}");
        }
        for linker in [
            "",
            "./cc",
            "bin/cc",
            "/tmp/cc",
            "/usr/bin/../../tmp/cc",
            "<~source~>",
            "<~target~>/cc",
        ] {
            assert!(!is_system_program(linker), "{linker}");
        }
    }
}
