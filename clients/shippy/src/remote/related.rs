//! Which blobs are smaller to download for a client that has certain others.

use std::collections::{HashMap, HashSet};

use shippy_api::http::Bundle;
use shippy_unit::{Blob, OutputArea, UnitResult};

/// A program that takes more than this to download is probably too large for a delta.
const MAX_BASE_TRANSFER_BYTES: u64 = 2200 << 10;

/// Programs of one kind have most of their code in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ProgramKind {
    BuildScript,
    Macro,
}

/// What the names in fetched results say about their blobs.
#[derive(Default)]
pub struct Related {
    /// Each `.rlib`, with the `.rmeta` that it contains.
    metadata: HashMap<Blob, Blob>,
    programs: HashMap<Blob, ProgramKind>,
    /// The program of each kind that later ones are compressed against.
    bases: HashMap<ProgramKind, Blob>,
}

impl Related {
    /// `transfer_bytes` gives what a blob takes to download, or 0 if that is not known.
    pub fn note(&mut self, result: &UnitResult, transfer_bytes: impl Fn(Blob) -> u64) {
        for (name, &blob) in &result.files {
            let file_named = |name: String| result.files.get(&name.parse().ok()?);
            let stem = name.as_str().strip_suffix(".rlib");
            let metadata = stem.and_then(|stem| file_named(format!("{stem}.rmeta")));
            self.metadata.extend(metadata.map(|&metadata| (blob, metadata)));
            let kind = match name.as_str() {
                OutputArea::SCRIPT => ProgramKind::BuildScript,
                name if name.ends_with(".so") => ProgramKind::Macro,
                _ => continue,
            };
            if result.dep_info.is_some() && transfer_bytes(blob) <= MAX_BASE_TRANSFER_BYTES {
                self.programs.insert(blob, kind);
            }
        }
    }

    pub fn is_program(&self, blob: &Blob) -> bool {
        self.programs.contains_key(blob)
    }

    pub fn metadata_of(&self, library: Blob) -> Option<Blob> {
        self.metadata.get(&library).copied()
    }

    pub fn base_of(&self, program: Blob) -> Option<Blob> {
        self.bases.get(self.programs.get(&program)?).copied().filter(|base| *base != program)
    }

    /// A request for packed blobs that makes use of those that are held, or that come earlier in it.
    pub fn bundle(
        &mut self,
        blobs: &[Blob],
        deltas: bool,
        is_held: impl Fn(Blob) -> bool,
    ) -> Bundle {
        let (mut bundle, mut earlier) =
            (Bundle { packed: true, ..Bundle::default() }, HashSet::new());
        for &blob in blobs {
            let is_there = |other: &Blob| earlier.contains(other) || is_held(*other);
            bundle.held.extend(self.metadata_of(blob).filter(is_there).map(|it| it.digest));
            match self.base_of(blob).filter(is_there) {
                Some(base) => bundle.bases.extend(deltas.then_some((blob.digest, base.digest))),
                None => self.bases.extend(self.programs.get(&blob).map(|&kind| (kind, blob))),
            }
            bundle.blobs.push(blob.digest);
            earlier.insert(blob);
        }
        bundle
    }
}
