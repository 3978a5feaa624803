//! Sends units to the box, each after all that it was built from.

use std::collections::HashMap;
use std::{cell::RefCell, rc::Rc};

use anyhow::Result;
use futures_util::future::OptionFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use shippy_api::http::OfferResponse;
use shippy_unit::{Digest, Key, Offer, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::protocol::{Prerequisite, Upload};
use super::{Remote, progress, refill};
use crate::local::Marks;
use crate::logging::OrLog;
use crate::report::{Fault, UnitId, Verbosity};

const MAX_PARALLEL_UPLOADS: usize = 4;

/// A local hit on a result that ran here, and that the box has taken before.
pub struct Reupload {
    pub unit: UnitId,
    pub key: Key,
    /// The order in which the unit started. It comes after all that it is built from.
    pub started: usize,
    pub upload: Box<Upload>,
}

pub enum Message {
    Send(UnitId, Box<Upload>),
    SendAgain(Reupload),
    /// The sender is dropped, which wakes its receiver, once nothing is being sent.
    Flush(oneshot::Sender<()>),
}

pub struct Sender(mpsc::UnboundedSender<Message>);

impl Sender {
    pub fn send(&self, unit: UnitId, upload: Box<Upload>) {
        self.0.send(Message::Send(unit, upload)).or_log("cannot queue an upload");
    }

    pub fn send_if_lost(&self, result: Reupload) {
        self.0.send(Message::SendAgain(result)).or_log("cannot queue an upload");
    }

    /// Returns once all that can be sent has been.
    pub async fn flush(&self) {
        let (busy, idle) = oneshot::channel();
        let _ = self.0.send(Message::Flush(busy));
        let _ = idle.await;
    }
}

pub struct Uploads {
    task: JoinHandle<()>,
    queue: Rc<RefCell<Queue>>,
    remote: Rc<Remote>,
}

struct Queue {
    marks: Marks,
    /// Every upload that has not ended, by a number of its own.
    open: HashMap<usize, (UnitId, Rc<Upload>)>,
    /// The uploads that wait for each mark.
    waiting: HashMap<Digest, Vec<usize>>,
    /// Marks that are set although the box has lost their result, each with the first upload that
    /// sends it again. Later uploads wait for that one.
    lost: HashMap<Digest, usize>,
    ready: Vec<usize>,
}

impl Queue {
    fn unmet<'a>(&self, upload: &'a Upload) -> Option<&'a Prerequisite> {
        upload.needs.iter().find(|need| !need.is_met(&self.marks))
    }

    fn consider(&mut self, number: usize) {
        let Some((_, upload)) = self.open.get(&number).cloned() else { return };
        let is_lost = |mark: &&Digest| self.lost.get(*mark).is_some_and(|by| *by < number);
        let lost = upload.needs.iter().flat_map(|need| &need.marks).find(is_lost);
        match self.unmet(&upload).map(|need| &need.marks[..]).or(lost.map(std::slice::from_ref)) {
            Some(marks) => {
                marks.iter().for_each(|mark| self.waiting.entry(*mark).or_default().push(number))
            }
            None => self.ready.push(number),
        }
    }

    fn add(&mut self, number: usize, unit: UnitId, upload: Box<Upload>, remote: &Remote) {
        let outputs = upload.offer.iter().flat_map(Offer::outputs);
        remote.count_pending(outputs.map(|(_, blob)| blob.digest), &upload.paths);
        self.open.insert(number, (unit, upload.into()));
        self.consider(number);
    }

    /// Looks again at the uploads that wait for one that has ended, with or without success.
    fn wake(&mut self, ended: usize, upload: &Upload) {
        self.lost.retain(|_, by| *by != ended);
        let woken: Vec<_> =
            upload.provides.iter().filter_map(|mark| self.waiting.remove(mark)).flatten().collect();
        woken.into_iter().for_each(|number| self.consider(number));
    }
}

