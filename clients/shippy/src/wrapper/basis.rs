//! Remembering what a unit rested on, and finding what its earlier runs did.

use std::collections::BTreeSet;
use std::fs;

use shippy_record::{instructions, named_files, named_variables};
use shippy_unit::rustc::Item;
use shippy_unit::{Digest, Key, Read, Readings, Root, Rooted, Value, variables};

use super::{Work, describe};
use crate::protocol::Fault;
use crate::store::Basis;

/// A variable's value is kept only as a digest.
pub fn veiled(read: &Read, value: Value) -> Value {
    match (read, &value) {
        (Read::Variable(_), Value::Text(text)) => Value::Opaque(Digest::of_value("veil", text)),
        _ => value,
    }
}

/// The flag, up to a value that may be a secret: one named like it, one for the code, or one with a URL.
fn shown(Item { option, value, .. }: &Item<Rooted>) -> String {
    let is_hidden = |name: &&str| {
        variables::looks_secret(name)
            || matches!(*option, "--cfg" | "--env-set") && *name != "feature"
            || value.contains("://")
    };
    match value.match_indices('=').map(|(end, _)| &value[..end]).find(is_hidden) {
        Some(name) if !name.contains("://") => format!("{option} {name}=…"),
        None if !value.contains("://") => format!("{option} {value}").trim_end().into(),
        _ => format!("{option} …"),
    }
}

impl Work<'_> {
    pub(super) fn cargos(&self, variable: &str) -> &str {
        self.call.variable(variable).unwrap_or_default()
    }

    /// Names for this unit, each wider than the last. The first two hold in this target directory alone.
    fn names(&self) -> [Digest; 4] {
        let (recipe, target) = (&self.unit.recipe, self.unit.layout.real(Root::Target));
        let unit = (recipe.package(), self.cargos("CARGO_CRATE_NAME"), describe::kind(self.call));
        let arguments = recipe.arguments();
        // A crate is often built twice, for scripts and for the program.
        let level =
            arguments.as_ref().map(|it| ["opt-level", "debuginfo"].map(|name| it.codegen(name)));
        let variant =
            (self.cargos("CARGO_PKG_VERSION"), recipe.outputs().folder.path.first(), level);
        [
            Digest::of_value("slot", &(target, recipe.outputs())),
            Digest::of_value("here", &(target, unit, variant)),
            Digest::of_value("variant", &(unit, variant)),
            Digest::of_value("unit", &unit),
        ]
    }

    /// What this target directory held in the unit's place, or else what its nearest kin rested on.
    pub(super) fn earlier_bases(&self) -> Vec<Basis> {
        let Ok(lineage) = self.store.lineage() else { return Vec::new() };
        let ([slot, kin @ ..], mut seen) = (self.names(), BTreeSet::new());
        if let Some(own) = lineage.last(slot).and_then(|it| self.store.basis(it)) {
            return vec![own];
        }
        // Another version or variant in this same build is no forerunner.
        let is_earlier = |it: &Digest| lineage.build_of(*it) != Some(self.session.build());
        let kin = kin.into_iter().filter_map(|name| lineage.last(name));
        let kin = kin.filter(|it| seen.insert(*it) && is_earlier(it));
        kin.filter_map(|it| self.store.basis(it)).collect()
    }

    pub(super) fn basis(&self, read: Readings) -> Basis {
        let recipe = &self.unit.recipe;
        let printed = self.unit.layout.rooted(&self.printed_by_script()).unwrap_or_default().0;
        let told =
            Vec::from_iter(instructions(&printed).filter(|(name, _)| name.starts_with("rustc-")));
        let follows_from_others = |item: &Item<Rooted>| {
            let value = item.setting("-C", "link-arg").unwrap_or(item.value);
            matches!(item.option, "" | "--extern")
                || ["metadata", "extra-filename"].iter().any(|it| item.setting("-C", it).is_some())
                || Rooted(value.into()).names(Root::Target)
                || told.iter().any(|(_, it)| *it == value)
        };
        let items = recipe.arguments().map(|it| it.items).unwrap_or_default();
        let items = Vec::from_iter(items.into_iter().filter(|item| !follows_from_others(item)));
        let inputs = recipe
            .inputs
            .iter()
            .map(|(place, blob)| (Read::Path(place.clone()), Value::File(*blob)));
        let variables = recipe.variables.iter().filter(|(_, value)| !value.names_a_root());
        let variables = variables
            .map(|(name, value)| (Read::Variable(name.clone()), Value::Text(value.clone())));
        let veil = |(read, value)| {
            let value = veiled(&read, value);
            (read, value)
        };
        Basis {
            recipe: self.recipe_digest,
            toolchain: recipe.toolchain,
            version: self.cargos("CARGO_PKG_VERSION").into(),
            flags: items.iter().filter(|item| item.option != "--check-cfg").map(shown).collect(),
            flags_digest: Digest::of_value(
                "flags",
                &Vec::from_iter(items.iter().map(|it| it.arguments)),
            ),
            instructions: Digest::of_value("instructions", &told),
            given: Readings(inputs.chain(variables).map(veil).collect()),
            read: Readings(read.0.into_iter().map(veil).collect()),
        }
    }

    fn remember(&self, name: Digest, basis: Option<Basis>, names: &[Digest]) {
        let kept = basis.map_or(Ok(()), |basis| self.store.keep_basis(name, &basis));
        if let (Some(()), Ok(lineage)) =
            (self.unless_faulty(Fault::LocalStore, kept), self.store.lineage())
        {
            lineage.set_build_of(name, self.session.build());
            lineage.point(names, name);
        }
    }

    pub(super) fn remember_result(&self, key: Key, readings: &Readings) {
        let basis = (!self.store.has_basis(key.hint())).then(|| self.basis(readings.clone()));
        self.remember(key.hint(), basis, &self.names());
    }

    /// An edited crate is not observed. It read what it did before, and what its dep-info names.
    pub(super) fn remember_edit(&self, earlier: Option<Basis>) {
        let reads = earlier
            .into_iter()
            .flat_map(|it| it.read.0.into_keys())
            .chain(self.named_in_dep_info());
        let values = BTreeSet::from_iter(reads).into_iter().filter_map(|read| {
            let value = self.here().value(&read).ok()?;
            Some((read, value))
        });
        let names = self.names();
        self.remember(names[0], Some(self.basis(Readings(values.collect()))), &names[..2]);
    }

    pub(super) fn named_in_dep_info(&self) -> Vec<Read> {
        let text =
            self.unit.dep_info().and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        let files = named_files(&text).filter_map(|name| {
            self.unit.layout.place(&self.call.directory.join(name).canonicalize().ok()?)
        });
        let names = named_variables(&text).map(|(name, _)| name);
        let names =
            names.filter(|it| variables::can_be_keyed(it) && !self.unit.recipe.covers_variable(it));
        files.map(Read::Path).chain(names.map(Read::Variable)).collect()
    }
}
