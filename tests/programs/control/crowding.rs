//! One account that floods or stalls the control socket locks nobody else out.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use serde_json::json;

use super::accounts::{ADMIN_GROUP, ALICE, BOB, Machine};
use super::caller::{Caller, assert_error};
use super::web::Web;
use crate::harness::{TestBox, eventually};

fn assert_others_are_served(machine: &Machine) {
    let bob = machine.caller(BOB, &[]);
    bob.succeed(json!({"type": "change", "name": "Bob"}));
    assert!(Web::with(machine, &bob.new_token()).is_let_in());
    assert_eq!(
        machine.caller(BOB, &[ADMIN_GROUP]).ask(json!({"type": "status"}))["type"],
        "status"
    );
}

#[test]
fn an_account_that_holds_many_connections_locks_out_only_itself() {
    let Some(machine) = Machine::start("") else { return };
    let held: Vec<_> = (0..64).map(|_| machine.caller(ALICE, &[])).collect();
    assert!(held.iter().all(|caller| caller.greeting["type"] == "user"));
    for _ in 0..100 {
        assert_error(&machine.caller(ALICE, &[]).greeting, "64 connections");
    }
    assert_others_are_served(&machine);
    drop(held);
    eventually("alice is let in again", || machine.caller(ALICE, &[]).greeting["type"] == "user");
}

#[test]
fn many_accounts_together_cannot_lock_out_an_administrator() {
    let Some(machine) = Machine::start("") else { return };
    shippy_daemon::raise_descriptor_limit().unwrap();
    let crowd: Vec<_> = (5000..5016).map(|uid| (format!("user{uid}"), uid)).collect();
    let accounts = crowd.iter().map(|(name, uid)| (name.as_str(), *uid));
    machine.set_accounts(&accounts.chain([("bob", BOB)]).collect::<Vec<_>>());
    let _held: Vec<_> = (0..1024).map(|index| machine.caller(crowd[index % 16].1, &[])).collect();
    assert_error(&machine.caller(BOB, &[]).greeting, "too many connections");
    machine
        .caller(BOB, &[ADMIN_GROUP])
        .succeed(json!({"type": "add_principal", "principal": "ci"}));
}

#[test]
fn an_account_that_floods_changes_and_reads_no_answer_stops_nobody_else() {
    let Some(machine) = Machine::start("") else { return };
    let done = AtomicBool::new(false);
    std::thread::scope(|threads| {
        for _ in 0..8 {
            let (alice, done) = (machine.connect_as(ALICE, &[]), &done);
            alice.set_timeout(Some(Duration::from_millis(50))).unwrap();
            threads.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    let _ = alice.send(&json!({"type": "change", "name": "again"}), &[]);
                }
            });
        }
        let served = threads.spawn(|| {
            eventually("the flood has begun", || machine.log().contains("again"));
            assert_others_are_served(&machine);
        });
        let served = served.join();
        done.store(true, Ordering::Relaxed);
        served.unwrap();
    });
}

#[test]
fn a_descriptor_that_blocks_when_closed_stalls_only_its_sender() {
    let Some(machine) = Machine::start("") else { return };
    // Closing a lingering socket waits until its data has been sent, and this one's is never read.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 65536]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::from_secs(200))).unwrap();

    // While the broker is stopped, so that its copy is the last.
    let (alice, broker) = (machine.caller(ALICE, &[]), machine.daemon("shippy-broker"));
    machine.freeze(broker);
    alice.channel.send(&json!({"type": "whoami"}), &[socket.as_fd()]).unwrap();
    drop(socket);
    kill(broker, Signal::SIGCONT).unwrap();
    assert_others_are_served(&machine);
}

#[test]
fn a_silent_caller_is_disconnected() {
    let test_box = TestBox::without_toolchain("limits.control_idle_seconds = 1");
    assert_eq!(Caller::of(&test_box).receive(), None);
}
