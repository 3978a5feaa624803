//! Logs go to syslog's Unix socket, and in the foreground to standard error too. A record is always
//! one line of plain text, whatever a caller put into it.

use std::io::Write;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};
use shippy_wire::text::Escaped;
use syslog::{Facility, Formatter3164, LoggerBackend};

type Syslog = syslog::Logger<LoggerBackend, Formatter3164>;

struct Logger {
    program: &'static str,
    foreground: bool,
    syslog: Mutex<Option<Syslog>>,
}

/// Sends the `log` macros' records from `info` up to the logs. Without a syslog daemon they go to
/// standard error, so that none is lost.
pub fn start(program: &'static str, foreground: bool) {
    let logger = Logger { program, foreground, syslog: Mutex::new(connect(program)) };
    if log::set_boxed_logger(Box::new(logger)).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Logs the error that ends a program, with its causes.
pub fn exit_status(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    format!("{error:#}").lines().for_each(|line| log::error!("{line}"));
    ExitCode::FAILURE
}

/// Not `syslog::init`, which falls back to TCP and UDP.
fn connect(program: &str) -> Option<Syslog> {
    let (process, pid) = (program.to_owned(), std::process::id());
    syslog::unix(Formatter3164 { facility: Facility::LOG_DAEMON, hostname: None, process, pid })
        .ok()
}

impl Logger {
    fn to_syslog(&self, level: Level, line: &str) -> bool {
        let send = |syslog: &mut Syslog| match level {
            Level::Error => syslog.err(line).is_ok(),
            Level::Warn => syslog.warning(line).is_ok(),
            Level::Info => syslog.info(line).is_ok(),
            Level::Debug | Level::Trace => syslog.debug(line).is_ok(),
        };
        let mut syslog = self.syslog.lock().unwrap_or_else(PoisonError::into_inner);
        syslog.as_mut().is_some_and(send) || {
            // The syslog daemon may have restarted.
            *syslog = connect(self.program);
            syslog.as_mut().is_some_and(send)
        }
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let line = Escaped(&record.args().to_string()).to_string();
        if !self.to_syslog(record.level(), &line) || self.foreground {
            // One write, because all daemons share this stream. Nowhere is left to report failure.
            let _ = std::io::stderr().write_all(format!("{}: {line}\n", self.program).as_bytes());
        }
    }

    fn flush(&self) {}
}

/// A kind of record that callers can cause at will. Those past a number in each minute are only counted, and
/// the next one that is logged says how many.
pub struct RateLimited(Mutex<Window>);

struct Window {
    start: Option<Instant>,
    logged: u32,
    skipped: u64,
}

impl RateLimited {
    const WINDOW: Duration = Duration::from_secs(60);
    const MAX_RECORDS: u32 = 60;

    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(Mutex::new(Window { start: None, logged: 0, skipped: 0 }))
    }

    pub fn log(&self, text: std::fmt::Arguments) {
        match self.admit(Instant::now()) {
            Some(0) => log::info!("{text}"),
            Some(skipped) => log::info!("{text} ({skipped} like this were not logged)"),
            None => {}
        }
    }

    /// If a record may be logged now, how many were skipped before it.
    fn admit(&self, now: Instant) -> Option<u64> {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if window.start.is_none_or(|start| now - start >= Self::WINDOW) {
            (window.start, window.logged) = (Some(now), 0);
        }
        if window.logged == Self::MAX_RECORDS {
            window.skipped += 1;
            return None;
        }
        window.logged += 1;
        Some(std::mem::take(&mut window.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_and_the_count_comes_with_the_next_minute() {
        let (records, start) = (RateLimited::new(), Instant::now());
        assert_eq!((0..100).filter_map(|_| records.admit(start)).count(), 60);
        assert_eq!(records.admit(start + RateLimited::WINDOW), Some(40));
    }
}
