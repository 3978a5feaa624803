//! Who may ask what on the control socket, and where each request goes.

use std::os::fd::OwnedFd;

use shippy_ipc::control::{Answer, Request, User};
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::store_admin::Request as StoreRequest;
use shippy_wire::Channel;

use crate::account::Account;
use crate::control::UidLock;
use crate::directory::Listing;
use crate::refusal::Refusal;
use crate::registry::Registry;
use crate::{Broker, store};

/// The table of who may ask what.
fn is_allowed(account: &Account, request: &Request) -> bool {
    match request {
        Request::Whoami {}
        | Request::Change { .. }
        | Request::Delete {}
        | Request::NewToken { principal: None, .. }
        | Request::ListTokens { principal: None }
        | Request::ListClaims { principal: None, .. }
        | Request::RevokeToken { .. }
        | Request::ListToolchains {} => true,

        // One's own name means oneself, and never another principal that is so called.
        Request::NewToken { principal: Some(principal), .. }
        | Request::ListClaims { principal: Some(principal), .. }
        | Request::ListTokens { principal: Some(principal) } => {
            account.admin || *principal == account.name
        }

        // The counts in a status would tell whether someone else already holds a blob.
        Request::Status {}
        | Request::Metrics {}
        | Request::Wait {}
        | Request::AddPrincipal { .. }
        | Request::ChangePrincipal { .. }
        | Request::RemovePrincipal { .. }
        | Request::ListPrincipals { .. }
        | Request::AddWorker { .. }
        | Request::ListWorkers { .. }
        | Request::DrainWorker { .. }
        | Request::ResumeWorker { .. }
        | Request::RevokeWorker { .. }
        | Request::ListResults { .. }
        | Request::Withdraw { .. }
        | Request::ListShares { .. }
        | Request::SetShare { .. }
        | Request::Check { .. }
        | Request::AddToolchain {}
        | Request::RemoveToolchain { .. } => account.admin,
    }
}

/// One caller's connection.
pub struct Session<'a> {
    pub broker: &'a Broker,
    pub account: Account,
    pub channel: &'a Channel,
    pub uid_lock: &'a UidLock,
}

