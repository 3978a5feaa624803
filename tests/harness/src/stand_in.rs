//! A stand-in for the box: it asks a real one, and then answers as the test tells it to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::http::{Client, Response};

#[derive(Clone)]
pub struct Request {
    pub path: String,
    /// Decompressed, if it came compressed.
    pub body: Vec<u8>,
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// One request, the real box's answer to it, and the way back to the client.
pub struct Exchange {
    pub request: Request,
    pub honest: Response,
    pub client: TcpStream,
}

impl Exchange {
    /// `headers` are whole lines.
    pub fn head(&mut self, status: u16, headers: &str) -> io::Result<()> {
        write!(self.client, "HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}\r\n")
    }

    pub fn answer(&mut self, status: u16, body: &[u8]) -> io::Result<()> {
        self.head(status, &format!("Content-Length: {}\r\n", body.len()))?;
        self.client.write_all(body)
    }

    pub fn pass_on(&mut self) -> io::Result<()> {
        let body = std::mem::take(&mut self.honest.body);
        self.answer(self.honest.status, &body)
    }

    pub fn pass_on_changed(&mut self, change: impl FnOnce(&mut Value)) -> io::Result<()> {
        let mut json = serde_json::from_slice(&self.honest.body).unwrap();
        change(&mut json);
        self.answer(200, json.to_string().as_bytes())
    }
}

pub struct StandIn {
    pub url: String,
    heard: Arc<Mutex<Vec<Request>>>,
}

impl StandIn {
    /// `answer` gets the requests whose path begins with `route`. The others are passed on.
    pub fn start(
        real: Client,
        route: &'static str,
        answer: impl Fn(&mut Exchange) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let heard = Arc::new(Mutex::new(Vec::new()));
        let log = heard.clone();
        let serve = Arc::new(move |client: TcpStream| {
            let (method, request) = read_request(&client)?;
            log.lock().unwrap().push(request.clone());
            let honest = real.request(&method, &request.path, &request.body);
            let mut exchange = Exchange { request, honest, client };
            if exchange.request.path.starts_with(route) {
                answer(&mut exchange)
            } else {
                exchange.pass_on()
            }
        });
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(client));
            }
        });
        Self { url, heard }
    }

    pub fn heard(&self) -> Vec<Request> {
        self.heard.lock().unwrap().clone()
    }

    pub fn was_sent(&self, text: &str) -> bool {
        self.heard().iter().any(|request| String::from_utf8_lossy(&request.body).contains(text))
    }
}

fn read_request(client: &TcpStream) -> io::Result<(String, Request)> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').map(String::from);
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    if head.iter().any(|line| line == "content-encoding: zstd") {
        body = zstd::decode_all(&body[..])?;
    }
    Ok((words.next().unwrap(), Request { path: words.next().unwrap(), body }))
}
