//! What a second run without git's configuration shows about a script that read it.

use std::collections::BTreeSet;

use shippy_unit::{Place, Read, Readings, Record, Root, Value};

use super::{Outcome, SecondRun};
use crate::Execution;

impl SecondRun {
    /// Git's configuration, if these runs opened none of it, and nothing private in its place. They have
    /// another home, so they name a file in the first run's by its absolute path.
    pub(super) fn unneeded(
        &self,
        first: &Execution,
        record: &Record,
        repeats: &[Outcome],
    ) -> impl Iterator<Item = (Read, Value)> {
        let path = |place: &Place| first.here.layout.path(place);
        let hidden = BTreeSet::from_iter(self.git_configuration.iter().filter_map(path));
        let present = record.readings.0.iter().filter(|(_, value)| **value != Value::Absent);
        let known = BTreeSet::from_iter(present.filter_map(|(read, _)| path(read.place()?)));
        // A checkout that was not moved also has the files that git ignores.
        let is_in_place = record.readings.0.contains_key(&Read::Location(Root::Source));
        let is_harmless = |(read, value): (&Read, &Value)| {
            let Some((place, path)) = read.place().and_then(|it| Some((it, path(it)?))) else {
                return true;
            };
            let is_public = read.private_reason(value).is_none()
                && !(is_in_place && place.root == Root::Source);
            matches!(value, Value::Absent | Value::BehindAFile | Value::Folder)
                || !hidden.contains(&path) && (known.contains(&path) || is_public)
        };
        let is_unused = repeats.iter().flat_map(|it| &it.readings.0).all(is_harmless);
        let files = self.git_configuration.iter().filter(move |_| is_unused);
        files.map(|it| (Read::Unneeded(it.clone()), Value::Provided))
    }

    /// What decided which configuration git found, and which parts of it held.
    pub(super) fn reads_behind_git_configuration(
        &self,
        first: &Execution,
        readings: &Readings,
    ) -> impl Iterator<Item = Read> + use<> {
        // It can hold for some directories only.
        let is_conditional = |file: &Place| {
            let text = first.here.layout.path(file).map(|it| first.here.files.searched_text(&it));
            let text = String::from_utf8_lossy(&text.unwrap_or_default()).to_ascii_lowercase();
            text.contains("[includeif") || text.contains("[safe")
        };
        // A run that needed it may have named it by its absolute path.
        let is_needed_in_home = |file: &Place| {
            file.root == Root::Home && !readings.0.contains_key(&Read::Unneeded(file.clone()))
        };
        let files = || self.git_configuration.iter();
        let location = files().any(is_conditional).then_some(first.recipe.directory.root);
        let home = files().any(is_needed_in_home).then(|| Read::Variable("HOME".into()));
        location.map(Read::Location).into_iter().chain(home)
    }
}
