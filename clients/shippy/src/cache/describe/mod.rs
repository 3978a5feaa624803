//! Turns cargo's command into a recipe.

mod hooked;
mod repository;
mod roots;
mod toolchain;
mod user_remap;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use shippy_inputs::{FileView, Layout, Uncacheable};
use shippy_record::{FLAGS_VARIABLE, REMAP_OPTION};
use shippy_unit::rustc::Arguments;
use shippy_unit::{Action, Driver, Place, Recipe, RecipeFields, Root, Rooted, UnitKind};

use super::{Context, Unit, deferred, launcher, share};
use crate::{cargo::Call, remote::protocol};
pub use hooked::target_of_rustdoc;
pub use roots::VENDOR;
use roots::{RootHints, Roots};
pub use toolchain::Toolchain;

/// An error is the reason to bypass the unit.
pub fn describe(cx: &Context) -> Result<Unit, Uncacheable> {
    let Context { call, session, store, link, .. } = cx;
    let mut unit = match call.kind {
        UnitKind::Compile => compilation(cx),
        UnitKind::Script => script_run(cx),
        UnitKind::Test => hooked::test(cx),
        UnitKind::Doc | UnitKind::Site => {
            hooked::rustdoc(cx, |arguments| Action::Doc { arguments })
        }
    }?;
    log::debug!("described {} ({}) as recipe {}", call.package(), call.report_kind(), unit.id);
    unit.set_environment(call);
    unit.was_built = deferred::was_built(&unit);
    unit.starts_afresh = session.is_ci;
    deferred::note_dependencies(cx, &unit);
    if session.has_box {
        let root = unit.layout.given(Root::Toolchain).map(Into::into);
        let (digest, (cargo, flags)) =
            (unit.recipe.toolchain, session.cargo.as_ref().map(|it| (it.id, it.flags)).unzip());
        unit.box_id = link.catch_up(protocol::Toolchain { root, digest, cargo, flags });
        share::forget_earlier_run(store, &unit);
    }
    Ok(unit)
}

/// Replaces roots' paths in `text` with their marks. An error says `what`, as the text may be a secret.
fn rooted(layout: &Layout, text: &OsStr, what: &str) -> Result<Rooted, Uncacheable> {
    text.to_str()
        .and_then(|text| layout.rooted(text))
        .ok_or_else(|| Uncacheable(format!("{what} is not UTF-8, or has one of shippy's marks")))
}

fn compilation(cx: &Context) -> Result<Unit, Uncacheable> {
    let Context { call, store, .. } = cx;
    let driver = if call.is_clippy() { Driver::Clippy } else { Driver::Rustc };
    let (rustc, given) = call.command[usize::from(driver == Driver::Clippy)..]
        .split_first()
        .ok_or("it names no compiler")?;
    if given.first().is_some_and(|second| Path::new(second).ends_with("rustc")) {
        return Err(Uncacheable(format!("it goes through the workspace wrapper {rustc:?}")));
    }
    let toolchain = Toolchain::of(rustc, call, &store.memo)?;
    if driver == Driver::Clippy
        && call.directory.join(&call.command[0]).canonicalize()?.parent()
            != toolchain.rustc.parent()
    {
        return Err("clippy is from another toolchain than rustc".into());
    }
    let given: Option<Vec<_>> = given.iter().map(|it| it.to_str()).collect();
    let given = given.ok_or("an argument is not UTF-8")?;
    let given = Arguments::parse(&given)?;
    let source = Path::new(given.source()?);
    // Cargo names a source by a relative path exactly when it runs rustc from the workspace's root.
    let checkout = source.is_relative().then(|| roots::as_cargo_spells_it(call, &call.directory));
    let outputs = Path::new(given.only("--out-dir")?);
    let (platform, has_user_remapping) =
        (given.values("--target").last(), given.values(REMAP_OPTION).next().is_some());
    let roots =
        RootHints { checkout, outputs, platform, has_user_remapping }.roots(cx, &toolchain)?;
    let layout = &roots.layout;

    let kept = given.without(|item| {
        item.option == "--diagnostic-width" || item.setting("-C", "incremental").is_some()
    });
    let kept = user_remap::portable(&Vec::from_iter(kept.copied()), layout)?;
    let arguments = kept.iter().map(|it| rooted(layout, it.as_ref(), "an argument"));
    let arguments = arguments.collect::<Result<_, _>>()?;
    let builder = RecipeBuilder { call, files: cx, toolchain, roots };
    let inputs = given.externs().map(Path::new).chain([source]);
    Ok(Unit {
        unkeyed_arguments: given
            .without(|item| !["--diagnostic-width", REMAP_OPTION].contains(&item.option))
            .map(|it| it.to_string())
            .collect(),
        incremental: given.codegen("incremental").map(String::from),
        ..builder.finish(Action::Compile { driver, arguments }, inputs)?
    })
}

