//! The commands about claims, public results, shares and workers.

use std::path::Path;

use shippy_ipc::control::{Answer, Request};
use shippy_ipc::records::{Page, Producer, ResultSummary, Selection};

use crate::arguments::{ClaimCommand, ResultCommand, ResultFilter, ShareCommand, WorkerCommand};
use crate::commands::confirm;
use crate::connection::{Connection, Failure};

/// Fetches every page of a list, and joins them. `ask` gives `None` for an answer of another type.
fn all_pages<T>(
    ask: impl Fn(String) -> Result<Option<Page<T>>, Failure>,
) -> Result<Page<T>, Failure> {
    let mut whole = Page { rows: Vec::new(), next: Some(String::new()) };
    while let Some(after) = whole.next {
        let page = ask(after)?.ok_or_else(Failure::unexpected)?;
        whole.rows.extend(page.rows);
        whole.next = page.next;
    }
    Ok(whole)
}

pub fn claims(command: ClaimCommand, broker: &Connection) -> Result<Answer, Failure> {
    let ClaimCommand::List { principal, verdict } = command;
    let mut claims = all_pages(|after| {
        let answer = broker.ask(&Request::ListClaims { principal: principal.clone(), after })?;
        Ok(if let Answer::Claims(page) = answer { Some(page) } else { None })
    })?;
    claims.rows.retain(|claim| verdict.as_ref().is_none_or(|only| only == claim.verdict.name()));
    claims.rows.sort_by_cached_key(|it| (it.principal.clone(), it.time, it.unit.clone()));
    Ok(Answer::Claims(claims))
}

fn matching_results(
    selection: &Selection,
    broker: &Connection,
) -> Result<Page<ResultSummary>, Failure> {
    all_pages(|after| {
        let answer = broker.ask(&Request::ListResults { selection: selection.clone(), after })?;
        Ok(if let Answer::Results(page) = answer { Some(page) } else { None })
    })
}

impl From<ResultFilter> for Selection {
    fn from(filter: ResultFilter) -> Self {
        let ResultFilter { by, by_worker, by_box, asked_by, since, until, .. } = filter;
        let ResultFilter { package, version, min_size, token, repository, commit, job, .. } =
            filter;
        let maker =
            by.map(|name| Producer::Principal { name }).or(by_box.then_some(Producer::Box {}));
        let maker = maker.or(by_worker.map(|name| Producer::Worker { name }));
        let min_bytes = min_size.map(|it| it.as_u64());
        Self {
            maker,
            asked_by,
            since,
            until,
            package,
            version,
            min_bytes,
            token,
            repository,
            commit,
            job,
        }
    }
}

pub fn results(command: ResultCommand, socket: &Path) -> anyhow::Result<Answer> {
    match command {
        ResultCommand::List(filter) => {
            let mut results = matching_results(&filter.into(), &Connection::open(socket)?)?;
            results.rows.sort_by_cached_key(|result| (result.time, result.unit.clone()));
            Ok(Answer::Results(results))
        }
        ResultCommand::Withdraw { filter, confirmation, .. } => {
            let selection = filter.into();
            confirm(&confirmation, || {
                let count = matching_results(&selection, &Connection::open(socket)?)?.rows.len();
                Ok(format!(
                    "Withdraw {count} stored results, any evicted ones, and all that was built on them?"
                ))
            })?;
            Ok(Connection::open(socket)?.ask(&Request::Withdraw { selection })?)
        }
    }
}

pub fn shares(command: ShareCommand, broker: &Connection) -> Result<Answer, Failure> {
    let (holder, bytes) = match command {
        ShareCommand::Set { holder, size } => (holder, Some(size.as_u64())),
        ShareCommand::Reset { holder } => (holder, None),
        ShareCommand::List => {
            let mut shares = all_pages(|after| {
                let answer = broker.ask(&Request::ListShares { after })?;
                Ok(if let Answer::Shares(page) = answer { Some(page) } else { None })
            })?;
            shares.rows.sort_by(|one, other| one.holder.cmp(&other.holder));
            return Ok(Answer::Shares(shares));
        }
    };
    broker.ask(&Request::SetShare { holder, bytes })
}

pub fn workers(command: WorkerCommand, broker: &Connection) -> Result<Answer, Failure> {
    match command {
        WorkerCommand::Add { name, pool } => broker.ask(&Request::AddWorker { worker: name, pool }),
        WorkerCommand::Drain { name } => broker.ask(&Request::DrainWorker { worker: name }),
        WorkerCommand::Resume { name } => broker.ask(&Request::ResumeWorker { worker: name }),
        WorkerCommand::Revoke { name } => broker.ask(&Request::RevokeWorker { worker: name }),
        WorkerCommand::List { replicas_of } => all_pages(|after| {
            let answer =
                broker.ask(&Request::ListWorkers { replicas_of: replicas_of.clone(), after })?;
            Ok(if let Answer::Workers(page) = answer { Some(page) } else { None })
        })
        .map(Answer::Workers),
    }
}
