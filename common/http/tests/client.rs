//! What reqwest does not do by default, against a server on loopback.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use shippy_http::{Address, Connection, Stalled, StatusCode, status_of};

const TIMEOUT: Duration = Duration::from_secs(1);
const CHUNK_BYTES: usize = 8 << 10;
const CHUNKS: usize = 100;

/// Serves one connection: reads a request's head, and leaves the rest to `respond`.
fn server(respond: impl FnOnce(BufReader<TcpStream>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // With a small window, an upload is acknowledged only as it is read.
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, CHUNK_BYTES).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        stream.by_ref().lines().find(|line| line.as_ref().unwrap().is_empty());
        respond(stream);
    });
    url
}

async fn upload_to(url: &str) -> anyhow::Result<()> {
    // Bodies are compressed. Each of these hashes still takes its eight bytes.
    let hash = |it: usize| BuildHasherDefault::<DefaultHasher>::new().hash_one(it);
    let body = Vec::from_iter((0..CHUNKS * CHUNK_BYTES / 8).map(hash));
    Connection::new(url, None, None, false)?.post("/", &body, TIMEOUT).await.map(drop)
}

#[tokio::test]
async fn an_upload_may_outlast_the_timeout_only_while_the_server_reads_it() {
    let slow = server(|mut stream| {
        for _ in 0..CHUNKS {
            stream.read_exact(&mut [0; CHUNK_BYTES]).unwrap();
            thread::sleep(2 * TIMEOUT / CHUNKS as u32);
        }
        stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
        // Closing with the rest unread would reset the connection.
        _ = io::copy(&mut stream, &mut io::sink());
    });
    let stopped = server(|_stream| thread::sleep(10 * TIMEOUT));
    let (slow, stopped) = tokio::join!(upload_to(&slow), upload_to(&stopped));
    slow.unwrap();
    assert!(stopped.unwrap_err().is::<Stalled>());
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let target =
        server(|mut it| it.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap());
    let head = format!("HTTP/1.1 307 Moved\r\nLocation: {target}\r\nContent-Length: 0\r\n\r\n");
    let url = server(move |mut it| it.get_mut().write_all(head.as_bytes()).unwrap());
    let connection = Connection::new(&url, None, None, false).unwrap();
    let error = connection.get("/", 10 * TIMEOUT).await.map(drop).unwrap_err();
    assert_eq!(status_of(&error), Some(StatusCode::TEMPORARY_REDIRECT));
}

#[test]
fn an_address_that_a_url_parser_would_mend_is_refused() {
    assert_eq!("https://Box.example/cache/".parse::<Address>().unwrap().port, 443);
    for url in ["http:localhost", "http:///localhost", " http://localhost", r"http://localhost\x"] {
        assert!(url.parse::<Address>().is_err(), "{url}");
    }
}
