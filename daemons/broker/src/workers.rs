//! The requests about workers. The broker knows their names, pools and tokens, and the store the rest.

use shippy_daemon::config::Pool;
use shippy_ipc::control::{Answer, Origin};
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::store_admin::Request;

use crate::refusal::Refusal;
use crate::requests::Session;
use crate::token::TokenRecord;
use crate::{now, store};

/// This many of the longest summaries fit a datagram.
const WORKERS_PER_PAGE: usize = 30;

impl Session<'_> {
    pub async fn add_worker(&self, name: String, pool: Option<String>) -> Result<Answer, Refusal> {
        let pool = pool.unwrap_or_else(|| Pool::DEFAULT.into());
        if self.broker.config.pool(&pool).is_none() {
            let why = format!("the box's configuration has no pool {pool:?}");
            return Err(Refusal::not_found(why));
        }
        let (token, record) = TokenRecord::mint("worker".into(), None, false, now())?;
        let id = record.id().to_owned();
        let done = format!("added the worker {name} to the pool {pool}, with the token {id}");
        self.update(&done, move |registry, _| {
            let worker = registry.add(&name, now())?;
            (worker.origin, worker.pool) = (Origin::Worker {}, Some(pool));
            worker.add_token(record)
        })
        .await?;
        Ok(Answer::Token { token, id, expires: None })
    }

    pub async fn list_workers(&self, after: &str) -> Result<Answer, Refusal> {
        let registry = self.broker.tokens.registry();
        let workers = Vec::from_iter(registry.workers_after(after).take(WORKERS_PER_PAGE));
        let next = workers.get(WORKERS_PER_PAGE - 1).map(|(_, name, _)| name.clone());
        let mut answer = store::ask(Request::DescribeWorkers { workers }).await?;
        if let Answer::Workers(page) = &mut answer {
            page.next = next;
        }
        Ok(answer)
    }

    pub async fn list_replicas(&self, name: &str, after: String) -> Result<Answer, Refusal> {
        let (worker, count) = (self.worker(name)?, WORKERS_PER_PAGE);
        let pool = self.broker.tokens.registry().get(name)?.pool.clone().unwrap_or_default();
        let mut answer =
            store::ask(Request::DescribeReplicas { worker, pool, after, count }).await?;
        if let Answer::Workers(page) = &mut answer {
            page.next = page.rows.get(count - 1).map(|it| it.worker.clone());
        }
        Ok(answer)
    }

    pub async fn set_worker(&self, name: &str, drained: bool) -> Result<Answer, Refusal> {
        let done = format!("{} the worker {name}", if drained { "drained" } else { "resumed" });
        self.change_store(&done, Request::SetWorker { worker: self.worker(name)?, drained }).await
    }

    pub fn worker(&self, name: &str) -> Result<PrincipalId, Refusal> {
        let registry = self.broker.tokens.registry();
        match registry.get(name) {
            Ok(found) if found.pool.is_some() => Ok(found.id),
            _ => Err(Refusal::not_found(format!("there is no worker {name:?}"))),
        }
    }

    pub fn has_workers(&self) -> bool {
        self.broker.tokens.registry().workers_after("").next().is_some()
    }
}
