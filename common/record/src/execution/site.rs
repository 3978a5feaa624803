//! Making a documentation site in the sandbox, and its one output.

use std::path::Path;
use std::time::{Duration, Instant};

use shippy_blobs::{folder_archive, hash_file};
use shippy_inputs::Uncacheable;
use shippy_unit::{Blob, DocumentedCrate, Key, Locations, Readings, Record, Site, UnitResult};

use super::Sandboxed;
use crate::remove_tree;

/// Archives the site in `folder` to a new file in `to`, and gives the result that has that file.
pub fn archive_site(folder: &Path, to: &Path, took: Duration) -> Result<UnitResult, Uncacheable> {
    let archive = to.join(Site::ARCHIVE);
    folder_archive::pack(folder, &archive)?;
    let blob = Blob { digest: hash_file(&archive)?, executable: false };
    Ok(UnitResult {
        files: [(Site::ARCHIVE.parse()?, blob)].into(),
        milliseconds: took.as_millis().try_into().unwrap_or(u32::MAX),
        ..UnitResult::default()
    })
}

impl Sandboxed<'_> {
    /// Each crate must arrive at the key that the recipe has for it. The site's own key rests on those.
    pub(super) fn run_site(&self, site: &Site) -> Result<Record, Uncacheable> {
        let (start, mut readings) = (Instant::now(), Readings::default());
        for DocumentedCrate { recipe, variables, key } in &site.crates {
            let locations = &Locations::default();
            let record =
                Sandboxed { recipe, variables, locations, hides_rust_src: false, ..*self }.run()?;
            if Key::new(recipe.digest(), &record.readings) != *key
                || record.readings.needs_second_run()
            {
                let package = recipe.package();
                return Err(Uncacheable(format!(
                    "rustdoc read something else for {package:?} here"
                )));
            }
            if let Some(why) = record.private_reason() {
                return Err(Uncacheable(why));
            }
            readings.0.extend(Site::part_of(&record.readings));
            if self.scratch.exists() {
                remove_tree(self.scratch)?;
            }
        }
        readings.0.extend(self.locations.readings());
        let folder =
            self.layout.path(&self.recipe.outputs().folder).ok_or("the run has no target")?;
        Ok(Record { readings, result: archive_site(&folder, &folder, start.elapsed())? })
    }
}
