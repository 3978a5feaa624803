//! Asking the broker whose token a request bears. No answer is remembered, so a token that is
//! revoked stops working at once.

use std::time::Duration;

use anyhow::{Context, anyhow};
use shippy_api::Token;
use shippy_daemon::Socket;
use shippy_ipc::broker::{Answer, Request, SignInRequest, SignInResponse};
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::store::{Access, Cause};
use shippy_wire::{Pool, ijson};

use crate::error::RequestError;

const BROKER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Authenticator(Pool);

impl Authenticator {
    pub fn new() -> Self {
        Self(Pool::new(Socket::Broker.path()))
    }

    /// The bearer of `token`, if it has this access.
    pub async fn admit(
        &self,
        token: &Option<Token>,
        access: Access,
    ) -> Result<Caller, RequestError> {
        match self.ask(Request::Identify { token: token.clone() }).await? {
            Answer::Caller(caller) if caller.pool.is_some() != (access == Access::Work) => {
                let why = if access == Access::Work {
                    "is not a worker's"
                } else {
                    "is a worker's, for its leases alone"
                };
                Err(Cause::Forbidden.because(format!("this token {why}")).into())
            }
            Answer::Caller(caller) if access == Access::Read || !caller.read_only => Ok(caller),
            Answer::Caller(caller) if caller.id == PrincipalId::ANONYMOUS => {
                Err(Cause::BadToken.because("writing to this box needs a token").into())
            }
            Answer::Caller(_) => Err(Cause::Forbidden.because("this token is read-only").into()),
            Answer::Refused { msg } => Err(Cause::BadToken.because(msg).into()),
            _ => Err(anyhow!("the broker's answer does not fit").into()),
        }
    }

    /// The body of the answer to a caller who asks for a token, or for a challenge to sign.
    pub async fn sign_in(&self, application: SignInRequest) -> Result<Vec<u8>, RequestError> {
        let Answer::Admission { admission } = self.ask(Request::Admit { application }).await?
        else {
            return Err(anyhow!("the broker's answer does not fit").into());
        };
        let body = match admission {
            SignInResponse::Challenge(challenge) => ijson::to_vec(&challenge),
            SignInResponse::Issued(issued) => ijson::to_vec(&issued),
            SignInResponse::Refused(msg) => return Err(Cause::BadToken.because(msg).into()),
            SignInResponse::Unavailable(msg) => return Err(Cause::Unavailable.because(msg).into()),
            SignInResponse::Full(msg) => return Err(Cause::TooMany.because(msg).into()),
        };
        Ok(body.context("cannot write an answer")?)
    }

    /// Returns once the broker has answered, or has failed to.
    pub async fn wait_for_broker(&self) {
        let _ = self.ask(Request::Identify { token: None }).await;
    }

    async fn ask(&self, request: Request) -> anyhow::Result<Answer> {
        let answer =
            tokio::time::timeout(BROKER_TIMEOUT, self.0.call_with_retry(&request, &[])).await;
        match answer.context("the broker does not answer")?.context("cannot ask the broker")?.0 {
            Answer::Error { msg } => Err(anyhow!("the broker failed: {msg}")),
            answer => Ok(answer),
        }
    }
}
