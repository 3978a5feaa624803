//! The compilations that wait to be primed, and the sign by which a build has the primer pause.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Driver, Key, OutputArea, RelativePath, Root};

use super::lock::{Lock, byte_at};
use super::{Store, open_shared, read_record};

const ORDERS: &str = "orders";
const BUSY: &str = "busy";

/// Cargo's own command for a unit that was restored, or compiled without incremental state.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub rustc: PathBuf,
    pub driver: Driver,
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    /// Only those that the unit can read.
    pub variables: BTreeMap<String, String>,
    pub roots: Vec<(Root, PathBuf)>,
    /// The root that holds the package.
    pub base: Root,
    pub outputs: OutputArea,
    /// Where the state belongs, in the target directory.
    pub incremental: RelativePath,
    pub recipe: Digest,
    /// The order lapses once the unit's inputs give another key.
    pub key: Key,
}

/// Where an order is, or would be.
pub struct OrderFile(PathBuf);

impl OrderFile {
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn read(&self) -> Option<Order> {
        read_record(&self.0).ok().flatten()
    }

    pub fn remove(&self) -> std::io::Result<()> {
        fs::remove_file(&self.0)
    }
}

impl Store {
    /// A unit is known by the path of its dep-info.
    pub fn order_file(&self, dep_info: &Path) -> OrderFile {
        OrderFile(self.path(ORDERS, Digest::of_bytes(dep_info.as_os_str().as_encoded_bytes())))
    }

    pub fn place_order(&self, file: &OrderFile, order: &Order) -> Result<()> {
        self.write_record(&file.0, order)
    }

    pub fn has_orders(&self) -> bool {
        self.files(ORDERS).next().is_some()
    }

    /// The newest first: it is the nearest to the top of the build that the user is working on.
    pub fn orders(&self) -> Vec<OrderFile> {
        let mut files = Vec::from_iter(self.files(ORDERS));
        files.sort_by_key(|(_, file)| Reverse(file.modified().ok()));
        files.into_iter().map(|(path, _)| OrderFile(path)).collect()
    }

    /// The primer's scratch folder, unless another primer has it.
    pub fn workshop(&self) -> Option<(PathBuf, Lock)> {
        Some((self.folder.join("workshop"), self.try_lock(Digest::of_bytes(b"prime"))?))
    }

    /// [`Self::is_busy`] holds until the file is closed. This never waits.
    pub fn be_busy(&self) -> Option<File> {
        let file = open_shared(&self.folder.join(BUSY)).ok()?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&byte_at(0, F_RDLCK))).ok().map(|_| file)
    }

    pub fn is_busy(&self) -> bool {
        let (file, mut holder) = (File::open(self.folder.join(BUSY)), byte_at(0, F_WRLCK));
        file.is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder)).is_ok())
            && holder.l_type != F_UNLCK as i16
    }
}
