//! A worker that does what the test tells it to, over raw HTTP.

use std::net::TcpStream;

use serde_json::json;
use shippy_api::work::{FILES, FINISH, LEASE, LeaseRequest, LeaseResponse, LeasedRun, Outcome};
use shippy_toolchain::Inventory;
use shippy_unit::{BlobId, Record};

use crate::harness::TestBox;
use crate::harness::http::{Client, Response};
use crate::harness::unit::Unit;

pub struct FakeWorker {
    pub client: Client,
    pub ask: LeaseRequest,
}

impl FakeWorker {
    /// It has the box's own system image and toolchains.
    pub fn add(test_box: &TestBox, name: &str, pool: &str) -> Self {
        let client = Client::new(test_box, &test_box.ctl(&["worker", "add", name, "--pool", pool]));
        let image = test_box.status()["image"].as_str().unwrap().parse().unwrap();
        let toolchains = Inventory::default().scan(&test_box.dir().join("toolchains"));
        Self {
            client,
            ask: LeaseRequest {
                image,
                platform: None,
                replica: None,
                toolchains: Some(toolchains),
                slots: 1,
                wait: true,
            },
        }
    }

    /// Dropping the connection stops waiting.
    pub fn wait(&self) -> TcpStream {
        let body = json!(self.ask).to_string();
        self.client.begin(
            "POST",
            LEASE,
            &format!("Content-Length: {}", body.len()),
            body.as_bytes(),
        )
    }

    pub fn order(&self, mut waiting: TcpStream) -> LeasedRun {
        for _ in 0..3 {
            match serde_json::from_slice(&Response::read(waiting).expect(200)).unwrap() {
                LeaseResponse::Run(order) => return *order,
                LeaseResponse::Idle { .. } => waiting = self.wait(),
            }
        }
        panic!("it gets no run");
    }

    pub fn lease(&self) -> LeasedRun {
        self.order(self.wait())
    }

    pub fn file(&self, method: &str, order: &LeasedRun, content: &str) -> Response {
        let path = format!("{FILES}/{}/{}", order.lease, BlobId::of_bytes(content.as_bytes()));
        self.client.request(method, &path, if method == "PUT" { content.as_bytes() } else { b"" })
    }

    /// Says that the run read and made what `unit` did, and sends no file.
    pub fn only_say(&self, order: &LeasedRun, unit: &Unit) -> Response {
        let record = Record { readings: unit.readings.clone(), result: unit.result.clone() };
        let outcome = Outcome::Finished { record: Box::new(record), image: self.ask.image };
        self.client.post(FINISH, &json!({ "lease": order.lease, "outcome": outcome }))
    }

    pub fn finish(&self, order: &LeasedRun, unit: &Unit) {
        for blob in unit.result.files.values() {
            self.file("PUT", order, std::str::from_utf8(&unit.contents[&blob.digest]).unwrap())
                .expect(204);
        }
        self.only_say(order, unit).expect(204);
    }
}
