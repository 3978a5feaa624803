//! The agent's answers to units' requests, whether they come over its socket or from its own threads.

use std::rc::Rc;

use super::demands::Demands;
use crate::history::{JournalEntry, Outcome};
use crate::remote::protocol::{Request, Response, Sharing};
use crate::remote::uploads::{self, Reupload};
use crate::{output::print_raw, prefetch::Prefetcher, remote::Remote, report::Report};

pub struct Handler {
    pub report: Rc<Report>,
    pub demands: Rc<Demands>,
    pub with_box: Option<WithBox>,
}

/// The parts of the agent that exist only if the build has a box.
pub struct WithBox {
    pub remote: Rc<Remote>,
    pub prefetcher: Rc<Prefetcher>,
    pub uploads: uploads::Sender,
}

impl Handler {
    /// `started` is greater for a unit that started later.
    pub async fn handle(&self, request: Request, started: usize) -> Option<Response> {
        let with_box = self.with_box.as_ref();
        let _waiter = with_box.map(|it| it.remote.traffic.waiters.add(1));
        match request {
            Request::CatchUp(toolchain) => {
                with_box?.prefetcher.note_toolchain(toolchain);
                return Some(Response::BoxId(with_box?.remote.catch_up().await));
            }
            Request::Prefetched(recipe) => {
                return with_box?.prefetcher.take(recipe).await.map(Response::Prefetched);
            }
            Request::Lookup(recipe) => {
                return with_box?.remote.lookup(recipe).await.map(Response::Candidates);
            }
            Request::Fetch(key, area) => {
                return with_box?.remote.fetch(key, &area).await.map(Response::Result);
            }
            Request::Download(download) => {
                return Some(Response::Downloaded(
                    with_box?.remote.download_in_time(download).await,
                ));
            }
            Request::Demand(demand) => {
                return Some(Response::Provided(self.demands.serve(&demand).await));
            }
            Request::Exec(request) => {
                let remote = &with_box?.remote;
                return Some(Response::Exec(remote.while_build_waits(remote.exec(&request)).await));
            }
            Request::Flush => with_box?.remote.while_build_waits(with_box?.uploads.flush()).await,
            Request::Warn(fault, text) => self.report.warn(fault, text),
            Request::Log(line) => print_raw(&line),
            Request::Done(done) => self.done(started, done.0, done.1),
            Request::RanAfterAll(units) => self.report.ran_after_all(&units),
            Request::UploadFor(unit, upload) => {
                with_box?.uploads.send(self.report.find(unit)?, upload)
            }
        }
        None
    }

    fn done(&self, started: usize, entry: JournalEntry, sharing: Option<Sharing>) {
        let was_fetched = matches!(entry.report.outcome, Outcome::Box | Outcome::Remote);
        let unit = self.report.add(entry);
        let Some(WithBox { remote, prefetcher, uploads }) = &self.with_box else { return };
        if was_fetched {
            remote.restore_cursor();
        }
        let Some(Sharing { plan_unit, upload }) = sharing else { return };
        let key = plan_unit.keyed.key;
        match upload {
            Some(upload) if plan_unit.is_new => uploads.send(unit, upload),
            Some(upload) => uploads.send_if_lost(Reupload { unit, key, started, upload }),
            None => {}
        }
        prefetcher.note_unit(started, plan_unit);
    }
}
