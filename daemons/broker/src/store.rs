//! What the broker asks of the store.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use shippy_daemon::Socket;
use shippy_ipc::control;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::records::Page;
use shippy_ipc::store_admin::{Answer, Request};
use shippy_wire::{Channel, blocking};
use tokio::time::{sleep, timeout};

use crate::now;
use crate::refusal::Refusal;
use crate::tokens_file::TokensFile;

/// How long the store has to answer anything that does not depend on its size or its queue.
const STORE_TIMEOUT: Duration = Duration::from_secs(60);

/// How long the answer to a deletion waits for the store to drop the principal's data.
const DELETION_TIMEOUT: Duration = Duration::from_secs(2);

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Sends the store a request, and translates its answer for the control socket.
pub async fn ask(request: Request) -> Result<control::Answer, Refusal> {
    ask_with(request, &[]).await
}

async fn ask_with(request: Request, sent: &[BorrowedFd<'_>]) -> Result<control::Answer, Refusal> {
    let call =
        async { Channel::connect(Socket::StoreAdmin.path()).await?.call(&request, sent).await };
    let is_long =
        matches!(request, Request::Wait { .. } | Request::Check { .. } | Request::Withdraw { .. });
    let limit = if is_long { Duration::MAX } else { STORE_TIMEOUT };
    let Ok(called) = timeout(limit, call).await else {
        return Err(Refusal::unavailable(format!("the store did not answer in {STORE_TIMEOUT:?}")));
    };
    let (answer, _) =
        called.map_err(|error| Refusal::unavailable(format!("cannot ask the store: {error}")))?;
    match answer {
        Answer::Success {} => Ok(control::Answer::Success {}),
        Answer::Status(status) => Ok(control::Answer::Status(status)),
        Answer::Metrics { text } => Ok(control::Answer::Metrics { text }),
        Answer::Toolchains { toolchains } => Ok(control::Answer::Toolchains { toolchains }),
        Answer::Claims(page) => Ok(control::Answer::Claims(page)),
        Answer::Results(page) => Ok(control::Answer::Results(page)),
        Answer::Withdrawn(counts) => Ok(control::Answer::Withdrawn(counts)),
        Answer::Shares(page) => Ok(control::Answer::Shares(page)),
        Answer::Checked(report) => Ok(control::Answer::Checked(report)),
        Answer::Workers { workers } => {
            Ok(control::Answer::Workers(Page { rows: workers, next: None }))
        }
        Answer::Error { msg } => Err(Refusal::invalid(msg)),
    }
}

/// A socket on which the store takes one toolchain. The files never pass through the broker.
pub async fn open_toolchain_transfer() -> Result<OwnedFd, Refusal> {
    let (ours, theirs) = blocking::Channel::pair().map_err(Refusal::unavailable)?;
    ask_with(Request::AddToolchain {}, &[theirs.as_fd()]).await?;
    Ok(ours.into())
}

/// Has the store forget each principal that is gone, and removes guests as they expire. It works
/// from the tokens file alone, so it carries on after a crash and needs no caller.
pub async fn finish_deletions(tokens: Arc<TokensFile>) {
    let mut changes = tokens.watch();
    loop {
        let registry = changes.borrow_and_update().registry.clone();
        let next_expiry = registry.guests().min().map_or(Duration::MAX, Duration::from_secs);
        let until_expiry = next_expiry.saturating_sub(now());
        if registry.to_forget.is_empty() && !until_expiry.is_zero() {
            let _ = timeout(until_expiry, changes.changed()).await;
            continue;
        }
        let mut forgotten = Vec::new();
        for &principal in &registry.to_forget {
            match ask(Request::Forget { principal }).await {
                Ok(_) => forgotten.push(principal),
                Err(why) => log::warn!("principal {principal} is not yet forgotten: {}", why.msg),
            }
        }
        let all_forgotten = forgotten.len() == registry.to_forget.len();
        // Any update also drops the guests that have expired.
        let recorded = tokens.update(move |registry| {
            registry.to_forget.retain(|principal| !forgotten.contains(principal));
            Ok(())
        });
        if recorded.await.is_err() || !all_forgotten {
            sleep(RETRY_DELAY).await;
        }
    }
}

/// Waits a little for [`finish_deletions`], so that `success` as a rule means that all is gone.
pub async fn wait_until_forgotten(tokens: &TokensFile, principal: PrincipalId) {
    let mut changes = tokens.watch();
    let forgotten = changes.wait_for(|current| !current.registry.to_forget.contains(&principal));
    let _ = timeout(DELETION_TIMEOUT, forgotten).await;
}
