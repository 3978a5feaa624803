//! `SHIPPY_LOG`: the debug log, with a filter in the syntax of `RUST_LOG`.
//!
//! Cargo parses a wrapper's standard error, keeps it and replays it. So only the agent and the verbs log
//! there. A wrapper sends its lines to the agent, and a process without an agent appends them to a file.
//! A message may name a variable, and must never hold a value.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::panic::Location;
use std::path::Path;
use std::time::SystemTime;

use log::{Level, Log, Metadata, Record};

use crate::output::{line, print_raw, say};

pub const VARIABLE: &str = "SHIPPY_LOG";
const MAX_FILE_BYTES: u64 = 16 << 20;

struct Logger<S> {
    filter: env_filter::Filter,
    sink: S,
}

impl<S: Fn(&str) + Send + Sync> Log for Logger<S> {
    /// Libraries are left out, since an HTTP client's trace can hold credentials.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("shippy") && self.filter.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) && self.filter.matches(record) {
            let time = humantime::format_rfc3339_millis(SystemTime::now());
            let (level, process, target) = (record.level(), std::process::id(), record.target());
            let text = format_args!("[{time} {level} {process} {target}] {}", record.args());
            (self.sink)(&line(text));
        }
    }

    fn flush(&self) {}
}

/// Sends whole lines to `sink`, which must not log. False if the filter is malformed.
pub fn init(filter: &str, sink: impl Fn(&str) + Send + Sync + 'static) -> bool {
    let Ok(filter) = env_filter::Builder::new().try_parse(filter).map(|it| it.build()) else {
        return false;
    };
    log::set_max_level(filter.filter());
    log::set_boxed_logger(Box::new(Logger { filter, sink })).is_ok()
}

/// The filter in this process's own environment.
pub fn own_filter() -> Option<String> {
    std::env::var(VARIABLE).ok().filter(|it| !it.is_empty())
}

/// For a process whose standard error is the user's.
pub fn init_on_stderr() {
    if own_filter().is_some_and(|filter| !init(&filter, print_raw)) {
        say(format_args!("warning: ignoring {VARIABLE}, which is not a filter such as debug"));
    }
}

/// Logs to the file `log` in the local store's folder, which starts afresh once it is past
/// [`MAX_FILE_BYTES`].
pub fn init_in_store(filter: &str, store: &Path) {
    let path = store.join("log");
    let append = move |line: &str| {
        let mut file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            file.set_len(0)?;
        }
        file.write_all(line.as_bytes())
    };
    init(filter, move |line| _ = append(line));
}

pub trait OrLog<T> {
    /// Like `ok`, for an error that the build can do without. Logs it at debug level, after `what`.
    fn or_log(self, what: impl Display) -> Option<T>;
}

impl<T, E: Display> OrLog<T> for Result<T, E> {
    #[track_caller]
    fn or_log(self, what: impl Display) -> Option<T> {
        if let (Err(error), true) = (&self, Level::Debug <= log::max_level()) {
            // The target is the caller's module, as if it had used `debug!`.
            let file = Location::caller().file().rsplit("src/").next().unwrap_or_default();
            let module = file.trim_end_matches(".rs").trim_end_matches("/mod").replace('/', "::");
            log::debug!(target: &format!("shippy_client::{module}"), "{what}: {error:#}");
        }
        self.ok()
    }
}
