//! The store's socket: who bears a token, and tokens for callers who have none.

use std::sync::Arc;
use std::time::Duration;

use shippy_api::Token;
use shippy_api::sign_in::IssuedToken;
use shippy_daemon::{PeerListener, logging::RateLimited};
use shippy_ipc::broker::{Answer, Request, SignInRequest, SignInResponse};
use shippy_ipc::control::ErrorCode;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_wire::Channel;
use tokio::sync::Semaphore;

use crate::refusal::Refusal;
use crate::token::TokenRecord;
use crate::{Broker, now, oidc, ssh};

const SLOT_TIMEOUT: Duration = Duration::from_secs(5);

static REFUSALS: RateLimited = RateLimited::new();

pub async fn serve(mut listener: PeerListener, broker: Arc<Broker>) {
    loop {
        tokio::spawn(serve_requests(listener.accept().await, broker.clone()));
    }
}

async fn serve_requests(store: Channel, broker: Arc<Broker>) {
    loop {
        let answer = match store.recv().await {
            Ok(Some((Request::Identify { token }, _))) => identify(&broker, token),
            Ok(Some((Request::Admit { application }, _))) => admit(&broker, application).await,
            Err(error) if error.is_bad_message() => {
                Answer::Error { msg: Refusal::invalid(error).msg }
            }
            Ok(None) | Err(_) => return,
        };
        if store.send(&answer, &[]).await.is_err() {
            return;
        }
    }
}

fn identify(broker: &Broker, token: Option<Token>) -> Answer {
    let refused = |why: &str| Answer::Refused { msg: why.to_owned() };
    match token {
        Some(token) => broker
            .tokens
            .bearer(&token)
            .map_or_else(|| refused("the token is unknown, revoked or expired"), Answer::Caller),
        None if broker.config.access.anonymous_reads => Answer::Caller(Caller {
            id: PrincipalId::ANONYMOUS,
            name: "anonymous:".to_owned(),
            trusted: false,
            read_only: true,
            share: ShareId(PrincipalId::ANONYMOUS.0),
            pool: None,
            token: None,
            job: Default::default(),
        }),
        None => refused("this box needs a token"),
    }
}

async fn admit(broker: &Broker, application: SignInRequest) -> Answer {
    let outcome = match application {
        SignInRequest::Challenge => broker.challenges.issue(now()).map(SignInResponse::Challenge),
        SignInRequest::Ssh(proof) => within(&broker.ssh_sign_ins, ssh::verify(broker, proof)).await,
        SignInRequest::Oidc(proof) => {
            within(&broker.job_sign_ins, oidc::verify(broker, proof)).await
        }
        SignInRequest::Guest => admit_guest(broker).await,
    };
    let admission = outcome.unwrap_or_else(|Refusal { code, msg }| {
        REFUSALS.log(format_args!("refused a sign-in: {msg}"));
        match code {
            // The causes that follow name the box's files and servers, and are only for its log.
            Some(ErrorCode::Unavailable) => {
                SignInResponse::Unavailable(msg.split(": ").take(1).collect())
            }
            _ => SignInResponse::Refused(msg),
        }
    });
    Answer::Admission { admission }
}

/// A slow issuer or directory holds only so many of the broker's descriptors.
async fn within(
    slots: &Semaphore,
    sign_in: impl Future<Output = Result<IssuedToken, Refusal>>,
) -> Result<SignInResponse, Refusal> {
    match tokio::time::timeout(SLOT_TIMEOUT, slots.acquire()).await {
        Ok(_slot) => sign_in.await.map(SignInResponse::Issued),
        Err(_) => Ok(SignInResponse::Full("too many others are signing in just now".into())),
    }
}

async fn admit_guest(broker: &Broker) -> Result<SignInResponse, Refusal> {
    let access = &broker.config.access;
    if !access.guests {
        return Err(Refusal::denied("this box admits no guests"));
    }
    let _guard = broker.sign_in_lock.lock().await;
    if broker.tokens.registry().guests().count() >= access.max_guests {
        let why = format!("this box has as many guests as it takes: {}", access.max_guests);
        return Ok(SignInResponse::Full(why));
    }
    let lifetime = Some(access.guest_seconds.get());
    let (token, record) = TokenRecord::mint("guest".to_owned(), lifetime, false, now())?;
    let expires = record.expires.unwrap_or_default();
    let added =
        broker.tokens.update(move |registry| Ok(registry.add_guest(record, expires, now())));
    let principal = added.await?;
    crate::SIGN_INS.log(format_args!("admitted {principal}"));
    Ok(SignInResponse::Issued(IssuedToken { principal, token, expires }))
}
