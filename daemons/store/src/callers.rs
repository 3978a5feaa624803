//! Asking the broker whose token a request bears. No answer is remembered, so a token that is
//! revoked stops working at once.

use std::time::Duration;

use anyhow::{Context, anyhow};
use shippy_daemon::Socket;
use shippy_messages::broker::{Answer, Request};
use shippy_messages::principal::{Caller, PrincipalId, Token};
use shippy_messages::store::{Access, Cause};
use shippy_wire::Pool;

use crate::requests::Fault;

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Callers(Pool);

impl Callers {
    pub fn new() -> Self {
        Self(Pool::new(Socket::Broker.path()))
    }

    /// The bearer of `token`, if it has this access.
    pub async fn admit(&self, token: &Option<Token>, access: Access) -> Result<Caller, Fault> {
        let request = Request::Identify { token: token.clone() };
        let answer = tokio::time::timeout(PATIENCE, self.0.call(&request, &[])).await;
        let answer = answer.context("the broker does not answer")?;
        match answer.context("cannot ask the broker")?.0 {
            Answer::Caller(caller) if access == Access::Read || !caller.read_only => Ok(caller),
            Answer::Caller(caller) if caller.id == PrincipalId::ANONYMOUS => {
                Err(Cause::BadToken.because("writing to this box needs a token").into())
            }
            Answer::Caller(_) => Err(Cause::ReadOnly.because("this token is read-only").into()),
            Answer::Refused { msg } => Err(Cause::BadToken.because(msg).into()),
            Answer::Admission { .. } => Err(anyhow!("the broker's answer does not fit").into()),
            Answer::Error { msg } => Err(anyhow!("the broker failed: {msg}").into()),
        }
    }
}

/// A caller whose results are published as sent.
pub struct TrustedPrincipal(Caller);

impl TrustedPrincipal {
    pub fn new(caller: &Caller) -> Option<Self> {
        caller.trusted.then(|| Self(caller.clone()))
    }

    pub fn into_parts(self) -> (PrincipalId, String) {
        (self.0.id, self.0.name)
    }
}
