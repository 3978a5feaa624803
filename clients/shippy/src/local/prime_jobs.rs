//! The compilations that wait to be primed, and the lock by which a build pauses the primer.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Driver, Key, OutputArea, RecipeId, RelativePath, Root};

use super::lock::{Lock, byte_at};
use super::{Store, open_shared, read_record};
use crate::logging::OrLog;

const PRIME_JOBS: &str = "orders";
const BUSY: &str = "busy";

/// Cargo's own command for a unit that was restored, or compiled without incremental state.
#[derive(Serialize, Deserialize)]
pub struct PrimeJob {
    pub rustc: PathBuf,
    pub driver: Driver,
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    /// Only the variables that the unit can read.
    pub variables: BTreeMap<String, String>,
    pub roots: Vec<(Root, PathBuf)>,
    /// The root that holds the package.
    pub base: Root,
    pub outputs: OutputArea,
    /// Where the state belongs, in the target directory.
    pub incremental: RelativePath,
    pub recipe: RecipeId,
    /// The job is dropped once the unit's inputs give another key.
    pub key: Key,
}

/// The path of a unit's job, which need not exist.
pub struct JobFile(PathBuf);

impl JobFile {
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn read(&self) -> Option<PrimeJob> {
        read_record(&self.0).or_log("cannot read a priming job")?
    }

    pub fn remove(&self) -> Result<()> {
        super::remove_if_present(&self.0)
    }
}

impl Store {
    /// A unit is known by the path of its dep-info.
    pub fn job_file(&self, dep_info: &Path) -> JobFile {
        JobFile(self.path(PRIME_JOBS, Digest::of_bytes(dep_info.as_os_str().as_encoded_bytes())))
    }

    pub fn put_prime_job(&self, file: &JobFile, job: &PrimeJob) -> Result<()> {
        self.write_record(&file.0, job)
    }

    pub fn has_prime_jobs(&self) -> bool {
        self.files(PRIME_JOBS).next().is_some()
    }

    /// The newest job comes first, as it is the nearest to the top of the build that the user is
    /// working on.
    pub fn prime_jobs(&self) -> Vec<JobFile> {
        let mut files = Vec::from_iter(self.files(PRIME_JOBS));
        files.sort_by_key(|(_, file)| Reverse(file.modified().ok()));
        files.into_iter().map(|(path, _)| JobFile(path)).collect()
    }

    /// The primer's scratch folder, unless another primer has it.
    pub fn primer_folder(&self) -> Option<(PathBuf, Lock)> {
        Some((self.folder.join("workshop"), self.try_lock(Digest::of_bytes(b"prime"))?))
    }

    /// Pauses the primer until the file is closed. This never waits.
    pub fn mark_busy(&self) -> Option<File> {
        let file = open_shared(&self.folder.join(BUSY)).or_log("cannot open the busy lock")?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&byte_at(0, F_RDLCK)))
            .or_log("cannot pause the primer")
            .map(|_| file)
    }

    pub fn is_busy(&self) -> bool {
        let (file, mut holder) = (File::open(self.folder.join(BUSY)), byte_at(0, F_WRLCK));
        file.is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder)).is_ok())
            && holder.l_type != F_UNLCK as i16
    }
}
