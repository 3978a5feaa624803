//! Logs go to syslog's Unix socket, and in the foreground to standard error too. A record is always
//! one line of plain text, whatever a caller put into it.

use std::io::Write;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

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
