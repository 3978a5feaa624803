//! Finds a unit's roots from what cargo passes it, without asking cargo.

use std::path::{Path, PathBuf};

use shippy_run::{Layout, Reason};
use shippy_unit::{FileName, Root};

use super::{Call, toolchain::Toolchain};
use crate::session::Session;

/// Cargo keeps one of these in each profile's folder, whatever the layout below it.
const PROFILE_SIGNS: &[&str] = &[".fingerprint", ".cargo-build-lock", ".cargo-lock"];

pub fn package_roots(cargo_home: &Path) -> [(Root, PathBuf); 2] {
    [(Root::Registry, "registry/src"), (Root::Git, "git/checkouts")]
        .map(|(root, folder)| (root, cargo_home.join(folder)))
}

pub struct Clues<'a> {
    /// The workspace's root, if the package is in it.
    pub checkout: Option<&'a Path>,
    /// The unit's working directory, which is the package's own if there is no checkout.
    pub directory: &'a Path,
    pub outputs: &'a Path,
    /// The platform that is compiled for, which may be a folder between the root and the profile's.
    pub platform: Option<&'a str>,
}

impl Clues<'_> {
    /// The layout, and the source root's name where that is not the checkout.
    pub fn layout(
        &self,
        call: &Call,
        session: &Session,
        toolchain: &Toolchain,
    ) -> Result<(Layout, Option<FileName>), Reason> {
        let packages = package_roots(&session.cargo_home);
        let manifest_folder = Path::new(
            call.variable("CARGO_MANIFEST_DIR").ok_or("the package's path is not UTF-8")?,
        );
        let (source, name) = match self.checkout {
            Some(checkout) => (Some(checkout), None),
            None if packages.iter().any(|(_, folder)| manifest_folder.starts_with(folder)) => {
                (None, None)
            }
            // A vendored package may use its neighbours' headers, as a registry's does.
            None if manifest_folder == self.directory
                && manifest_folder.join(".cargo-checksum.json").is_file() =>
            {
                (manifest_folder.parent(), Some("vendor".into()))
            }
            None => {
                let [name, version] = ["CARGO_PKG_NAME", "CARGO_PKG_VERSION"]
                    .map(|it| call.variable(it).unwrap_or_default());
                (Some(manifest_folder), Some(format!("{name}-{version}")))
            }
        };
        let others = [
            (Root::Target, Some(self.target()?)),
            (Root::Source, source.map(PathBuf::from)),
            (Root::Toolchain, toolchain.root.clone()),
            (Root::Home, call.variable("HOME").map(PathBuf::from)),
        ];
        let layout = Layout::new(
            others.into_iter().filter_map(|(root, path)| Some((root, path?))).chain(packages),
        )?;
        Ok((layout, name.as_deref().map(str::parse).transpose()?))
    }

    fn target(&self) -> Result<PathBuf, Reason> {
        let is_profile =
            |folder: &&Path| PROFILE_SIGNS.iter().any(|sign| folder.join(sign).exists());
        let above = self.outputs.ancestors().skip(1).find(is_profile).and_then(Path::parent);
        let above = above.ok_or("its outputs are not in a target directory")?;
        // A platform is given by name, or as the path of a JSON file.
        let platform = self
            .platform
            .and_then(|it| it.rsplit('/').next())
            .map(|name| name.trim_end_matches(".json"));
        let is_platforms = |root: &&Path| {
            platform.is_some_and(|name| above.ends_with(name))
                && has_host_profile(root, self.outputs, above)
        };
        Ok(above.parent().filter(is_platforms).unwrap_or(above).into())
    }
}

/// Under `--target`, cargo makes the profile's folder for the host too.
fn has_host_profile(root: &Path, outputs: &Path, platform_folder: &Path) -> bool {
    let profile = outputs.strip_prefix(platform_folder).ok().and_then(|rest| rest.iter().next());
    profile.is_some_and(|profile| root.join(profile).is_dir())
}
