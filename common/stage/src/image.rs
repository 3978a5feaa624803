//! The identity of the system files that this machine's runs use.

use std::fs::File;
use std::sync::Arc;

use rustix::fs::MemfdFlags;
use shippy_run::{Memo, system_image};
use shippy_unit::Digest;

pub struct Image(Arc<Memo>);

impl Image {
    pub fn new() -> std::io::Result<Self> {
        let table = rustix::fs::memfd_create(c"shippy-memo", MemfdFlags::CLOEXEC)?;
        Ok(Self(Arc::new(Memo::over(File::from(table)))))
    }

    pub async fn look(&self) -> Digest {
        let memo = self.0.clone();
        crate::blocking(move || system_image(&memo)).await
    }
}
