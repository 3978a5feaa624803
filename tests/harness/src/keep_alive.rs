//! An HTTP client that keeps its connection, for benchmarks. A broken one is an error, not a panic.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use shippy_unit::BlobId;

use crate::http::blob_path;
use crate::unit::Unit;

pub struct KeepAliveClient {
    address: String,
    token: String,
    connection: Option<BufReader<TcpStream>>,
}

impl KeepAliveClient {
    pub fn new(address: &str, token: &str) -> Self {
        Self { address: address.into(), token: token.into(), connection: None }
    }

    pub fn head(&self, method: &str, path: &str, length: usize) -> String {
        let headers = format!(
            "Host: box\r\nAuthorization: Bearer {}\r\nContent-Length: {length}",
            self.token
        );
        format!("{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n")
    }

    /// The body of a successful answer. Any other status is an error.
    pub fn ask(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<Vec<u8>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => BufReader::new(TcpStream::connect(&self.address)?),
        };
        connection.get_ref().set_read_timeout(Some(Duration::from_secs(70)))?;
        connection
            .get_ref()
            .write_all(&[self.head(method, path, body.len()).as_bytes(), body].concat())?;
        let lines =
            (&mut connection).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<io::Result<Vec<_>>>()?;
        let length =
            head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        connection.read_exact(&mut body)?;
        match head.first() {
            Some(status) if status.starts_with("HTTP/1.1 2") => {
                self.connection = Some(connection);
                Ok(body)
            }
            status => {
                Err(io::Error::other(format!("{status:?} {}", String::from_utf8_lossy(&body))))
            }
        }
    }

    pub fn upload(&mut self, content: &[u8]) -> io::Result<()> {
        self.ask("PUT", &blob_path(BlobId::of_bytes(content)), content).map(drop)
    }

    /// Uploads a unit's files and offers it.
    pub fn send(&mut self, unit: &Unit) -> io::Result<()> {
        unit.contents.values().try_for_each(|content| self.upload(content))?;
        let answer = self.ask("POST", "/v1/offer", json!(unit.offer()).to_string().as_bytes())?;
        assert!(!answer.starts_with(br#"{"type":"missing""#), "an acknowledged upload was lost");
        Ok(())
    }
}
