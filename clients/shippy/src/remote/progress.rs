//! Long transfers, as a terminal shows them. They use no colour.

use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;

use super::Traffic;
use crate::output::{counted, line, print_raw};

const TICK: Duration = Duration::from_millis(100);
/// A wait that is shorter than this shows no progress.
const SHOW_AFTER: Duration = Duration::from_millis(700);
const LINE_INTERVAL: Duration = Duration::from_secs(3);
/// Cargo leaves the cursor at the start of its bar. This moves that line down, and the cursor stays.
const MAKE_ROOM: &str = "\x1bD\x1bM\x1b[L";

/// While cargo owns the last line, and only while units wait for the box, writes whole lines above it.
pub async fn during_cargo(traffic: Option<&Traffic>) -> Infallible {
    let Some(traffic) = traffic else { return pending().await };
    let (mut next, mut shown) = (Instant::now() + SHOW_AFTER, String::new());
    loop {
        sleep(TICK).await;
        let (coming, going) = (traffic.files_pending.get(), traffic.bytes_to_send());
        if traffic.waiters.is_empty() || coming == 0 && !traffic.is_waiting_for_uploads() {
            next = next.max(Instant::now() + SHOW_AFTER);
        } else if Instant::now() >= next {
            let text = match coming {
                0 => format!("uploading: {} left", ByteSize(going)),
                _ => {
                    let received = ByteSize(traffic.received.get());
                    format!("downloading: {received} so far, {} left", counted(coming, "file"))
                }
            };
            if text != shown {
                print_raw(&(MAKE_ROOM.to_owned() + &line(&text)));
            }
            (next, shown) = (Instant::now() + LINE_INTERVAL, text);
        }
    }
}

/// Once cargo has ended, a bar of what is left. It goes when this is dropped.
pub async fn after_cargo(traffic: Option<&Traffic>, units_left: impl Fn() -> usize) -> Infallible {
    let Some(traffic) = traffic else { return pending().await };
    sleep(SHOW_AFTER).await;
    let style = ProgressStyle::with_template("shippy: uploading [{bar:12}] {wide_msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    loop {
        let left = traffic.bytes_to_send();
        let whole = left.max(bar.length().unwrap_or_default());
        bar.update(|state| {
            state.set_len(whole);
            state.set_pos(whole - left);
        });
        let units = counted(units_left(), "unit");
        bar.set_message(format!("{units}, {} left; Ctrl-C drops them", ByteSize(left)));
        sleep(TICK).await;
    }
}
