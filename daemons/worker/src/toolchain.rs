//! Fetching a run's toolchain from the box, the first time that a run needs it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use shippy_api::work::{self, Heartbeat, ToolchainFiles};
use shippy_daemon::layout;
use shippy_stage::blocking;

use crate::cache;
use crate::lease::{Lease, STALL_TIMEOUT};

impl Lease<'_> {
    fn has_toolchain(&self) -> bool {
        let installed = self.worker.inventory.scan(layout::TOOLCHAINS.as_ref());
        installed.get(&self.leased.recipe.toolchain) == Some(&self.leased.components)
    }

    /// Each file is checked against its digest, and the compiler against the toolchain's id.
    pub async fn provide_toolchain(&self) -> Result<()> {
        if self.has_toolchain() {
            return Ok(());
        }
        let _turn = self.worker.installing.lock().await;
        if self.has_toolchain() {
            return Ok(());
        }
        let asked = Heartbeat { lease: self.leased.lease };
        let ToolchainFiles { version, files, installed } =
            self.connection.post(work::TOOLCHAIN, &asked, STALL_TIMEOUT).await?.json().await?;
        let (folder, id) = (Path::new(layout::TOOLCHAINS), self.leased.recipe.toolchain);
        let _held = self.download(files.values().copied().collect()).await?;
        let install = move || {
            let files = files.into_iter().map(|(name, blob)| (name, cache::path(blob)));
            let added = shippy_toolchain::install_copy(folder, id, version, files)?;
            let mut all = shippy_toolchain::list(folder)?;
            all.retain(|it| it.id.parse().is_ok_and(|id| !installed.contains(&id)));
            all.iter().try_for_each(|it| shippy_toolchain::remove(folder, &it.id)).map(|()| added)
        };
        let added = blocking(install).await.context("cannot install it")?;
        ensure!(self.has_toolchain(), "the box sent another than {id}");
        log::info!("fetched the toolchain {id}: {:?}", added.version);
        Ok(())
    }
}
