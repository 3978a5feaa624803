//! The one start-up path of the box's daemons.
//!
//! A daemon's working directory is the box's state directory, and it names everything there by the
//! relative paths of [`layout`]. systemd or `shippy-box` binds its sockets and passes them in.
//!
//! ```ignore
//! pub fn main() -> ExitCode {
//!     shippy_daemon::run(Daemon::Sandbox, |mut startup| {
//!         let socket = startup.sockets.take(Socket::Sandbox)?;
//!         // Nothing has started a thread yet: fork and confine here.
//!         runtime.block_on(async {
//!             let mut listener = PeerListener::new(socket, startup.accounts.uid(Daemon::Store)?)?;
//!             let terminated = shippy_daemon::termination()?;
//!             startup.readiness.announce();
//!             // Serve `listener.accept()` until `terminated` completes.
//!         })
//!     })
//! }
//! ```

mod accounts;
pub mod config;
mod inherited;
pub mod layout;
mod lifecycle;
pub mod logging;
mod peer;
mod quotas;

use std::ffi::CString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Command, FromArgMatches, Parser};

pub use accounts::{Accounts, Daemon};
pub use config::Config;
pub use inherited::Sockets;
pub use layout::Socket;
pub use lifecycle::{Readiness, raise_descriptor_limit, termination};
pub use peer::{PeerListener, accept, serve_peer};
pub use quotas::{QuotaPermit, Quotas};

/// One of the daemons of a shippy box. systemd or shippy-box starts it in the state directory.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The box's configuration [default: built-in settings]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the configuration, and start nothing
    #[arg(long, requires = "config")]
    check: bool,
    /// Log to standard error as well as to syslog
    #[arg(long)]
    foreground: bool,
    /// The uid or account of a daemon [default: root for the broker, else the account shippy-DAEMON]
    #[arg(long, value_name = "DAEMON=UID", value_parser = accounts::parse_assignment)]
    uid: Vec<(Daemon, u32)>,
    /// A URL of this box, for when the configuration has no access.urls
    #[arg(long)]
    url: Vec<String>,
}

/// What a daemon starts with.
pub struct Startup {
    pub config: Config,
    pub accounts: Accounts,
    pub sockets: Sockets,
    pub readiness: Readiness,
}

/// Reads the arguments and the configuration, starts logging and calls `serve`, whose error is
/// logged and becomes the exit status. No thread or runtime has been started when `serve` begins.
pub fn run(daemon: Daemon, serve: impl FnOnce(Startup) -> anyhow::Result<()>) -> ExitCode {
    #[derive(Args)]
    struct Nothing {}
    run_with(daemon, |startup, Nothing {}| serve(startup))
}

/// As [`run`], for a daemon with options of its own.
pub fn run_with<More: Args>(
    daemon: Daemon,
    serve: impl FnOnce(Startup, More) -> anyhow::Result<()>,
) -> ExitCode {
    shippy_wire::tokens::refuse_in_arguments(daemon.program());
    let command = Command::new(daemon.program());
    let matches =
        Arguments::augment_args(More::augment_args(command)).name(daemon.program()).get_matches();
    let parsed = Arguments::from_arg_matches(&matches)
        .and_then(|it| Ok((it, More::from_arg_matches(&matches)?)));
    let (arguments, more) = parsed.unwrap_or_else(|error| error.exit());
    // First, while nothing that this process opened can be mistaken for an inherited socket.
    let sockets = Sockets::inherit();
    let log_to_stderr = arguments.foreground || arguments.check || std::io::stderr().is_terminal();
    logging::start(daemon.program(), log_to_stderr);
    let outcome = sockets.and_then(|sockets| {
        // Older kernels name a process that was executed by descriptor after the descriptor.
        rustix::thread::set_name(&CString::new(daemon.program())?)?;
        let file = arguments.config.as_deref();
        let mut config = file.map(Config::load).transpose()?.unwrap_or_default();
        if arguments.check {
            return Ok(());
        }
        // Configured URLs replace the loopback ones. Another box can be reached by the same loopback
        // URL, and could relay a sign-in.
        if config.access.urls.is_empty() {
            config.access.urls = arguments.url;
        }
        let (accounts, readiness) = (Accounts::resolve(&arguments.uid)?, Readiness::connect()?);
        serve(Startup { config, accounts, sockets, readiness }, more)
    });
    logging::exit_status(outcome)
}
