//! Writing a plan, and opening one.
//!
//! A key is the right to fetch its result, and anyone may read a plan. So each key is sealed with what
//! its unit read outside the target directory, and with the keys of the units that it was built from.
//! Whoever can open a step could have built it.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use shippy_api::http::{Plan, PlanStep, UnitKey};
use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_unit::{Digest, Hint, Key, Manifest, Place, Read, RelativePath, Root};

use super::name::{PlanInputs, Workspace};
use crate::cargo::{self, CargoProcess};
use crate::remote::protocol::{PlanUnit, Toolchain};
use crate::{local::Store, logging::OrLog};

/// A stranger's plan can name every file of the system. Steps that are not open after this long are
/// skipped.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);

/// The values that plans are sealed with here.
pub struct Seals {
    pub workspace: Workspace,
    store: Store,
    /// The layout's source root is the workspace's.
    layout: Layout,
    environment: Environment,
    flags: Option<Digest>,
    started: SystemTime,
    /// The digest of each value that has been needed.
    values: HashMap<Read, Digest>,
}

/// A step that would come out the same here.
pub struct OpenStep {
    pub unit: UnitKey,
    /// The earlier open steps that it is built from.
    pub after: Vec<usize>,
}

type Seen = Vec<(Read, Digest)>;

fn xor(one: Digest, other: Digest) -> Digest {
    Digest(std::array::from_fn(|at| one.0[at] ^ other.0[at]))
}

impl Seals {
    pub fn new(inputs: &PlanInputs, toolchain: &Toolchain, store: Store) -> Result<Option<Self>> {
        let Some(workspace) = inputs.workspace(toolchain) else { return Ok(None) };
        // rustup and subcommands add variables on the way to the cargo that builds.
        let of_cargo =
            toolchain.cargo.and_then(|id| CargoProcess::with_id(id).ok()?.environment().ok());
        let environment = of_cargo.unwrap_or_else(|| inputs.environment.clone());
        let others = [
            (Root::Source, Some(workspace.root.clone())),
            (Root::Toolchain, toolchain.root.clone()),
            (Root::Home, environment.get(std::ffi::OsStr::new("HOME")).map(PathBuf::from)),
        ];
        let others = others.into_iter().filter_map(|(root, path)| Some((root, path?)));
        let layout = Layout::new(
            others.chain(cargo::package_roots(&inputs.cargo_home, inputs.mirror.as_deref())),
        )?;
        Ok(Some(Self {
            workspace,
            store,
            layout,
            environment,
            flags: toolchain.flags,
            started: inputs.started,
            values: HashMap::new(),
        }))
    }

    /// What a key is XORed with. `None` if one of the reads is of something private, so that no plan
    /// confirms a guess at that.
    fn pad(&mut self, hint: Hint, reads: &[&Read], after: &[Key]) -> Option<Digest> {
        let (layout, environment, memo) = (&self.layout, &self.environment, &self.store.memo);
        let new = reads.iter().copied().filter(|read| !self.values.contains_key(read)).cloned();
        let here = BuildContext { layout, environment, files: memo, base: Root::Source };
        let found = here.shareable_readings(&Manifest(new.collect()))?.0.into_iter();
        self.values.extend(found.map(|(read, value)| (read, Digest::of_value("value", &value))));
        let mut hasher = blake3::Hasher::new_derive_key("shippy seal 1");
        let values = reads.iter().map(|read| self.values[read].0);
        for digest in [self.workspace.names.family.0, hint.0]
            .into_iter()
            .chain(values)
            .chain(after.iter().map(|it| it.0.0))
        {
            hasher.update(&digest);
        }
        Some(hasher.finalize().into())
    }

    /// The steps that would come out the same here, in order.
    pub fn open(&mut self, plan: &Plan) -> Vec<OpenStep> {
        let (start, mut opened) = (Instant::now(), Vec::<OpenStep>::new());
        // Where each step of the plan is in `opened`.
        let mut positions = Vec::<Option<usize>>::new();
        let mut is_used = HashMap::new();
        for step in plan.steps.iter().take_while(|_| start.elapsed() < OPEN_TIMEOUT) {
            let after: Option<Vec<_>> = step.after.iter().map(|&at| *positions.get(at)?).collect();
            let reads = step.reads.iter().map(|&at| {
                plan.reads.get(at).filter(|read| {
                    *is_used.entry(at).or_insert_with(|| self.workspace.may_make(read))
                })
            });
            let open = reads.collect::<Option<Vec<_>>>().zip(after).and_then(|(reads, after)| {
                let keys = Vec::from_iter(after.iter().map(|&at| opened[at].unit.key));
                let key = Key(xor(self.pad(step.hint, &reads, &keys)?, step.sealed));
                let unit = UnitKey { recipe: step.recipe, key };
                (key.hint() == step.hint).then_some(OpenStep { unit, after })
            });
            positions.push(open.is_some().then_some(opened.len()));
            opened.extend(open);
        }
        opened
    }

