//! Landlock: a second fence behind the read-only mounts.

use anyhow::{Context, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};
use shippy_messages::sandbox::path_in_run;
use shippy_unit::OutputArea;

use crate::file_tree::{DEVICES, TEMPORARY};

/// The first that lets a file move between folders, as rustc's outputs do.
const REQUIRED: ABI = ABI::V2;
/// Adds truncation, TCP, device ioctls, signals and abstract sockets, where the kernel has them.
const WANTED: ABI = ABI::V6;

/// Puts this thread, and all that it starts, in a new domain that writes only where a run may.
/// Nothing in a domain can trace or look into a thread outside it.
pub fn restrict(outputs: &OutputArea) -> anyhow::Result<()> {
    let output_folder = format!("{}/{}", path_in_run(outputs.folder.root), outputs.folder.path);
    let read = AccessFs::from_read(WANTED);
    let write = AccessFs::from_all(WANTED) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    let rules = [("/", read), (TEMPORARY, write), (&output_folder, write)];
    let devices = DEVICES.map(|device| (device, AccessFs::from_file(WANTED)));

    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(REQUIRED))
        .context("Landlock ABI 2 is missing (it needs Linux 5.19, with landlock in `lsm=`)")?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(WANTED))?
        .handle_access(AccessNet::from_all(WANTED))?
        .scope(Scope::from_all(WANTED))?
        .create()?;
    for (path, access) in rules.into_iter().chain(devices) {
        ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    let status = ruleset.restrict_self().context("cannot enforce Landlock's rules")?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "Landlock enforces nothing here");
    Ok(())
}
