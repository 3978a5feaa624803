//! What is asked again, against a server on loopback that follows a script.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use shippy_http::Connection;

const TIMEOUT: Duration = Duration::from_secs(30);
const WHOLE: &str = "200 OK\r\nContent-Length: 6\r\n\r\n\"abcd\"";
const HALF: &str = "200 OK\r\nContent-Length: 6\r\n\r\n\"ab";
/// In place of a response: the connection is closed.
const NOTHING: &str = "";

/// Gives each request the next response, and the last for ever. It hangs up after any but [`WHOLE`].
/// The receiver gets each request's body.
fn server(responses: &'static [&'static str]) -> (Connection, Receiver<Vec<u8>>) {
    let (listener, (tell, bodies)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut responses = responses.iter().chain(responses.last().into_iter().cycle());
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            loop {
                let lines = stream.by_ref().lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                if head.is_empty() {
                    break;
                }
                let length = head.iter().find_map(|it| it.strip_prefix("content-length: "));
                let mut body = vec![0; length.map_or(0, |it| it.parse().unwrap())];
                stream.read_exact(&mut body).unwrap();
                let (_, response) = (tell.send(body), *responses.next().unwrap());
                if response != NOTHING {
                    write!(stream.get_mut(), "HTTP/1.1 {response}").unwrap();
                }
                if response != WHOLE {
                    break;
                }
            }
        }
    });
    (Connection::new(&url, None, None, false).unwrap(), bodies)
}

#[tokio::test]
async fn an_upload_on_a_pooled_connection_that_closes_is_sent_again_whole() {
    let (connection, bodies) = server(&[WHOLE, NOTHING, WHOLE]);
    let content = Vec::from_iter((0..200_000u32).flat_map(u32::to_le_bytes));
    for _ in 0..2 {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&content).unwrap();
        connection.put("/", file, false, TIMEOUT).await.unwrap();
    }
    assert!(Vec::from_iter(bodies.try_iter()) == [&content[..]; 3]);
}

#[tokio::test]
async fn a_response_that_broke_off_is_never_joined_to_the_next() {
    const OTHER: &[&str] = &["200 OK\r\nContent-Length: 6\r\n\r\n\"xy", WHOLE];
    let connection = server(OTHER).0;
    let mut answer = connection.get("/", TIMEOUT).await.unwrap();
    let error = answer.take(6).await.unwrap_err();
    answer.restart(error).await.unwrap();
    assert_eq!(answer.take(6).await.unwrap(), b"\"abcd\"");

    for has_keepalives in [false, true] {
        let connection = server(OTHER).0;
        let answer = connection.post("/", &(), TIMEOUT).await.unwrap();
        let text: anyhow::Result<String> = match has_keepalives {
            false => answer.json().await,
            true => answer.json_after_keepalives().await,
        };
        assert_eq!(text.unwrap(), "abcd");
    }
}

#[tokio::test]
async fn a_request_that_always_breaks_is_tried_five_times() {
    for responses in [&[NOTHING][..], &[HALF], &[NOTHING, HALF, NOTHING, HALF]] {
        let (connection, bodies) = server(responses);
        let read = async { connection.get("/", TIMEOUT).await?.bytes(6).await };
        assert!(read.await.unwrap_err().to_string().contains("broke 5 times"));
        assert_eq!(bodies.try_iter().count(), 5);
    }
}

#[tokio::test]
async fn retry_after_is_heeded_in_seconds_or_as_a_date_by_the_servers_clock() {
    for responses in [
        &["503 X\r\nRetry-After: 1\r\n\r\n", WHOLE],
        &["429 X\r\nRetry-After: 1\r\n\r\n", WHOLE],
        &[
            "503 X\r\nDate: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:38 GMT\r\n\r\n",
            WHOLE,
        ],
    ] {
        let start = Instant::now();
        server(responses).0.get("/", TIMEOUT).await.unwrap();
        assert!(start.elapsed() >= Duration::from_secs(1));
    }
}

#[tokio::test]
async fn a_request_waits_only_if_it_is_asked_to_and_only_within_its_limit() {
    const BUSY: &str = "503 X\r\nRetry-After: 1\r\n\r\n";
    for responses in [&["503 X\r\n\r\n", WHOLE], &["503 X\r\nRetry-After: 30\r\n\r\n", WHOLE]] {
        assert!(server(responses).0.get("/", TIMEOUT).await.is_err());
    }
    assert!(server(&[BUSY, WHOLE]).0.post_unless_busy("/", &(), TIMEOUT).await.is_err());
    let connection = server(&[BUSY, BUSY, WHOLE]).0;
    let _limit = connection.progress().limit_pauses(Duration::from_millis(1500));
    assert!(connection.get("/", TIMEOUT).await.is_err());
}
