//! What the control socket's tests do not reach: documents, abstract names and hang-ups.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use serde::de::IgnoredAny;
use shippy_wire::{
    Address, Channel, Error, Listener, MAX_MESSAGE_BYTES, blocking, document, ijson,
};

#[test]
fn a_value_too_large_for_a_message_travels_as_a_document() {
    let (sender, receiver) = blocking::Channel::pair().unwrap();
    let large = "x".repeat(MAX_MESSAGE_BYTES);
    assert!(matches!(sender.send(&large, &[]), Err(Error::TooLarge { .. })));
    sender.send(&(), &[document::seal(&large).unwrap().as_fd()]).unwrap();

    let ((), documents) = receiver.recv().unwrap().unwrap();
    let size = large.len() + 2;
    assert_eq!(document::read::<String>(&documents[0], size).unwrap(), large);
    assert!(matches!(document::read_bytes(&documents[0], size - 1), Err(Error::TooLarge { .. })));
}

#[test]
fn only_what_its_sender_can_no_longer_change_is_a_document() {
    assert!(File::from(document::seal_bytes(b"1").unwrap()).write_all(b"2").is_err());
    let unsealed = rustix::fs::memfd_create(c"unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
    let (pipe, _) = std::io::pipe().unwrap();
    for descriptor in [unsealed, pipe.into()] {
        assert!(matches!(document::read_bytes(descriptor, 100), Err(Error::NotSealed)));
    }
}

#[test]
fn what_a_type_would_skip_must_be_i_json_too() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let is_taken = |text: &str| ijson::from_slice::<IgnoredAny>(text.as_bytes()).is_ok();
    for good in [r#"{"a":{"a":1},"b":{"a":1}}"#, "-9007199254740991", &nested(32)] {
        assert!(is_taken(good), "{good}");
    }
    let bad_texts = [r#"["\udc00"]"#, r#"{"\ufdd0":1}"#, r#"[{"a":1,"b":{},"\u0061":2}]"#];
    for bad in bad_texts.into_iter().chain(["-9007199254740992", &nested(33)]) {
        assert!(!is_taken(bad), "{bad}");
    }
}

#[tokio::test]
async fn a_listener_with_an_abstract_name_knows_its_peer_and_sees_it_hang_up() {
    let address = Address::named(format!("shippy-wire-test-{}", std::process::id()));
    let mut listener = Listener::bind(address.clone()).unwrap();
    let client = Channel::connect(address).await.unwrap();
    let server = listener.accept().await.unwrap();
    assert_eq!(server.peer().unwrap().pid.cast_unsigned(), std::process::id());

    client.send("last words", &[]).await.unwrap();
    rustix::net::shutdown(&client, rustix::net::Shutdown::Write).unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(20), server.closed()).await.is_err());
    drop(client);
    server.closed().await.unwrap();
    assert_eq!(server.recv::<String>().await.unwrap().unwrap().0, "last words");
    assert!(server.recv::<String>().await.unwrap().is_none());
}
