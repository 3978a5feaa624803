//! What these tests need of the box's HTTP side: to see what a token can do.

use serde_json::Value;
use shippy_unit::BlobId;

use crate::harness::TestBox;
use crate::harness::http::{Client, blob_path};

pub struct Web(Client);

impl Web {
    pub fn anonymous(test_box: &TestBox) -> Self {
        Self(Client::anonymous(test_box))
    }

    pub fn with(test_box: &TestBox, token: &str) -> Self {
        Self(Client::new(test_box, token))
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.0.post(path, body);
        (response.status, serde_json::from_slice(&response.body).unwrap())
    }

    pub fn put(&self, blob: &str) -> u16 {
        self.0.request("PUT", &blob_path(BlobId::of_bytes(blob.as_bytes())), blob.as_bytes()).status
    }

    pub fn get(&self, blob: &str) -> u16 {
        self.0.download(BlobId::of_bytes(blob.as_bytes())).status
    }

    pub fn is_let_in(&self) -> bool {
        match self.get("a blob that nobody has") {
            404 => true,
            401 => false,
            status => panic!("the box answered {status}"),
        }
    }
}