impl Uploads {
    /// Sending goes on until the [`Sender`] is dropped.
    pub fn start(remote: Rc<Remote>) -> Result<(Self, Sender)> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let queue = Queue {
            marks: remote.store.marks()?,
            open: HashMap::new(),
            waiting: HashMap::new(),
            lost: HashMap::new(),
            ready: Vec::new(),
        };
        let queue = Rc::new(RefCell::new(queue));
        let (filtered, to_send) = mpsc::unbounded_channel();
        let filtering = refill::filter(receiver, filtered, remote.clone());
        let sending = send_all(to_send, queue.clone(), remote.clone());
        let task = spawn_local(async { _ = tokio::join!(filtering, sending) });
        Ok((Self { task, queue, remote }, Sender(sender)))
    }

    /// Waits until nothing more can be sent, or for `cancelled`, and reports what is left. Says
    /// whether it got to the end.
    pub async fn finish(mut self, cancelled: impl Future<Output = ()>) -> bool {
        let Remote { report, traffic, .. } = &*self.remote;
        let watched = (report.verbosity == Verbosity::Progress).then_some(traffic);
        let failure = tokio::select! {
            never = progress::after_cargo(watched, || self.queue.borrow().open.len()) => match never {},
            _ = self.remote.while_build_waits(&mut self.task) => self.remote.is_unwritable().then_some("the box cannot be used"),
            () = cancelled => Some("the build was interrupted"),
        };
        self.task.abort();
        let queue = self.queue.borrow();
        for (unit, upload) in queue.open.values().filter(|(_, upload)| upload.offer.is_some()) {
            match (failure, queue.unmet(upload)) {
                (None, Some(Prerequisite { name, .. })) => {
                    let why = format!("it is built from {name}, which is not shared");
                    report.add_reason(*unit, Reason::NotShareable(why));
                }
                _ => report.drop_upload(
                    *unit,
                    failure.unwrap_or("another build has yet to send what it is built from"),
                ),
            }
        }
        failure.is_none()
    }
}

async fn send_all(
    mut receiver: mpsc::UnboundedReceiver<Message>,
    queue: Rc<RefCell<Queue>>,
    remote: Rc<Remote>,
) {
    let (mut sending, mut numbers, mut flushing) = (FuturesUnordered::new(), 0.., Vec::new());
    loop {
        while sending.len() < MAX_PARALLEL_UPLOADS {
            let mut queue = queue.borrow_mut();
            let Some(number) = queue.ready.pop() else { break };
            if let Some((_, upload)) = queue.open.get(&number).cloned() {
                let remote = &remote;
                sending.push(async move {
                    let offered = upload.offer.as_ref().map(|it| remote.offer(it, &upload.paths));
                    (number, OptionFuture::from(offered).await.transpose())
                });
            }
        }
        if sending.is_empty() {
            flushing.clear();
        }
        tokio::select! {
            Some(message) = receiver.recv() => match message {
                Message::Flush(busy) => flushing.push(busy),
                Message::Send(unit, upload) => {
                    queue.borrow_mut().add(numbers.next().unwrap_or_default(), unit, upload, &remote);
                }
                Message::SendAgain(Reupload { unit, upload, .. }) => {
                    let (mut queue, number) = (queue.borrow_mut(), numbers.next().unwrap_or_default());
                    remote.report.add_reason(unit, Reason::LostByBox);
                    upload.provides.iter().for_each(|mark| _ = queue.lost.entry(*mark).or_insert(number));
                    queue.add(number, unit, upload, &remote);
                }
            },
            Some((number, sent)) = sending.next() => {
                let mut queue = queue.borrow_mut();
                let Some((unit, upload)) = queue.open.remove(&number) else { continue };
                match sent {
                    Ok(answer) => {
                        queue.marks.set(&upload.provides, upload.recipe);
                        if answer == Some(OfferResponse::AwaitsToolchain) {
                            remote.report.add_reason(unit, Reason::AwaitsToolchain);
                            let fix = "`shippyctl toolchain add SYSROOT` on the box adds it";
                            remote.report.warn(Fault::Toolchain, format_args!("the box lacks this toolchain, so your uploads reach nobody else yet; {fix}"));
                        }
                    }
                    Err(error) => remote.report.drop_upload(unit, format_args!("{error:#}")),
                }
                queue.wake(number, &upload);
            }
            // An earlier build of the same agent may have sent what these were waiting for.
            else => {
                let mut queue = queue.borrow_mut();
                queue.waiting.clear();
                Vec::from_iter(queue.open.keys().copied()).into_iter().for_each(|it| queue.consider(it));
                if queue.ready.is_empty() {
                    return;
                }
            }
        }
    }
}
