//! Connections to one server, for a client that has many requests under way.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Address, Channel, Error, Received};

/// The most connections that stay open between requests.
const MAX_IDLE_CONNECTIONS: usize = 64;

/// Gives each request a connection to itself, and reconnects after a restart of the server.
#[derive(Debug)]
pub struct Pool {
    address: Address,
    idle: Mutex<Vec<Channel>>,
}

impl Pool {
    pub fn new(address: impl Into<Address>) -> Self {
        Self { address: address.into(), idle: Mutex::default() }
    }

    /// Sends a request, at most once, and waits for its answer. Safe to cancel.
    pub async fn call<A: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Received<A>, Error> {
        self.call_with_keepalives(request, descriptors, |_| false).await
    }

    /// Like `call`, but passes over the messages for which `is_keepalive` is true.
    pub async fn call_with_keepalives<A: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
        descriptors: &[BorrowedFd<'_>],
        is_keepalive: impl Fn(&A) -> bool,
    ) -> Result<Received<A>, Error> {
        let channel = loop {
            let Some(channel) = self.idle().pop() else {
                let channel = Channel::connect(self.address.clone()).await?;
                channel.send(request, descriptors).await?;
                break channel;
            };
            match channel.send(request, descriptors).await {
                // The server that accepted this connection is gone.
                Err(Error::Io(_)) => {}
                sent => break sent.map(|()| channel)?,
            }
        };
        let answer = loop {
            let message = channel.recv().await?.ok_or(Error::NoAnswer)?;
            if !is_keepalive(&message.0) {
                break message;
            }
        };
        let mut idle = self.idle();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(channel);
        }
        Ok(answer)
    }

    /// For a request that is safe to repeat: if the server dies before it answers, asks once more.
    pub async fn call_with_retry<A: DeserializeOwned>(
        &self,
        request: &(impl Serialize + ?Sized),
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Received<A>, Error> {
        match self.call(request, descriptors).await {
            Err(Error::NoAnswer | Error::Io(_)) => self.call(request, descriptors).await,
            answered => answered,
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Channel>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
