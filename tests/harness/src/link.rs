//! A slow link on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::{sync::mpsc, thread, time::Duration};

use crate::TestBox;

/// Takes all that comes at once, as a tunnel does, and passes it on slowly.
fn trickle(mut from: TcpStream, mut to: TcpStream, rate: usize) {
    let (keep, kept) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut piece = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut piece) {
            let _ = keep.send(piece[..length].into());
        }
    });
    thread::spawn(move || {
        for piece in kept {
            thread::sleep(Duration::from_secs_f64(piece.len() as f64 / rate as f64));
            to.write_all(&piece)?;
        }
        to.shutdown(Shutdown::Both)
    });
}

/// The URL of the box by a link on which each connection has this rate.
pub fn slow_link(test_box: &TestBox, rate: usize) -> String {
    format!("http://{}", slow_link_from("127.0.0.1", test_box.address(), rate))
}

/// Listens on `host`, and passes on `rate` bytes a second to and from `target`.
pub fn slow_link_from(host: &str, target: &str, rate: usize) -> SocketAddr {
    let (listener, address) = (TcpListener::bind((host, 0)).unwrap(), target.to_owned());
    let start = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&address) else { return };
            trickle(client.try_clone().unwrap(), server.try_clone().unwrap(), rate);
            trickle(server, client, rate);
        }
    });
    start
}
