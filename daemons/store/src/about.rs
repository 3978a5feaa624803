//! What a caller is told about the box, and about itself. Nothing in it depends on another principal.

use std::time::Duration;

use anyhow::Result;
use shippy_daemon::layout;
use shippy_messages::about::{About, Installed, Standing};
use shippy_messages::principal::{Caller, PrincipalId, ShareId};

use crate::index::shares;
use crate::queue::Class;
use crate::{Store, blocking};

/// A client gives the box up after 2.5 seconds. A helper that is slower is taken to be as it last was.
const PATIENCE: Duration = Duration::from_secs(1);

pub async fn tell(store: &Store, caller: Caller) -> Result<About> {
    let toolchains = blocking(installed).await?;
    let _ = tokio::time::timeout(PATIENCE, store.fleet.look_at_sandbox(&store.config)).await;
    let runs = toolchains.iter().any(|it| {
        let class = Class { holder: caller.holder().into(), toolchain: Some(it.digest) };
        store.fleet.why_stranded(&class).is_none()
    });
    Ok(About {
        version: env!("CARGO_PKG_VERSION").into(),
        caller: standing(store, caller)?,
        toolchains,
        image: store.image.current(),
        c_library: store.image.c_library(),
        runs,
    })
}

fn standing(store: &Store, caller: Caller) -> Result<Standing> {
    let is_known = caller.id != PrincipalId::ANONYMOUS;
    // The room in the guests' share would show what other guests have sent.
    let own = shares::payer(&caller).filter(|share| is_known && *share != ShareId::GUESTS);
    let room = own.map(|share| shares::room(&store.index.read()?, &store.config.limits, share));
    Ok(Standing {
        principal: is_known.then_some(caller.name),
        trusted: caller.trusted,
        may_write: !caller.read_only,
        room_bytes: room.transpose()?,
    })
}

fn installed() -> Result<Vec<Installed>> {
    let folder = layout::TOOLCHAINS.as_ref();
    let described = shippy_toolchain::list(folder)?.into_iter().map(|it| {
        let has_sources = shippy_toolchain::has_sources(folder, &it);
        Ok(Installed { digest: it.id.parse()?, version: it.version, has_sources })
    });
    described.collect()
}
