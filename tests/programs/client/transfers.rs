//! Slow transfers finish and show their progress. A box that holds a build up is given up.

use std::fs::File;
use std::io::{Read, Write};
use std::process::ExitStatus;

use nix::pty::{Winsize, openpty};
use shippy_api::http::{BLOBS, FETCH, LOOKUP, OFFER, WITHDRAWALS};

use crate::harness::checkout::SHIPPY;
use crate::harness::http::Client;
use crate::harness::link::{slow_link, slow_link_from};
use crate::harness::packed::noise;
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox};

/// The program compresses to four megabytes, so its transfer outlasts the timeout for one that has stalled.
const BYTES_A_SECOND: usize = 800_000;

fn behind_a_slow_link() -> (Checkout, TestBox) {
    let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    w.write("noise", noise(0, 3 << 20));
    w.prints(r#"std::hint::black_box(include_bytes!("../noise")).len()"#);
    (
        w.using(&test_box, &test_box.trusted("main"))
            .with("SHIPPY_SERVER", slow_link(&test_box, BYTES_A_SECOND)),
        test_box,
    )
}

/// Another checkout behind a slow link, to which every result looks too slow to run there.
fn reader_of_slow_runs(w: &Checkout, test_box: &TestBox) -> Checkout {
    let client = Client::new(test_box, &test_box.untrusted("reader"));
    let stand_in = StandIn::start(client, FETCH, |it| match &*it.request.path {
        FETCH => it.pass_on_changed(|result| result["milliseconds"] = 600_000.into()),
        _ => it.pass_on(),
    });
    let link =
        slow_link_from("127.0.0.1", stand_in.url.trim_start_matches("http://"), BYTES_A_SECOND);
    w.copy().with("SHIPPY_DIR", w.scratch("other")).with("SHIPPY_SERVER", format!("http://{link}"))
}

/// All that a terminal is sent. Its user presses Ctrl-C on seeing `impatient_at`.
fn on_a_terminal(
    w: &Checkout,
    arguments: &str,
    impatient_at: Option<&str>,
) -> (ExitStatus, String) {
    let size = Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = openpty(&size, None).unwrap();
    let mut command = w.command("setsid");
    command.args(["--ctty", "--wait", SHIPPY]).args(arguments.split(' ')).env("TERM", "xterm");
    let end = || terminal.slave.try_clone().unwrap();
    let mut shippy = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    drop((command, terminal.slave));
    let (mut screen, mut shown, mut piece) =
        (File::from(terminal.master), String::new(), [0; 4096]);
    let mut impatient_at = impatient_at;
    while let Ok(length @ 1..) = screen.read(&mut piece) {
        shown += &String::from_utf8_lossy(&piece[..length]);
        if impatient_at.take_if(|text| shown.contains(*text)).is_some() {
            screen.write_all(b"\x03").unwrap();
        }
    }
    (shippy.wait().unwrap(), shown)
}

fn has_colour(shown: &str) -> bool {
    let after = |code: &str| {
        code.trim_start_matches(|it: char| it.is_ascii_digit() || it == ';').starts_with('m')
    };
    shown.split("\x1b[").skip(1).any(after)
}

#[test]
fn slow_transfers_finish_and_a_terminal_sees_what_is_left() {
    let (w, test_box) = behind_a_slow_link();
    let w = w.with("CI", "").with("NO_COLOR", "1");
    let (status, shown) = on_a_terminal(&w, "build", None);
    assert!(status.success() && shown.contains("MiB left; Ctrl-C drops them"), "{shown}");
    assert!(shown.ends_with("1 ran\r\n") && !has_colour(&shown), "{shown:?}");

    let (status, shown) = on_a_terminal(&reader_of_slow_runs(&w, &test_box), "build", None);
    assert!(status.success() && shown.contains("\x1b[Lshippy: downloading: "), "{shown}");
    assert!(shown.contains("1 from the box") && !has_colour(&shown), "{shown:?}");
}

#[test]
fn ctrl_c_drops_the_uploads_and_the_build_succeeds() {
    let (w, _test_box) = behind_a_slow_link();
    let (status, shown) = on_a_terminal(&w.with("CI", ""), "build", Some("Ctrl-C drops"));
    assert!(status.success() && shown.ends_with("1 upload dropped\r\n"), "{shown:?}");
}

#[test]
fn ci_and_quiet_builds_show_no_progress_and_their_uploads_finish() {
    let (w, test_box) = behind_a_slow_link();
    let (_, shown) = on_a_terminal(&w.with("CI", "true").with("NO_COLOR", "1"), "build", None);
    assert!(shown.ends_with("1 ran\r\n") && !shown.contains('\x1b'), "{shown:?}");
    assert_eq!(test_box.status()["public_results"], 1);
    let reader = reader_of_slow_runs(&w, &test_box).with("CI", "");
    assert_eq!(on_a_terminal(&reader, "build -q", None), (ExitStatus::default(), String::new()));
}

#[test]
fn a_box_that_stalls_is_full_or_is_of_another_version_costs_one_warning() {
    type Answer = fn(&mut Exchange) -> std::io::Result<()>;
    let never: Answer = |it| it.client.read(&mut [0]).map(drop);
    let cases: [(&str, Answer, &str); 8] = [
        (OFFER, never, "no progress for 2.5s"),
        (BLOBS, never, "no progress for 2.5s"),
        (OFFER, |it| it.head(429, "Retry-After: 1\r\n"), "cannot use the box"),
        (BLOBS, |it| it.answer(507, b""), "takes no more uploads"),
        (WITHDRAWALS, |it| it.answer(404, b""), "another version"),
        (WITHDRAWALS, |it| it.answer(200, b"{}"), "another version"),
        (LOOKUP, |it| it.answer(200, b"{}"), "another version"),
        (OFFER, |it| it.answer(400, b""), "another version"),
    ];
    let (w, test_box) = (Checkout::new().doing("check"), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    for (number, (route, answer, warning)) in cases.into_iter().enumerate() {
        w.library(&format!("pub const N: usize = {number};"));
        w.prints("dep::N");
        let stand_in = StandIn::start(Client::new(&test_box, &token), route, answer);
        w.using(&test_box, "any")
            .with("SHIPPY_SERVER", &stand_in.url)
            .build()
            .assert_warns_once(warning);
    }
}
