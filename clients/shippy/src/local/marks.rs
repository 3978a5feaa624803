//! Marks: a table of flags, each named by a digest, such as "the box has this file".
//!
//! The table forgets its oldest entries. A forgotten mark costs an upload, or keeps a unit on this
//! machine.

use std::io;

use shippy_inputs::Table;
use shippy_unit::{Digest, RecipeId};

use super::{Store, open_shared};

/// Maps each mark that is set to the recipe of the unit that set it.
pub struct Marks(Table);

impl Marks {
    const CLEAR: Digest = Digest([0; 32]);

    pub fn setter(&self, mark: Digest) -> Option<RecipeId> {
        self.0.get(mark).filter(|recipe| *recipe != Self::CLEAR).map(|recipe| RecipeId(recipe.0))
    }

    pub fn has(&self, mark: Digest) -> bool {
        self.setter(mark).is_some()
    }

    pub fn set(&self, marks: &[Digest], recipe: RecipeId) {
        let new = marks.iter().filter(|mark| self.setter(**mark) != Some(recipe));
        new.for_each(|mark| self.0.set(*mark, Digest(recipe.0)));
    }

    pub fn clear(&self, mark: Digest) {
        self.0.set(mark, Self::CLEAR);
    }
}

impl Store {
    pub fn marks(&self) -> io::Result<Marks> {
        open_shared(&self.folder.join("marks")).map(Table::over).map(Marks)
    }
}
