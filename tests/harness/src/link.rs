//! A slow link on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::{sync::mpsc, thread, time::Duration};

use crate::TestBox;

/// Takes all that comes at once, as a tunnel does, and passes it on slowly.
fn trickle(mut from: TcpStream, mut to: TcpStream, bytes_a_second: u32) {
    let (keep, kept) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut piece = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut piece) {
            let _ = keep.send(piece[..length].into());
        }
    });
    thread::spawn(move || {
        for piece in kept {
            thread::sleep(Duration::from_secs(piece.len() as u64) / bytes_a_second);
            to.write_all(&piece)?;
        }
        to.shutdown(Shutdown::Both)
    });
}

/// The URL of the box by a link on which each connection has this rate.
pub fn slow_link(test_box: &TestBox, bytes_a_second: u32) -> String {
    let (listener, address) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), test_box.address().to_owned());
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&address) else { return };
            trickle(client.try_clone().unwrap(), server.try_clone().unwrap(), bytes_a_second);
            trickle(server, client, bytes_a_second);
        }
    });
    url
}
