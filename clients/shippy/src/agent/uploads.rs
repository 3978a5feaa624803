//! Sends units to the box, each after all that it was built from.

use std::collections::HashMap;
use std::{cell::RefCell, rc::Rc};

use anyhow::Result;
use futures_util::stream::{FuturesUnordered, StreamExt};
use shippy_unit::Digest;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::manner::Manner;
use super::report::{Report, UnitId};
use super::{progress, remote::Remote};
use crate::protocol::{Need, Upload};
use crate::store::{Marks, Store};

const AT_ONCE: usize = 4;

enum Message {
    Send(UnitId, Box<Upload>),
    /// Dropped when nothing is being sent.
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Sender(mpsc::UnboundedSender<Message>);

impl Sender {
    pub fn send(&self, unit: UnitId, upload: Box<Upload>) {
        let _ = self.0.send(Message::Send(unit, upload));
    }

    /// Returns once all that can be sent has been.
    pub async fn flush(&self) {
        let (busy, idle) = oneshot::channel();
        let _ = self.0.send(Message::Flush(busy));
        let _ = idle.await;
    }
}

pub struct Uploads {
    sender: Sender,
    task: JoinHandle<()>,
    queue: Rc<RefCell<Queue>>,
    remote: Rc<Remote>,
    report: Rc<Report>,
}

struct Queue {
    marks: Marks,
    /// Every upload that has not ended, by a number of its own.
    open: HashMap<usize, (UnitId, Rc<Upload>)>,
    /// The uploads that wait for each mark.
    waiting: HashMap<Digest, Vec<usize>>,
    ready: Vec<usize>,
}

impl Queue {
    fn unmet<'a>(&self, upload: &'a Upload) -> Option<&'a Need> {
        upload.needs.iter().find(|need| !need.is_met(&self.marks))
    }

    fn consider(&mut self, number: usize) {
        let Some((_, upload)) = self.open.get(&number).cloned() else { return };
        match self.unmet(&upload) {
            Some(need) => need
                .marks
                .iter()
                .for_each(|mark| self.waiting.entry(*mark).or_default().push(number)),
            None => self.ready.push(number),
        }
    }

    fn sent(&mut self, upload: &Upload) {
        self.marks.set(&upload.gives, upload.offer.recipe.digest());
        let woken: Vec<_> =
            upload.gives.iter().filter_map(|mark| self.waiting.remove(mark)).flatten().collect();
        woken.into_iter().for_each(|number| self.consider(number));
    }
}

impl Uploads {
    pub fn start(remote: Rc<Remote>, store: &Store, report: Rc<Report>) -> Result<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let queue = Queue {
            marks: store.marks()?,
            open: HashMap::new(),
            waiting: HashMap::new(),
            ready: Vec::new(),
        };
        let queue = Rc::new(RefCell::new(queue));
        let task = spawn_local(send_all(receiver, queue.clone(), remote.clone(), report.clone()));
        Ok(Self { sender: Sender(sender), task, queue, remote, report })
    }

    pub fn sender(&self) -> Sender {
        self.sender.clone()
    }

    /// Waits until nothing more can be sent, or for `give_up`, and reports what is left. Says
    /// whether it got to the end.
    pub async fn finish(mut self, give_up: impl Future<Output = ()>) -> bool {
        drop(self.sender);
        let watched = (self.report.manner == Manner::Lively).then_some(&self.remote.traffic);
        let failure = tokio::select! {
            never = progress::after_cargo(watched, || self.queue.borrow().open.len()) => match never {},
            _ = self.remote.holding_the_build(&mut self.task) => self.remote.takes_nothing().then_some("the box cannot be used"),
            () = give_up => Some("the build was interrupted"),
        };
        self.task.abort();
        let queue = self.queue.borrow();
        for (unit, upload) in queue.open.values() {
            match (failure, queue.unmet(upload)) {
                (None, Some(Need { name, .. })) => {
                    self.report.explain(
                        *unit,
                        format_args!(
                            "it stays on this machine: it is built from {name}, which is not shared"
                        ),
                    );
                }
                _ => self.report.drop_upload(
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
    report: Rc<Report>,
) {
    let (mut sending, mut numbers, mut flushing) = (FuturesUnordered::new(), 0.., Vec::new());
    loop {
        while sending.len() < AT_ONCE {
            let mut queue = queue.borrow_mut();
            let Some(number) = queue.ready.pop() else { break };
            if let Some((_, upload)) = queue.open.get(&number).cloned() {
                let remote = &remote;
                sending.push(async move { (number, remote.offer(&upload).await) });
            }
        }
        if sending.is_empty() {
            flushing.clear();
        }
        tokio::select! {
            Some(message) = receiver.recv() => match message {
                Message::Flush(busy) => flushing.push(busy),
                Message::Send(unit, upload) => {
                    let (mut queue, number) = (queue.borrow_mut(), numbers.next().unwrap_or_default());
                    remote.expect(upload.offer.outputs().map(|(_, blob)| blob.digest), &upload.paths);
                    queue.open.insert(number, (unit, upload.into()));
                    queue.consider(number);
                }
            },
            Some((number, sent)) = sending.next() => {
                let mut queue = queue.borrow_mut();
                match (queue.open.remove(&number), sent) {
                    (Some((_, upload)), Ok(())) => queue.sent(&upload),
                    (Some((unit, _)), Err(error)) => report.drop_upload(unit, format_args!("{error:#}")),
                    (None, _) => {}
                }
            }
            else => return,
        }
    }
}