impl Session<'_> {
    /// Asks the directory afresh. In an outage an administrator goes on without it.
    async fn look_up_account(&mut self) -> Result<(), Refusal> {
        let _guard = self.uid_lock.lock().await;
        self.account.listing =
            Listing::of(self.broker, &self.account.name, Some(self.account.uid)).await;
        if self.account.admin { Ok(()) } else { self.account.listing.person().map(drop) }
    }

    /// The caller's record. Unless the directory has it, it is blank until the account has a principal.
    pub async fn record(&mut self) -> Result<Answer, Refusal> {
        if self.broker.config.ldap.is_some() {
            self.look_up_account().await?;
        }
        let Account { uid, ref name, admin, ref listing } = self.account;
        let registry = self.broker.tokens.registry();
        let own = registry.own(&self.account);
        let (called, pubkeys) = match listing {
            Listing::Listed(person) => {
                (person.name.clone(), person.keys.iter().map(|it| it.line.clone()).collect())
            }
            _ => own.map(|own| (own.name.clone(), own.pubkeys.clone())).unwrap_or_default(),
        };
        let trusted = own.is_some_and(|own| own.trusted);
        Ok(Answer::User(User { user: name.clone(), name: called, pubkeys, trusted, admin, uid }))
    }

    /// Carries out a request. Returns the answer, and any descriptor to send with it.
    pub async fn handle(&mut self, request: Request) -> Result<(Answer, Option<OwnedFd>), Refusal> {
        if !is_allowed(&self.account, &request) {
            let group = &self.broker.config.access.admin_group;
            return Err(Refusal::denied(format!("only root and the group {group} may do that")));
        }
        let changes_own = matches!(
            request,
            Request::Change { .. } | Request::Delete {} | Request::NewToken { .. }
        );
        if changes_own && self.broker.config.ldap.is_some() {
            self.look_up_account().await?;
        }
        let answer = match request {
            Request::Whoami {} => self.record().await?,
            Request::Change { name, pubkeys } => {
                self.change(None, self.checked(None, name, pubkeys).await?).await?
            }
            Request::Delete {} => self.remove(None).await?,
            Request::NewToken { principal, label, seconds, read_only } => {
                self.new_token(self.named_principal(principal), label, seconds, read_only).await?
            }
            Request::ListTokens { principal } => {
                self.list_tokens(self.named_principal(principal))?
            }
            Request::RevokeToken { id } => self.revoke_token(id).await?,
            Request::AddPrincipal { principal, trusted, name, pubkeys } => {
                self.add(principal, self.checked(Some(trusted), name, pubkeys).await?).await?
            }
            Request::ChangePrincipal { principal, trusted, name, pubkeys } => {
                self.change(Some(principal), self.checked(trusted, name, pubkeys).await?).await?
            }
            Request::RemovePrincipal { principal } => self.remove(Some(principal)).await?,
            Request::ListPrincipals { after } => self.list_principals(&after),
            Request::AddWorker { worker, pool } => self.add_worker(worker, pool).await?,
            Request::ListWorkers { replicas_of: None, after } => self.list_workers(&after).await?,
            Request::ListWorkers { replicas_of: Some(worker), after } => {
                self.list_replicas(&worker, after).await?
            }
            Request::DrainWorker { worker } => self.set_worker(&worker, true).await?,
            Request::ResumeWorker { worker } => self.set_worker(&worker, false).await?,
            Request::RevokeWorker { worker } => {
                self.worker(&worker)?;
                self.remove(Some(worker)).await?
            }
            Request::Status {} => store::ask(StoreRequest::Status {}).await?,
            Request::Metrics {} => store::ask(StoreRequest::Metrics {}).await?,
            Request::Wait {} => tokio::select! {
                answer = store::ask(StoreRequest::Wait { has_workers: self.has_workers() }) => answer?,
                Ok(()) = self.channel.closed() => return Err(Refusal::unavailable("you have gone")),
            },
            Request::ListToolchains {} => {
                let _guard = self.uid_lock.lock().await;
                store::ask(StoreRequest::ListToolchains {}).await?
            }
            Request::AddToolchain {} => {
                let socket = store::open_toolchain_transfer().await?;
                self.log("began to add a toolchain");
                return Ok((Answer::Success {}, Some(socket)));
            }
            Request::RemoveToolchain { id } => {
                let done = format!("removed the toolchain {id}");
                self.change_store(&done, StoreRequest::RemoveToolchain { id }).await?
            }
            Request::ListClaims { principal, after } => self.list_claims(principal, after).await?,
            Request::ListResults { selection, after } => {
                store::ask(StoreRequest::ListResults { selection, after }).await?
            }
            Request::Withdraw { selection } => {
                let done = format!("withdrew the results {}", serde_json::json!(selection));
                self.change_store(&done, StoreRequest::Withdraw { selection }).await?
            }
            Request::ListShares { after } => store::ask(StoreRequest::ListShares { after }).await?,
            Request::SetShare { holder, bytes } => {
                let share = self.broker.tokens.registry().share_of(&holder)?;
                let size = bytes.map_or("the default".into(), |bytes| format!("{bytes} bytes"));
                let done = format!("set the share of {holder} to {size}");
                self.change_store(&done, StoreRequest::SetShare { share, holder, bytes }).await?
            }
            Request::Check { repair } => {
                let done = if repair { "repaired the store" } else { "checked the store" };
                self.change_store(done, StoreRequest::Check { repair }).await?
            }
        };
        Ok((answer, None))
    }

    /// Has the store make a change, and logs that it was `done`.
    pub async fn change_store(&self, done: &str, request: StoreRequest) -> Result<Answer, Refusal> {
        store::ask(request).await.inspect(|_| self.log(done))
    }

    async fn list_claims(&self, named: Option<String>, after: String) -> Result<Answer, Refusal> {
        let registry = self.broker.tokens.registry();
        let principal = match named {
            _ if !self.account.admin => {
                Some(registry.own(&self.account).map_or(PrincipalId::ANONYMOUS, |own| own.id))
            }
            Some(name) => Some(registry.get(&name)?.id),
            None => None,
        };
        let _guard = self.uid_lock.lock().await;
        store::ask(StoreRequest::ListClaims { principal, after }).await
    }

    /// Changes the registry durably, and logs that it was `done`.
    pub async fn update<T: Send + 'static>(
        &self,
        done: &str,
        change: impl FnOnce(&mut Registry, &Account) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let _guard = self.uid_lock.lock().await;
        let account = self.account.clone();
        let outcome = self.broker.tokens.update(move |registry| change(registry, &account)).await?;
        self.log(done);
        Ok(outcome)
    }

    fn log(&self, done: &str) {
        log::info!("uid {} ({}) {done}", self.account.uid, self.account.name);
    }
}
