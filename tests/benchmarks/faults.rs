//! `kill -9` on a random daemon, again and again, under load.
//!
//!     cargo bench --bench faults [-- ROUNDS [SEED]]
//!
//! It fails unless all that was acknowledged is there and right afterwards.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use shippy_harness::http::Client;
use shippy_harness::keep_alive::KeepAliveClient;
use shippy_harness::unit::Unit;
use shippy_harness::{TestBox, eventually};
use shippy_unit::{BlobId, RecipeId};

const DAEMONS: [&str; 4] = ["shippy-broker", "shippy-frontend", "shippy-sandbox", "shippy-store"];

fn content(number: usize) -> Vec<u8> {
    number.to_string().repeat(1 + number % 50 * 1000).into()
}

fn published(number: usize) -> Unit {
    Unit::script(&format!("published{number}"), "").makes("file", format!("sent {number}"))
}

/// Its claim is forged, so only the box's own run gives the right bytes.
fn claimed(number: usize) -> Unit {
    Unit::script(&format!("claimed{number}"), &format!("printf {number} > $OUT_DIR/file"))
        .makes("file", "forged")
}

/// Tries one thing after another until told to stop, and returns those that were acknowledged.
fn keep_trying<T>(
    stop: &AtomicBool,
    pause: u64,
    mut attempt: impl FnMut(usize) -> Option<T>,
) -> Vec<T> {
    let numbers = (0..).take_while(|_| !stop.load(Ordering::Relaxed));
    numbers.inspect(|_| sleep(Duration::from_millis(pause))).filter_map(&mut attempt).collect()
}

fn main() {
    let mut numbers = std::env::args().filter_map(|argument| argument.parse().ok());
    let (rounds, seed) = (numbers.next().unwrap_or(200), numbers.next().unwrap_or(1));
    let (test_box, stop) = (TestBox::start(), AtomicBool::new(false));
    let (fork, main) = (test_box.untrusted("fork"), test_box.trusted("main"));
    let caller = |token| KeepAliveClient::new(test_box.address(), token);
    let (uploads, results, claims, tokens) = scope(|threads| {
        let (mut uploader, mut publisher, mut claimant) =
            (caller(&fork), caller(&main), caller(&fork));
        let (stop, test_box) = (&stop, &test_box);
        let uploads = threads.spawn(move || {
            keep_trying(stop, 10, |it| uploader.upload(&content(it)).ok().map(|()| it))
        });
        let results = threads.spawn(move || {
            keep_trying(stop, 20, |it| publisher.send(&published(it)).ok().map(|()| it))
        });
        let claims = threads.spawn(move || {
            keep_trying(stop, 100, |it| claimant.send(&claimed(it)).ok().map(|()| it))
        });
        let new_token = |number| {
            let name = format!("principal{number}");
            test_box.ctl_command(&["principal", "add", &name]).output().unwrap();
            let made = test_box.ctl_command(&["token", "new", &name]).output().unwrap();
            made.status.success().then(|| String::from_utf8(made.stdout).unwrap())
        };
        let tokens = threads.spawn(move || keep_trying(stop, 50, new_token));
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..rounds {
            sleep(Duration::from_millis(random.u64(..600)));
            test_box.kill_daemon(random.choice(DAEMONS).unwrap());
            eventually("the box is back", || {
                test_box.ctl_command(&["status"]).output().unwrap().status.success()
            });
        }
        stop.store(true, Ordering::Relaxed);
        (
            uploads.join().unwrap(),
            results.join().unwrap(),
            claims.join().unwrap(),
            tokens.join().unwrap(),
        )
    });

    test_box.wait();
    let (sender, reader) =
        (Client::new(&test_box, &fork), Client::new(&test_box, &test_box.untrusted("reader")));
    for &number in &uploads {
        assert!(sender.download(BlobId::of_bytes(&content(number))).expect(200) == content(number));
    }
    for &number in &results {
        assert_eq!(published(number).find(&reader).unwrap().text("file"), format!("sent {number}"));
    }
    for &number in &claims {
        assert_eq!(claimed(number).find(&reader).unwrap().text("file"), number.to_string());
    }
    for token in &tokens {
        Client::new(&test_box, token.trim()).lookup(RecipeId::of_bytes(b""));
    }
    let counts = [uploads.len(), results.len(), claims.len(), tokens.len()];
    assert!(counts.iter().all(|count| *count > 0));
    println!(
        "{rounds} kills, seed {seed}. Uploads, results, claims and tokens, all intact: {counts:?}"
    );
    println!("{}", test_box.ctl(&["check"]));
}
