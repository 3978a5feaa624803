//! Finds a unit's roots from what cargo passes it, without asking cargo.
//!
//! What lies under the source root may be uploaded, and a repository can set a unit's variables and plant
//! files. So that root is always a folder with a manifest in which cargo has started a unit, the git
//! repository that tracks that manifest, or a folder of vendored packages.

use std::path::{Path, PathBuf};

use shippy_inputs::{Layout, Uncacheable};
use shippy_unit::{FileName, RelativePath, Root};

use super::{Toolchain, repository};
use crate::cache::Context;
use crate::cargo::{Call, package_roots};

/// The source root's name where that is a folder of vendored packages.
pub const VENDOR: &str = "vendor";

/// Cargo keeps one of these in each profile's folder, except on NFS in its new layout.
const PROFILE_MARKERS: &[&str] = &[".fingerprint", ".cargo-build-lock", ".cargo-lock"];

fn named_package(call: &Call) -> Result<&Path, Uncacheable> {
    Ok(Path::new(call.variable("CARGO_MANIFEST_DIR").ok_or("the package's path is not UTF-8")?))
}

/// The folder of a unit that cargo starts in its package. A build script can set `CARGO_MANIFEST_DIR`,
/// so that gives only the spelling.
pub fn package_folder(call: &Call) -> Result<&Path, Uncacheable> {
    let named = named_package(call)?;
    let leads_here = named == call.directory
        || named.is_absolute() && named.canonicalize().is_ok_and(|real| real == call.directory);
    Ok(if leads_here { named } else { &call.directory })
}

/// A workspace's root, whose links the kernel has resolved, as it stands in cargo's variables.
pub fn as_cargo_spells_it<'a>(call: &'a Call, real: &'a Path) -> &'a Path {
    let named = named_package(call).ok().filter(|it| it.is_absolute() && !it.starts_with(real));
    let mut above = named.into_iter().flat_map(Path::ancestors);
    above.find(|folder| folder.canonicalize().is_ok_and(|it| it == real)).unwrap_or(real)
}

/// What cargo's command shows of a unit's roots.
pub struct RootHints<'a> {
    /// The workspace's root, if the package is in it.
    pub checkout: Option<&'a Path>,
    pub outputs: &'a Path,
    /// The platform that is compiled for, which may be a folder between the root and the profile's.
    pub platform: Option<&'a str>,
    /// Whether the user remaps paths, so that outputs have the name of a mirror's folder as under cargo.
    pub has_user_remapping: bool,
}

pub struct Roots {
    pub layout: Layout,
    /// The source root's name, where that is not the checkout.
    pub source_name: Option<FileName>,
    /// See [`shippy_unit::RecipeFields::workspace`].
    pub workspace: RelativePath,
}

impl<'a> RootHints<'a> {
    pub fn roots(&self, cx: &'a Context, toolchain: &Toolchain) -> Result<Roots, Uncacheable> {
        let (call, session) = (cx.call, cx.session);
        let mirror = session.mirror.as_deref().filter(|_| !self.has_user_remapping);
        let packages = package_roots(&session.cargo_home, mirror);
        let named = named_package(call)?;
        let with_manifest = |folder: &'a Path| match folder.join("Cargo.toml").is_file() {
            true => Ok(folder),
            false => Err("its working directory has no Cargo.toml"),
        };
        let (source, name) = match self.checkout {
            Some(checkout) => (Some(with_manifest(checkout)?), None),
            None if packages.iter().any(|(_, folder)| named.starts_with(folder)) => (None, None),
            None => {
                let package = with_manifest(package_folder(call)?)?;
                let vendor = session.vendor_folders.around(&call.directory);
                match vendor.filter(|_| package == call.directory) {
                    Some(vendor) => (Some(vendor), Some(VENDOR.into())),
                    None => {
                        let [name, version] = ["CARGO_PKG_NAME", "CARGO_PKG_VERSION"]
                            .map(|it| call.variable(it).unwrap_or_default());
                        (Some(package), Some(format!("{name}-{version}")))
                    }
                }
            }
        };
        let widened = source.filter(|_| name.as_deref() != Some(VENDOR));
        let (top, workspace) =
            widened.and_then(|it| repository::around(cx, it, name.is_none())).unzip();
        let others = [
            (Root::Target, Some(self.target()?)),
            (Root::Source, top.or(source.map(PathBuf::from))),
            (Root::Toolchain, toolchain.root.clone()),
            (Root::Home, call.variable("HOME").map(PathBuf::from)),
        ];
        let layout = Layout::new(
            others.into_iter().filter_map(|(root, path)| Some((root, path?))).chain(packages),
        )?;
        let source_name = name.as_deref().map(str::parse).transpose()?;
        Ok(Roots { layout, source_name, workspace: workspace.unwrap_or_default() })
    }

    pub fn target(&self) -> Result<PathBuf, Uncacheable> {
        let is_profile = |folder: &&Path| {
            PROFILE_MARKERS.iter().any(|marker| folder.join(marker).exists())
                || has_unit_folder(folder, self.outputs)
        };
        let above = self.outputs.ancestors().skip(1).find(is_profile).and_then(Path::parent);
        let above = above.ok_or("its outputs are not in a target directory")?;
        // A platform is given by name, or as the path of a JSON file.
        let platform = self.platform.and_then(|it| it.rsplit('/').next());
        let platform = platform.map(|name| name.trim_end_matches(".json"));
        let is_above_platform = |root: &&Path| {
            platform.is_some_and(|name| above.ends_with(name))
                && has_host_profile(root, self.outputs, above)
        };
        Ok(above.parent().filter(is_above_platform).unwrap_or(above).into())
    }
}

/// In the new layout, a unit's outputs and its fingerprint are in `PROFILE/build/PACKAGE/HASH`.
fn has_unit_folder(profile: &Path, outputs: &Path) -> bool {
    let units = profile.join("build");
    outputs.strip_prefix(&units).is_ok_and(|rest| {
        let unit = units.join(PathBuf::from_iter(rest.iter().take(2)));
        rest.iter().count() > 2 && unit.join("fingerprint").is_dir()
    })
}

/// Under `--target`, cargo makes the profile's folder for the host too.
fn has_host_profile(root: &Path, outputs: &Path, platform_folder: &Path) -> bool {
    let profile = outputs.strip_prefix(platform_folder).ok().and_then(|rest| rest.iter().next());
    profile.is_some_and(|profile| root.join(profile).is_dir())
}
