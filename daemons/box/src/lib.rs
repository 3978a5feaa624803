//! `shippy-box`: runs the daemons of a box, or of a worker, without systemd.
//!
//! It does what systemd would: prepares the state directory, binds every socket, starts each daemon
//! under its own uid and restarts one that dies. It reads nothing from clients, and of the daemons
//! only that they are ready. It never starts a thread, which is what makes `launch` sound.

mod directory;
mod launch;
mod role;
mod secrets;
mod sockets;
mod supervisor;
mod uids;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rustix::fs::Mode;
use shippy_daemon::{Config, Daemon, logging};

use crate::directory::StateDirectory;
use crate::launch::Program;
use crate::role::Role;
use crate::sockets::Sockets;
use crate::supervisor::Supervisor;

/// Runs a shippy box in the foreground, until SIGTERM or Ctrl-C.
///
/// Prints `ready URL` once it serves. Manage it with `shippyctl --socket DIR/control.sock`.
#[derive(Parser)]
#[command(name = "shippy-box", version)]
struct Arguments {
    /// Where the box keeps its state; made if it is missing
    #[arg(required_unless_present = "check")]
    dir: Option<PathBuf>,
    /// Where to serve; port 0 takes any free one
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:7447")]
    listen: SocketAddr,
    /// Start a worker for the box at URL, with the token in SHIPPY_TOKEN
    #[arg(long, value_name = "URL", conflicts_with = "listen")]
    worker_of: Option<String>,
    /// The box's configuration [default: built-in settings]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the configuration, and start nothing
    #[arg(long, requires = "config")]
    check: bool,
}

pub fn main() -> ExitCode {
    shippy_wire::tokens::refuse_in_arguments("shippy-box");
    let arguments = Arguments::parse();
    logging::start("shippy-box", true);
    logging::exit_status(run(&arguments))
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (mut text, mut config) = (String::new(), Config::default());
    if let Some(path) = &arguments.config {
        text = Config::read(path)?;
        config = Config::parse(&text, &std::path::absolute(path)?)?;
    }
    let is_worker = arguments.worker_of.is_some();
    let drain =
        if is_worker { config.worker.drain_seconds.into() } else { std::time::Duration::ZERO };
    let role = if is_worker { Role::for_worker } else { Role::for_box };
    let (has_tls, Role { daemons, mut secrets }) = (config.tls.is_some(), role(config)?);
    let Some(dir) = arguments.dir.as_ref().filter(|_| !arguments.check) else { return Ok(()) };
    let mut table: toml::Table = text.parse()?;
    secrets.iter().for_each(|secret| secret.point_config_at_copy(&mut table));
    if let Some(url) = &arguments.worker_of {
        secrets::set(&mut table, ["worker", "url"], url.clone());
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let directory = StateDirectory::enter(dir, &table.to_string(), is_worker)?;
    let uids = directory.uids();
    if !uids.are_separate() {
        log::warn!(
            "not started by root, so all daemons share this account: nothing keeps the frontend or \
             the sandbox helper from the tokens file and the store, or one daemon from signalling \
             another. Runs are still sandboxed"
        );
    }

    secrets.iter().try_for_each(|secret| secret.copy(uids))?;
    let sockets = Sockets::bind(&daemons, arguments.listen, has_tls, uids)?;
    let mut options = vec!["--foreground".to_owned(), format!("--config={}", directory::CONFIG)];
    options
        .extend(Daemon::ALL.map(|daemon| format!("--uid={}={}", daemon.name(), uids.of(daemon))));
    options.extend(sockets.urls.iter().map(|url| format!("--url={url}")));
    let programs = daemons.iter().map(|daemon| Program::find(*daemon, uids, &sockets, &options));

    let supervisor = Supervisor::new(programs.collect::<Result<_, _>>()?, drain)?;
    let on_ready = || {
        // A reader that has gone is no reason to stop serving.
        let url = sockets.urls.first().or(arguments.worker_of.as_ref());
        let _ = url.map(|url| writeln!(std::io::stdout(), "ready {url}"));
    };
    supervisor.run(on_ready, || {
        for error in secrets.iter_mut().filter_map(|secret| secret.copy_if_changed(uids).err()) {
            log::warn!("keeping the old copy: {error:#}");
        }
    })
}