    /// `units` are shared, and in the order that they started. One that is built on a unit
    /// which is not among them is left out.
    pub fn write(&mut self, units: &[PlanUnit]) -> Plan {
        let (mut steps, mut keys) = (Vec::new(), Vec::new());
        let (mut providers, mut positions) = (HashMap::new(), BTreeMap::new());
        for unit in units {
            let provider =
                |marks: &[Digest]| marks.iter().find_map(|mark| providers.get(mark).copied());
            let after: Option<Vec<usize>> =
                unit.needs.iter().map(|it| provider(&it.marks)).collect();
            let Some((after, (reads, seen))) =
                after.and_then(|it| Some((it, self.reads_of(unit)?)))
            else {
                continue;
            };
            let (UnitKey { recipe, key }, earlier) =
                (unit.keyed, Vec::from_iter(after.iter().map(|&at| keys[at])));
            let hint = key.hint();
            let Some(pad) = self.pad(hint, &Vec::from_iter(&reads), &earlier) else { continue };
            // A seal made of other values than the unit's would give its key to whoever has those.
            let is_same = |(read, value): &(Read, Digest)| match read {
                Read::Variable(name) => PlanUnit::variable(&self.environment, name) == *value,
                _ => self.values.get(read) == Some(value),
            };
            if unit.flags != self.flags || !seen.iter().all(is_same) {
                continue;
            }
            let mut step =
                PlanStep { recipe, hint, sealed: xor(pad, key.0), reads: Vec::new(), after };
            for read in reads {
                let next = positions.len();
                step.reads.push(*positions.entry(read).or_insert(next));
            }
            providers.extend(unit.provides.iter().map(|mark| (*mark, steps.len())));
            keys.push(key);
            steps.push(step);
        }
        let reads = BTreeMap::from_iter(positions.into_iter().map(|(read, at)| (at, read)));
        Plan { reads: reads.into_values().collect(), steps }
    }

    /// Whether a file of the workspace has changed since cargo may have read it.
    fn has_changed(&self, place: &Place) -> bool {
        let file = self.layout.path(place).and_then(|it| it.metadata().ok());
        let since_epoch =
            file.map(|it| Duration::new(it.ctime().unsigned_abs(), it.ctime_nsec() as u32));
        place.root == Root::Source
            && since_epoch.is_none_or(|it| SystemTime::UNIX_EPOCH + it > self.started)
    }

    /// What a unit's step is sealed with, and its [`PlanUnit::seen`], with paths from the workspace's root.
    /// `None` for a package that is neither cargo's nor in the workspace's folder.
    fn reads_of(&self, unit: &PlanUnit) -> Option<(Vec<Read>, Seen)> {
        (!unit.reads_beside).then_some(())?;
        let manifests = self.store.manifests(unit.keyed.recipe);
        let manifests = manifests.or_log("cannot read a manifest for the plan")?;
        let (manifest, _) = manifests.into_iter().find(|(it, _)| it.digest() == unit.manifest)?;
        let source = unit.source.as_ref().map(|source| self.layout.place(source));
        let source =
            source.map(|it| it.filter(|it| it.root == Root::Source).ok_or(())).transpose().ok()?;
        let moved = |place: Place| match (place.root, &source) {
            (Root::Target, _) => None,
            // The plan's name covers the toolchain, so that downloads need not wait until they are
            // hashed.
            (Root::Toolchain, _) if !place.path.is_within("lib/rustlib/src") => None,
            (Root::Source, Some(source)) => {
                let below = Path::new(place.path.as_str()).strip_prefix(&unit.workspace).ok()?;
                Some(source.join(&below.to_str()?.parse().ok()?))
            }
            _ => Some(place),
        };
        // Cargo takes a unit's features and variables from the package's Cargo.toml.
        let description = moved(unit.package.join(&"Cargo.toml".parse::<RelativePath>().ok()?));
        // A member can inherit them from the root manifest, whose numbers the plan's name leaves out.
        let root = "source/Cargo.toml".parse().ok().filter(|_| unit.is_member);
        let descriptions = description.into_iter().chain(root);
        (!descriptions.clone().any(|it| self.has_changed(&it))).then_some(())?;
        let lasting = manifest.0.into_iter().filter(|read| !read.needs_second_run());
        let reads =
            lasting.filter_map(|read| read.map_place(moved)).chain(descriptions.map(Read::Path));
        let seen =
            unit.seen.iter().filter_map(|(read, it)| Some((read.clone().map_place(moved)?, *it)));
        Some((reads.collect(), seen.collect()))
    }
}

#[cfg(test)]
mod tests {
    use shippy_unit::PlanId;

    use super::{super::PlanNames, *};

    #[test]
    fn a_plan_confirms_no_guess_at_something_private() {
        let folder = tempfile::tempdir().unwrap();
        for name in [".env", "notes"] {
            std::fs::write(folder.path().join(name), "guessed").unwrap();
        }
        let mut seals = Seals {
            workspace: Workspace {
                root: folder.path().into(),
                names: PlanNames { exact: PlanId::of_bytes(b""), family: PlanId::of_bytes(b"") },
                lock: Default::default(),
            },
            store: Store::open(folder.path()).unwrap(),
            layout: Layout::new([(Root::Source, folder.path().into())]).unwrap(),
            environment: [("DEPLOY_TOKEN".into(), "guessed".into())].into(),
            flags: None,
            started: SystemTime::now(),
            values: HashMap::new(),
        };
        let mut opens =
            |read: &str| seals.pad(Hint::of_bytes(b""), &[&read.parse().unwrap()], &[]).is_some();
        assert!(opens("path:source/notes"));
        for read in ["path:source/.env", "variable:DEPLOY_TOKEN", "path:machine/etc/passwd"] {
            assert!(!opens(read), "{read}");
        }
    }
}
