//! An HTTP client that sends exactly what it is told to, one request a connection.

use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use shippy_api::http::{
    BLOBS, Candidate, Candidates, ErrorBody, FETCH, LOOKUP, OFFER, OfferResponse,
};
use shippy_unit::{BlobId, Key, Offer, RecipeId, UnitResult};

use crate::TestBox;

/// The bearer of one token, or of none.
#[derive(Clone)]
pub struct Client {
    address: String,
    authorization: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Response {
    pub status: u16,
    /// In lower case, without the date.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

fn unchunked(mut rest: &[u8]) -> Vec<u8> {
    let (mut whole, mut line) = (Vec::new(), String::new());
    while rest.read_line(&mut line).unwrap() > 0 {
        let length = usize::from_str_radix(std::mem::take(&mut line).trim(), 16).unwrap();
        whole.extend(&rest[..length]);
        rest = &rest[length + 2..];
    }
    whole
}

impl Response {
    /// Reads until the box closes the connection.
    pub fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let end = bytes.windows(4).position(|four| four == b"\r\n\r\n").expect("no answer");
        let head = String::from_utf8_lossy(&bytes[..end]).to_lowercase();
        let headers = head.lines().skip(1).filter(|line| !line.starts_with("date:"));
        let body = &bytes[end + 4..];
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            headers: headers.map(String::from).collect(),
            body: if head.contains("chunked") { unchunked(body) } else { body.into() },
        }
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Vec<u8> {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.body));
        self.body
    }

    /// The message of a refusal, which must have this status.
    #[track_caller]
    pub fn refusal(self, status: u16) -> String {
        serde_json::from_slice::<ErrorBody>(&self.expect(status)).unwrap().msg
    }
}

impl Client {
    pub fn new(test_box: &TestBox, token: &str) -> Self {
        let authorization = format!("Authorization: Bearer {token}\r\n");
        Self { authorization, ..Self::anonymous(test_box) }
    }

    pub fn anonymous(test_box: &TestBox) -> Self {
        Self { address: test_box.address().into(), authorization: String::new() }
    }

    /// Sends a request's head with one more header, and `start` in the same packet.
    pub fn begin(&self, method: &str, path: &str, header: &str, start: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        // It only turns a hang into a failure.
        stream.set_read_timeout(Some(Duration::from_secs(50))).unwrap();
        let fixed = format!("Host: box\r\nConnection: close\r\n{}", self.authorization);
        let head = format!("{method} {path} HTTP/1.1\r\n{fixed}{header}\r\n\r\n");
        stream.write_all(&[head.as_bytes(), start].concat()).unwrap();
        stream
    }

    pub fn request(&self, method: &str, path: &str, body: &[u8]) -> Response {
        Response::read(self.begin(method, path, &format!("Content-Length: {}", body.len()), body))
    }

    pub fn request_with(&self, method: &str, path: &str, header: &str, body: &[u8]) -> Response {
        let headers = format!("{header}\r\nContent-Length: {}", body.len());
        Response::read(self.begin(method, path, &headers, body))
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.request("POST", path, body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn upload(&self, content: &[u8]) -> BlobId {
        let digest = BlobId::of_bytes(content);
        self.request("PUT", &blob_path(digest), content).expect(204);
        digest
    }

    pub fn download(&self, digest: BlobId) -> Response {
        self.request("GET", &blob_path(digest), b"")
    }

    #[track_caller]
    pub fn offer(&self, offer: &Offer) -> OfferResponse {
        serde_json::from_slice(&self.post(OFFER, &json!(offer)).expect(200)).unwrap()
    }

    #[track_caller]
    pub fn lookup(&self, recipe: RecipeId) -> Vec<Candidate> {
        let body = self.post(LOOKUP, &json!({ "recipe": recipe })).expect(200);
        serde_json::from_slice::<Candidates>(&body).unwrap().candidates
    }

    #[track_caller]
    pub fn fetch(&self, key: Key) -> Option<UnitResult> {
        let response = self.post(FETCH, &json!({ "key": key }));
        (response.status != 404).then(|| serde_json::from_slice(&response.expect(200)).unwrap())
    }
}

pub fn blob_path(digest: BlobId) -> String {
    format!("{BLOBS}/{digest}")
}
