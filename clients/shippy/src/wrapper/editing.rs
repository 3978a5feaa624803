//! Workspace crates, which cargo compiles incrementally: telling an edit from a first build, and
//! ordering the state that a first build leaves out.

use std::path::PathBuf;

use shippy_unit::{Action, Driver, Key, Read, Readings, Root, variables};

use super::Work;
use crate::protocol::Fault;
use crate::store::{Order, OrderFile};

impl Work<'_> {
    pub(super) fn is_edit(&self) -> bool {
        self.unit.incremental.is_some() && self.was_held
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
        let quoting = shippy_run::Remap::new(recipe, layout).for_quoting_in_an_edit();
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