fn script_run(cx: &Context) -> Result<Unit, Uncacheable> {
    let Context { call, store, .. } = cx;
    let needed = |name| {
        call.variable(name).ok_or_else(|| Uncacheable(format!("{name} is not set, or not UTF-8")))
    };
    let script = Path::new(&call.command[0]);
    let toolchain = Toolchain::of(needed("RUSTC")?.as_ref(), call, &store.memo)?;
    let checkout = launcher::checkout_of(script, roots::package_folder(call)?);
    let outputs = needed("OUT_DIR")?.as_ref();
    let has_user_remapping =
        call.variable(FLAGS_VARIABLE).is_some_and(|it| it.contains(REMAP_OPTION));
    let hints =
        RootHints { checkout, outputs, platform: call.variable("TARGET"), has_user_remapping };
    let roots = hints.roots(cx, &toolchain)?;
    let builder = RecipeBuilder { call, files: cx, toolchain, roots };
    let program = builder.place(script).ok_or("the script is not in the target directory")?;
    builder.finish(Action::Script { program }, [script].into_iter())
}

/// The part of describing that all kinds of unit have in common.
struct RecipeBuilder<'a> {
    call: &'a Call,
    files: &'a dyn FileView,
    toolchain: Toolchain,
    roots: Roots,
}

impl RecipeBuilder<'_> {
    fn place(&self, path: &Path) -> Option<Place> {
        let rooted = self.roots.layout.rooted(self.call.directory.join(path).to_str()?)?;
        rooted.place().filter(|place| place.root.is_supplied())
    }

    /// A variable's value as the recipe has it.
    fn keyed(&self, name: &str, value: &OsStr) -> Result<Rooted, Uncacheable> {
        let Some(flags) = value.to_str().filter(|_| name == FLAGS_VARIABLE) else {
            return rooted(&self.roots.layout, value, name);
        };
        let flags = user_remap::portable(&Vec::from_iter(flags.split('\x1f')), &self.roots.layout)?;
        rooted(&self.roots.layout, flags.join("\x1f").as_ref(), name)
    }

    fn finish<'p>(
        self,
        action: Action,
        files: impl Iterator<Item = &'p Path>,
    ) -> Result<Unit, Uncacheable> {
        let mut inputs = BTreeMap::new();
        // A file that has no place is still keyed, when the run reads it.
        for (place, path) in files.filter_map(|path| Some((self.place(path)?, path))) {
            // A deferred file is known by its real path.
            let real = self.roots.layout.path(&place).filter(|_| place.root == Root::Target);
            let path = &real.unwrap_or_else(|| self.call.directory.join(path));
            let blob = self.files.stat(path).and_then(|status| self.files.content(path, &status));
            let blob =
                blob.map_err(|error| Uncacheable(format!("cannot read {path:?}: {error}")))?;
            inputs.insert(place, blob);
        }
        let names =
            self.call.environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value)));
        let variables = names.filter(|(name, _)| action.covers_variable(name));
        let variables = variables.map(|(name, value)| Ok((name.into(), self.keyed(name, value)?)));
        let directory = self.roots.layout.place(&self.call.directory);
        let fields = RecipeFields {
            toolchain: self.toolchain.digest,
            variables: variables.collect::<Result<_, Uncacheable>>()?,
            action,
            directory: directory.ok_or("the working directory is not UTF-8")?,
            source_name: self.roots.source_name,
            workspace: self.roots.workspace,
            inputs,
        };
        let recipe = Recipe::try_from(fields)?;
        let (id, layout, rustc) = (recipe.digest(), self.roots.layout, self.toolchain.rustc);
        let (environment, unkeyed_arguments, incremental, was_built, box_id) = Default::default();
        Ok(Unit {
            recipe,
            id,
            layout,
            environment,
            rustc,
            unkeyed_arguments,
            incremental,
            was_built,
            starts_afresh: false,
            box_id,
        })
    }
}
