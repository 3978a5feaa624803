//! What a caller is told about the box, and about itself. Nothing in it depends on another principal.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use shippy_api::about::{About, CallerInfo, ToolchainInfo};
use shippy_daemon::layout;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};

use super::Api;
use crate::catalog::index::shares;
use crate::sync::blocking;

/// A client gives the box up after 2.5 seconds. If the sandbox helper is slower than this, its last
/// answer stands.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn describe(api: &Api, caller: Caller) -> Result<About> {
    let toolchains = blocking(installed).await?;
    let _ = tokio::time::timeout(PROBE_TIMEOUT, api.runners.probe_sandbox()).await;
    let platforms = BTreeSet::from_iter(toolchains.iter().flat_map(|it| {
        api.runners.images_for(&crate::verify::job_class(&caller, it.digest, &None))
    }));
    Ok(About {
        version: env!("CARGO_PKG_VERSION").into(),
        caller: caller_info(api, caller)?,
        toolchains,
        image: api.catalog.image.current(),
        c_library: api.catalog.image.c_library(),
        runs: !platforms.is_empty(),
        platforms,
    })
}

fn caller_info(api: &Api, caller: Caller) -> Result<CallerInfo> {
    let is_known = caller.id != PrincipalId::ANONYMOUS;
    // The room in the guests' share would show what other guests have sent.
    let own = shares::payer(&caller).filter(|share| is_known && *share != ShareId::GUESTS);
    let room = own.map(|share| shares::room(&api.catalog.index.read()?, &api.config.limits, share));
    Ok(CallerInfo {
        principal: is_known.then_some(caller.name),
        trusted: caller.trusted,
        may_write: !caller.read_only,
        room_bytes: room.transpose()?,
    })
}

fn installed() -> Result<Vec<ToolchainInfo>> {
    let folder = layout::TOOLCHAINS.as_ref();
    let described = shippy_toolchain::list(folder)?.into_iter().map(|it| {
        let has_sources = shippy_toolchain::has_sources(folder, &it);
        Ok(ToolchainInfo { digest: it.id.parse()?, version: it.version, has_sources })
    });
    described.collect()
}
