//! The identity of the system files that runs on this machine use.
//!
//! A manifest names most system files that its run read. The C runtime, which every program loads, is
//! left out of keys so that machines can share. The image covers that, and the tools that link.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shippy_unit::{Blob, ImageId, PlatformName};

use crate::runtime::is_runtime;

/// Where a run on the box finds programs.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PROGRAMS: [&str; 6] = ["ar", "as", "c++", "cc", "ld", "sh"];
const LIBRARY_FOLDERS: [&str; 6] =
    ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64"];

/// From os-release(5), where a confined daemon can read it too.
pub fn platform_name() -> PlatformName {
    let text = std::fs::read_to_string("/usr/lib/os-release").unwrap_or_default();
    let value = |name| text.lines().find_map(|it| it.strip_prefix(name)).unwrap_or_default();
    PlatformName::of_distribution(&["ID=", "VERSION_ID="].map(value).join(" "))
}

/// Hashes the system's link tools and C runtime by content, so machines with the same packages agree.
pub fn identify(blob_at: impl Fn(&Path) -> Option<Blob>) -> ImageId {
    let programs = PATH.split(':').flat_map(|folder| PROGRAMS.map(|it| Path::new(folder).join(it)));
    let multiarch = format!("{}-linux-gnu", std::env::consts::ARCH);
    let folders = LIBRARY_FOLDERS.map(PathBuf::from).into_iter();
    let folders = folders.flat_map(|folder| [folder.join(&multiarch), folder]);
    let entries = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let libraries = entries.map(|entry| entry.path()).filter(|path| is_runtime(path));
    let files = programs
        .chain(libraries)
        .filter_map(|path| Some((path.to_str()?.to_owned(), blob_at(&path)?)));
    ImageId::of_value("image 1", &files.collect::<BTreeMap<_, _>>())
}
