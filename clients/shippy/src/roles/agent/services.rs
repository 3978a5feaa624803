//! What an agent keeps for one build, whether it has started cargo or has joined a plain one.

use std::rc::Rc;

use anyhow::Result;

use super::demands::Demands;
use super::handler::{Handler, WithBox};
use crate::local::Store;
use crate::prefetch::{PlanInputs, Prefetcher};
use crate::remote::{Remote, uploads::Uploads};
use crate::report::{Fault, Report};
use crate::settings::{Settings, Upload};

pub struct Services {
    pub store: Rc<Store>,
    pub remote: Option<Rc<Remote>>,
    pub demands: Rc<Demands>,
    transfers: Option<(Uploads, Rc<Prefetcher>)>,
    /// A plan names the files of the user's own crates.
    may_upload_plan: bool,
}

impl Services {
    /// The handler is for the build's server. Uploads go on until it is dropped.
    pub fn start(
        settings: &Settings,
        report: &Rc<Report>,
        plan: PlanInputs,
        defers: bool,
    ) -> Result<(Self, Handler)> {
        let store = Rc::new(Store::open(&settings.store)?);
        let connection = settings.connection(|why| report.warn(Fault::Box, why));
        let connection = connection.unwrap_or_else(|error| {
            report.warn(Fault::Box, format_args!("{error:#}; building without the box"));
            None
        });
        let max_bytes = settings.max_size.as_u64();
        let remote =
            connection.map(|it| Rc::new(Remote::new(it, store.clone(), max_bytes, report.clone())));
        let demands = Rc::new(Demands::new(store.clone(), remote.clone()));
        let (mut with_box, mut transfers) = (None, None);
        if let Some(remote) = &remote {
            let (uploads, sender) = Uploads::start(remote.clone())?;
            let prefetcher = Rc::new(Prefetcher::new(remote.clone(), plan, defers));
            transfers = Some((uploads, prefetcher.clone()));
            with_box = Some(WithBox { remote: remote.clone(), prefetcher, uploads: sender });
        }
        let handler = Handler { report: report.clone(), demands: demands.clone(), with_box };
        let may_upload_plan = settings.upload == Upload::All;
        Ok((Self { store, remote, demands, transfers, may_upload_plan }, handler))
    }

    /// Waits for the uploads, or for `cancelled`. Returns the prefetcher if it should upload its plan now.
    pub async fn finish_uploads(
        &mut self,
        cancelled: impl Future<Output = ()>,
    ) -> Option<Rc<Prefetcher>> {
        let (uploads, prefetcher) = self.transfers.take()?;
        prefetcher.stop_fetching();
        (uploads.finish(cancelled).await && self.may_upload_plan).then_some(prefetcher)
    }

    /// Asks the box, if the build has had no need to.
    pub async fn is_box_usable(&self) -> bool {
        let Some(remote) = &self.remote else { return false };
        remote.catch_up().await;
        !remote.is_down()
    }
}
