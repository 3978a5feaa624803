//! The user's own crates and scripts, which build on their earlier work: telling an edit from a first
//! build, and ordering the incremental state that a first build leaves out.

use std::collections::HashSet;
use std::path::PathBuf;

use shippy_unit::{Action, Driver, Key, Read, Readings, Root, UnitResult, variables};

use super::{Work, roots::VENDOR};
use crate::protocol::Fault;
use crate::store::{Order, OrderFile};

impl Work<'_> {
    pub(super) fn is_edit(&self) -> bool {
        match self.is_script() {
            true => self.is_editable() && self.has_earlier_outputs(),
            false => self.unit.incremental.is_some() && self.was_held,
        }
    }

    /// Whether restoring this result would remove something that cargo would leave to an edited script.
    pub(super) fn would_discard_work(&self, result: &UnitResult) -> bool {
        let folder = &self.unit.recipe.outputs().folder;
        self.is_script() && self.is_edit() && {
            let restored = result.files.keys().chain(&result.folders).map(|it| folder.join(it));
            let restored = HashSet::<_>::from_iter(restored);
            self.files_below(folder).iter().any(|present| !restored.contains(present))
        }
    }

    /// Whether the package is in the workspace or is a path dependency.
    fn is_editable(&self) -> bool {
        let recipe = &self.unit.recipe;
        recipe.directory.root == Root::Source
            && recipe.source_name.as_ref().is_none_or(|name| name.as_str() != VENDOR)
    }

    fn has_earlier_outputs(&self) -> bool {
        let folder = self.unit.path(&self.unit.recipe.outputs().folder);
        folder.read_dir().is_ok_and(|mut entries| entries.next().is_some())
            && !shippy_record::has_a_restored_build_tree(&folder)
    }

    fn order_file(&self) -> Option<OrderFile> {
        Some(self.store.order_file(&self.unit.dep_info()?))
    }

    pub(super) fn cancel_priming(&self) {
        let _ = self.order_file().map(|file| file.remove());
    }

    /// A unit that the target directory held before has its state, or an order that this one replaces.
    pub(super) fn order_priming(&self, key: Key, readings: &Readings) {
        let file =
            self.order_file().filter(|_| self.session.prime && self.unit.incremental.is_some());
        let file = file.filter(|file| !self.was_held || file.exists());
        if let Some((file, order)) = file.and_then(|file| Some((file, self.order(key, readings)?)))
        {
            self.unless_faulty(Fault::LocalStore, self.store.place_order(&file, &order));
        }
    }

    fn order(&self, key: Key, readings: &Readings) -> Option<Order> {
        let (recipe, layout) = (&self.unit.recipe, &self.unit.layout);
        let incremental = layout.rooted(self.unit.incremental.as_ref()?)?.place()?;
        let Action::Compile { driver, .. } = &recipe.action else { return None };
        let given = self.call.command.iter().skip(1 + usize::from(*driver == Driver::Clippy));
        // No secret is written down, and no jobserver outlives its build.
        let is_needed = |name: &str| {
            recipe.covers_variable(name)
                || variables::belongs_to_machine(name) && !name.ends_with("FLAGS")
                || readings.0.contains_key(&Read::Variable(name.into()))
                    && !variables::looks_secret(name)
        };
        let variables = self.unit.environment.iter().filter_map(|(name, value)| {
            Some((name.to_str().filter(|it| is_needed(it))?.into(), value.to_str()?.into()))
        });
        let roots = Root::BUILD.into_iter().chain([Root::Home]);
        let quoting = shippy_record::Remap::new(recipe, layout).for_quoting_in_an_edit();
        let given = given.map(|it| it.to_str().map(String::from)).chain(quoting.map(Some));
        Some(Order {
            rustc: self.unit.rustc.clone(),
            driver: *driver,
            arguments: given.collect::<Option<_>>()?,
            directory: self.unit.path(&recipe.directory),
            variables: variables.collect(),
            roots: roots.filter_map(|it| Some((it, PathBuf::from(layout.given(it)?)))).collect(),
            base: recipe.directory.root,
            outputs: recipe.outputs().clone(),
            incremental: (incremental.root == Root::Target).then_some(incremental.path)?,
            recipe: self.recipe_digest,
            key,
        })
    }
}
