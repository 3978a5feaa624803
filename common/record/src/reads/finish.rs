//! Turns a finished run's observed reads into readings that are valid on other machines too.

use std::collections::BTreeSet;
use std::path::Path;

use shippy_inputs::{FileStatus, Uncacheable};
use shippy_unit::{Place, Read, Readings, RelativePath, Root, Value};

use super::Recorder;

/// Compares times too, to catch a change that was reverted. Creating a hard link changes only the ctime.
fn is_untouched(before: &FileStatus, after: &FileStatus) -> bool {
    let written = |file: &FileStatus| (file.inode, file.bytes, file.modified);
    let is_linked = before.links > 1 || after.links > 1;
    !before.is_file()
        || written(before) == written(after) && (is_linked || before.changed == after.changed)
}

impl Recorder<'_> {
    pub fn finish(mut self) -> Result<Readings, Uncacheable> {
        self.note_glibc_version();
        self.flush_cpu_reads(None);
        self.note(Read::Preloads);
        self.reread_refreshed();
        self.note_routes_to_inputs();
        self.drop_implied_folders();
        self.generalize_outside_reads();
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        let is_opened = |place: &Place| self.reads.contains_key(&Read::Path(place.clone()));
        let redundant =
            self.reads.keys().filter(|it| matches!(it, Read::Status(at) if is_opened(at)));
        Vec::from_iter(redundant.cloned()).iter().for_each(|read| _ = self.reads.remove(read));
        let refused =
            self.refused.into_iter().map(|call| Ok((Read::Refused(call), Value::Provided)));
        let checked = self.reads.into_iter().map(|(read, (value, before))| {
            // This value is derived from a file and from variables, which are checked separately.
            if matches!(read, Read::Names(_)) {
                return Ok((read, value));
            }
            let (now, after) = self.context.inspect(&read)?;
            match now == value
                && before.zip(after).is_none_or(|(before, after)| is_untouched(&before, &after))
            {
                true => Ok((read, value)),
                false => Err(Uncacheable(format!(
                    "its input {:?} changed while it ran",
                    read.to_string()
                ))),
            }
        });
        checked.chain(refused).collect::<Result<_, _>>().map(Readings)
    }

    fn places(&self) -> impl Iterator<Item = (&Place, &Value)> + Clone {
        self.reads.iter().filter_map(|(read, (value, _))| Some((read.place()?, value)))
    }

    /// Not for the sandbox, where a claim's sender could pass a forgery off as a library that is not used.
    pub fn drop_rejected_libraries(&mut self) {
        let rejected = self
            .compiler
            .iter()
            .flat_map(|it| it.rejected(self.recipe, self.context, self.places()));
        let rejected = BTreeSet::from_iter(rejected);
        self.reads.retain(|read, _| !read.place().is_some_and(|it| rejected.contains(it)));
    }

    /// Drops directories whose existence other entries imply. `realpath` and `mkdir -p` stat every ancestor.
    pub fn drop_implied_folders(&mut self) {
        let layout = self.context.layout;
        let present = self.places().filter(|(_, value)| **value != Value::Absent);
        let mut implied: BTreeSet<Place> =
            present.flat_map(|(place, _)| place.ancestors()).collect();
        let always = Root::BUILD
            .into_iter()
            .chain([Root::Home])
            .filter_map(|root| layout.real(root).map(Path::to_owned));
        let always = always
            .chain(self.temporary.implied())
            .chain(layout.path(&self.recipe.outputs().folder));
        for folder in always.chain(layout.path(&self.recipe.directory)) {
            implied.extend(folder.ancestors().filter_map(|folder| layout.place(folder)));
        }
        self.reads.retain(|read, (value, _)| !matches!((read, value), (Read::Path(place), Value::Folder) if implied.contains(place)));
    }

    /// A path outside the build may have been written as absolute, relative to `HOME`, or found by going up
    /// from the package. The call does not show which, so the path is keyed in each of those ways.
    fn generalize_outside_reads(&mut self) {
        let layout = self.context.layout;
        let Some(base) = layout.real(self.context.base) else { return };
        // git finds its configuration through `HOME` or by an absolute path, and never by going up.
        let outside =
            self.places().filter(|(it, _)| it.is_outside() && !self.git_configuration.contains(it));
        let outside: Vec<_> = outside
            .filter_map(|(place, value)| Some((layout.path(place)?, *value == Value::Absent)))
            .collect();
        let absolute = |path: &Path| {
            Some(Place { root: Root::Machine, path: path_below(path, Path::new("/"))? })
        };
        let absent: BTreeSet<_> =
            outside.iter().filter(|(_, absent)| *absent).map(|(path, _)| path).collect();
        for (path, is_absent) in &outside {
            let from_ancestor = |root| {
                let top = layout.real(root)?;
                let shared = top.ancestors().skip(1).find(|folder| path.starts_with(folder))?;
                Some((path_below(path, shared)?, top))
            };
            // Prefer the target directory only if it is nearer. On a tie, a second run tells the two apart.
            let (from_base, from_target) =
                (from_ancestor(self.context.base), from_ancestor(Root::Target));
            let length = |it: &Option<(RelativePath, _)>| it.as_ref().map(|it| it.0.as_str().len());
            let (upward, above): (_, fn(_) -> _) = match length(&from_target) < length(&from_base) {
                true => (from_target, Read::AboveTarget),
                false => (from_base, Read::Above),
            };
            let upward = upward.filter(|(rest, _)| {
                *is_absent && self.context.value(&above(rest.clone())) == Ok(Value::Absent)
            });
            let is_search = upward
                .as_ref()
                .is_some_and(|(rest, top)| absent.contains(&top.with_file_name(rest.as_str())));
            match (absolute(path), is_search) {
                // An upward search tries different absolute paths from another checkout.
                (Some(place), true) => drop(self.reads.remove(&Read::Path(place))),
                (Some(place), false)
                    if self.context.files.is_dir(path) && self.was_listed(path) =>
                {
                    self.note(Read::Listing(place))
                }
                (Some(place), false) => self.note(Read::Path(place)),
                (None, _) => {}
            }
            match upward {
                Some((rest, _)) => self.note(above(rest)),
                None if self.is_in_tool_prefix(path, base) => {}
                None => [self.context.base, Root::Target]
                    .into_iter()
                    .for_each(|root| self.note(Read::Location(root))),
            }
        }
    }

    pub(super) fn was_listed(&self, path: &Path) -> bool {
        self.place(path).is_some_and(|place| self.reads.contains_key(&Read::Listing(place)))
    }

    /// Whether the path is in `/etc`, or in the install prefix of a program that is on `PATH` or named by a
    /// variable such as `CMAKE`. Going up from a package does not lead there.
    fn is_in_tool_prefix(&self, path: &Path, base: &Path) -> bool {
        let named = self.context.environment.values().filter_map(|value| Path::new(value).parent());
        let named = named.filter(|folder| folder.is_absolute() && folder.ends_with("bin"));
        let folders = self.search_path.values().map(AsRef::as_ref).chain(named);
        let installations = folders.flat_map(|folder: &Path| folder.ancestors().take(2));
        installations
            .chain([Path::new("/etc")])
            .any(|folder| path.starts_with(folder) && !base.starts_with(folder))
    }
}

fn path_below(path: &Path, folder: &Path) -> Option<RelativePath> {
    path.strip_prefix(folder).ok()?.to_str()?.parse().ok()
}
