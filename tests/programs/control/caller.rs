//! A client of the control socket that sends whatever bytes it is given.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use rustix::net::SendFlags;
use serde_json::{Value, json};
use shippy_wire::blocking::Channel;

use crate::harness::TestBox;

pub struct Caller {
    pub channel: Channel,
    /// The first thing that the broker sent.
    pub greeting: Value,
}

/// Connects, and reads nothing.
pub fn connect(socket: &Path) -> Channel {
    let channel = Channel::connect(socket).unwrap();
    channel.set_timeout(Some(Duration::from_secs(120))).unwrap();
    channel
}

impl Caller {
    pub fn of(test_box: &TestBox) -> Self {
        Self::greeted_on(connect(&test_box.socket()))
    }

    pub fn greeted_on(channel: Channel) -> Self {
        let (greeting, _) = channel.recv().unwrap().expect("no greeting");
        Self { channel, greeting }
    }

    /// `None` if the broker has closed the connection.
    pub fn receive(&self) -> Option<Value> {
        self.channel.recv().unwrap().map(|(answer, _)| answer)
    }

    pub fn ask_bytes(&self, datagram: &[u8]) -> Option<Value> {
        rustix::net::send(self.channel.as_fd(), datagram, SendFlags::NOSIGNAL).unwrap();
        self.receive()
    }

    pub fn ask(&self, request: Value) -> Value {
        self.ask_bytes(request.to_string().as_bytes()).expect("the broker hung up")
    }

    /// The request must be answered with a bare `success`.
    #[track_caller]
    pub fn succeed(&self, request: Value) {
        assert_eq!(self.ask(request), json!({"type": "success"}));
    }

    /// The request must be answered with an error whose message holds `words`.
    #[track_caller]
    pub fn fail(&self, request: Value, words: &str) {
        assert_error(&self.ask(request), words);
    }

    pub fn record(&self) -> Value {
        self.ask(json!({"type": "whoami"}))
    }

    pub fn new_token(&self) -> String {
        let answer = self.ask(json!({"type": "new_token"}));
        answer["token"].as_str().unwrap_or_else(|| panic!("no token: {answer}")).to_owned()
    }
}

#[track_caller]
pub fn assert_error(answer: &Value, words: &str) {
    assert_eq!(answer["type"], "error", "{answer}");
    assert!(answer["msg"].as_str().unwrap().contains(words), "{answer} does not say {words:?}");
}

/// A program must have ended with `status`, and have said `words` on standard error.
#[track_caller]
pub fn assert_exit(output: &Output, status: i32, words: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(said.contains(words), "{said:?} does not say {words:?}");
}
