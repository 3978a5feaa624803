//! Turns what a finished run was seen to read into readings that hold on other machines too.

use std::collections::BTreeSet;
use std::path::Path;

use shippy_unit::{Place, Read, Readings, RelativePath, Root, Value};

use super::Recorder;
use shippy_inputs::{FileStatus, Reason};

/// A file that changed and changed back has new times. Making a hard link changes only its ctime.
fn is_untouched(before: &FileStatus, after: &FileStatus) -> bool {
    let written = |file: &FileStatus| (file.inode, file.bytes, file.modified);
    let is_linked = before.links > 1 || after.links > 1;
    !before.is_file()
        || written(before) == written(after) && (is_linked || before.changed == after.changed)
}

impl Recorder<'_> {
    pub fn finish(mut self) -> Result<Readings, Reason> {
        self.note_c_release();
        self.note_what_counted_no_processors(None);
        self.note(Read::Preloads);
        self.note_the_way_to_what_was_not_temporary();
        self.drop_implied_folders();
        self.generalize_outside_reads();
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        let is_opened = |place: &Place| self.seen.contains_key(&Read::Path(place.clone()));
        let looked = self.seen.keys().filter(|it| matches!(it, Read::Status(at) if is_opened(at)));
        Vec::from_iter(looked.cloned()).iter().for_each(|read| _ = self.seen.remove(read));
        let refused =
            self.refused.into_iter().map(|call| Ok((Read::Refused(call), Value::Provided)));
        let checked = self.seen.into_iter().map(|(read, (value, before))| {
            // It follows from a file and from variables that are checked themselves.
            if matches!(read, Read::Names(_)) {
                return Ok((read, value));
            }
            let (now, after) = self.here.inspect(&read)?;
            match now == value
                && before.zip(after).is_none_or(|(before, after)| is_untouched(&before, &after))
            {
                true => Ok((read, value)),
                false => {
                    Err(Reason(format!("its input {:?} changed while it ran", read.to_string())))
                }
            }
        });
        checked.chain(refused).collect::<Result<_, _>>().map(Readings)
    }

    fn places(&self) -> impl Iterator<Item = (&Place, &Value)> {
        self.seen.iter().filter_map(|(read, (value, _))| Some((read.place()?, value)))
    }

    /// `realpath` and `mkdir -p` look at every folder on the way to something that exists.
    pub fn drop_implied_folders(&mut self) {
        let layout = self.here.layout;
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
        self.seen.retain(|read, (value, _)| !matches!((read, value), (Read::Path(place), Value::Folder) if implied.contains(place)));
    }

    /// An outside path may have been written out in full, or reached from `HOME`, or by climbing from
    /// the package. Nothing shows which, so it is keyed in each of those ways.
    fn generalize_outside_reads(&mut self) {
        let layout = self.here.layout;
        let Some(base) = layout.real(self.here.base) else { return };
        let outside = self.places().filter(|(place, _)| place.is_outside());
        let outside: Vec<_> = outside
            .filter_map(|(place, value)| Some((layout.path(place)?, *value == Value::Absent)))
            .collect();
        let in_full = |path: &Path| {
            Some(Place { root: Root::Machine, path: path_below(path, Path::new("/"))? })
        };
        let absent: BTreeSet<_> =
            outside.iter().filter(|(_, absent)| *absent).map(|(path, _)| path).collect();
        for (path, is_absent) in &outside {
            let climb = |root| {
                let top = layout.real(root)?;
                let shared = top.ancestors().skip(1).find(|folder| path.starts_with(folder))?;
                Some((path_below(path, shared)?, top))
            };
            // It was reached from the target directory only if that is the nearer. From as near, a second
            // run tells the two apart.
            let (from_base, from_target) = (climb(self.here.base), climb(Root::Target));
            let length = |it: &Option<(RelativePath, _)>| it.as_ref().map(|it| it.0.as_str().len());
            let (climbed, above): (_, fn(_) -> _) = match length(&from_target) < length(&from_base)
            {
                true => (from_target, Read::AboveTarget),
                false => (from_base, Read::Above),
            };
            let climbed = climbed.filter(|(rest, _)| {
                *is_absent && self.here.value(&above(rest.clone())) == Ok(Value::Absent)
            });
            let is_search = climbed
                .as_ref()
                .is_some_and(|(rest, top)| absent.contains(&top.with_file_name(rest.as_str())));
            match (in_full(path), is_search) {
                // A search upwards tries other folders from another checkout.
                (Some(place), true) => drop(self.seen.remove(&Read::Path(place))),
                (Some(place), false) if self.here.files.is_dir(path) && self.was_listed(path) => {
                    self.note(Read::Listing(place))
                }
                (Some(place), false) => self.note(Read::Path(place)),
                (None, _) => {}
            }
            match climbed {
                Some((rest, _)) => self.note(above(rest)),
                None if self.belongs_to_a_tool(path, base) => {}
                None => [self.here.base, Root::Target]
                    .into_iter()
                    .for_each(|root| self.note(Read::Location(root))),
            }
        }
    }

    fn was_listed(&self, path: &Path) -> bool {
        self.here
            .layout
            .place(path)
            .is_some_and(|place| self.seen.contains_key(&Read::Listing(place)))
    }

    /// Whether the path is in `/etc` or in the installation of a program that is on `PATH` or that
    /// a variable such as `CMAKE` names, where no climb from a package ends.
    fn belongs_to_a_tool(&self, path: &Path, base: &Path) -> bool {
        let named = self.here.environment.values().filter_map(|value| Path::new(value).parent());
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
