//! The command line.

use std::path::PathBuf;
use std::time::SystemTime;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand};

const EXIT_STATUSES: &str = "\
Exit status:
  0  done
  1  the request was refused as invalid, or failed
  2  the command line is wrong
  3  the box cannot be reached, or cannot do it now
  4  you are not allowed to do that
  5  there is no such principal, worker, pool, token or toolchain";

/// Manage your account on a shippy box, or administer the box.
///
/// You are the account that runs this. Root and the box's admin group administer.
#[derive(Parser)]
#[command(name = "shippyctl", version, after_help = EXIT_STATUSES)]
pub struct Arguments {
    /// The box's control socket: DIR/control.sock for `shippy-box DIR`
    #[arg(long, global = true, value_name = "PATH", env = "SHIPPY_SOCKET")]
    #[arg(default_value = "/var/lib/shippy/control.sock", hide_env_values = true)]
    pub socket: PathBuf,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show your record
    Whoami,
    /// Set your name or your SSH public keys; what you leave out keeps its value
    #[command(arg_required_else_help = true)]
    Change(Details),
    /// Remove your record, tokens, claims and private blobs
    Delete(Confirmation),
    /// Make, list and revoke bearer tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Manage principals (administrators)
    #[command(subcommand)]
    Principal(PrincipalCommand),
    /// Manage the machines that run recipes for the box (administrators)
    #[command(subcommand)]
    Worker(WorkerCommand),
    /// Manage the toolchains that the box runs recipes with
    #[command(subcommand)]
    Toolchain(ToolchainCommand),
    /// Show what became of claims
    #[command(subcommand)]
    Claim(ClaimCommand),
    /// List and withdraw public results (administrators)
    #[command(subcommand)]
    Result(ResultCommand),
    /// Show and set untrusted principals' shares of the store (administrators)
    #[command(subcommand)]
    Share(ShareCommand),
    /// Check the index and every stored file (administrators)
    Check {
        /// Drop what is damaged, with the results and claims that hold it
        #[arg(long)]
        repair: bool,
    },
    /// Show what the box holds and is doing (administrators)
    Status,
    /// Print the same in Prometheus's text format (administrators)
    Metrics,
    /// Wait until no claim is pending (administrators)
    Wait,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token and print it; it cannot be shown again
    New {
        /// Whose token it is (administrators) [default: yours]
        principal: Option<String>,
        /// What it is for, to tell it from others
        #[arg(long, default_value = "", hide_default_value = true)]
        label: String,
        /// How long it lasts, such as 90d or 12h [default: for ever]
        #[arg(long, value_name = "DURATION", value_parser = parse_seconds)]
        expires: Option<u32>,
        /// Let it download, but not upload or run anything
        #[arg(long)]
        read_only: bool,
    },
    /// List tokens
    List {
        /// Whose tokens (administrators) [default: yours]
        principal: Option<String>,
    },
    /// Stop a token from working, at once
    Revoke {
        /// Its id, from `token list`
        id: String,
    },
}

#[derive(Subcommand)]
pub enum PrincipalCommand {
    /// Add a principal that is not a local account, such as a CI job
    Add {
        #[arg(value_name = "NAME")]
        principal: String,
        /// Publish its results as sent, without running them again
        #[arg(long)]
        trusted: bool,
        #[command(flatten)]
        details: Details,
    },
    /// List principals
    List,
    /// Set a principal's name or SSH public keys
    Change {
        #[arg(value_name = "NAME")]
        principal: String,
        #[command(flatten)]
        details: Details,
    },
    /// Publish a principal's results as sent, from now on
    Trust {
        #[arg(value_name = "NAME")]
        principal: String,
    },
    /// Treat a principal's results as claims, from now on
    Untrust {
        #[arg(value_name = "NAME")]
        principal: String,
    },
    /// Remove a principal with its tokens, claims and private blobs
    Remove {
        #[arg(value_name = "NAME")]
        principal: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Subcommand)]
pub enum WorkerCommand {
    /// Add a worker and print its token; that cannot be shown again
    Add {
        name: String,
        /// One of the pools in the box's configuration [default: default]
        #[arg(long)]
        pool: Option<String>,
    },
    /// List workers, each with its pool, load and audit record
    List {
        /// List this worker's replicas instead
        #[arg(long, value_name = "NAME")]
        replicas_of: Option<String>,
    },
    /// Let a worker finish its runs, and give it no more
    Drain { name: String },
    /// Give a drained or suspended worker runs again
    Resume { name: String },
    /// Remove a worker and end its runs; its results stay
    Revoke { name: String },
}

#[derive(Subcommand)]
pub enum ToolchainCommand {
    /// Copy a toolchain into the box, or refresh its copy (administrators)
    Add {
        /// What `rustc --print sysroot` prints; its bin/rustc is run, as you
        sysroot: PathBuf,
    },
    /// List toolchains
    List,
    /// Remove a toolchain (administrators)
    Remove {
        /// Its id from `toolchain list`, or enough of the start to tell it from others
        id: String,
    },
}

#[derive(Subcommand)]
pub enum ClaimCommand {
    /// List claims by principal, each with its verdict and the reason
    List {
        /// Whose claims [default: everyone's for an administrator, else yours]
        principal: Option<String>,
        /// Only those with this verdict
        #[arg(long, value_parser = ["pending", "matched", "differed", "failed"])]
        verdict: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum ResultCommand {
    /// List public results, with who or what made each
    List(ResultFilter),
    /// Withdraw public results and all that was built on them; clients drop their copies
    Withdraw {
        #[command(flatten)]
        filter: ResultFilter,
        /// Withdraw every result
        #[arg(long, conflicts_with = "ResultFilter", required_unless_present = "ResultFilter")]
        all: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Args)]
pub struct ResultFilter {
    /// Only what this trusted principal published
    #[arg(long, value_name = "NAME", conflicts_with_all = ["by_box", "by_worker"])]
    pub by: Option<String>,
    /// Only what this worker made, or agreed with
    #[arg(long, value_name = "NAME", conflicts_with = "by_box")]
    pub by_worker: Option<String>,
    /// Only what the box's own sandbox made
    #[arg(long)]
    pub by_box: bool,
    /// Only what was run for this principal's claims and requests
    #[arg(long, value_name = "NAME")]
    pub asked_by: Option<String>,
    /// Only what was published since: a UTC time such as "2026-01-31 14:00:00", or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub since: Option<u64>,
    /// Only what was published until then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<u64>,
    /// Only this package's units
    #[arg(long, value_name = "NAME")]
    pub package: Option<String>,
    /// Only the units of packages of this version
    #[arg(long = "version", id = "package_version", value_name = "VERSION")]
    pub version: Option<String>,
    /// Only results whose files take at least this much, such as 100MiB
    #[arg(long, value_name = "SIZE")]
    pub min_size: Option<ByteSize>,
    /// Only what this token published or asked for, by its id
    #[arg(long, value_name = "ID")]
    pub token: Option<String>,
    /// Only what this repository's CI jobs published or asked for
    #[arg(long, value_name = "OWNER/NAME")]
    pub repository: Option<String>,
    /// The same for a commit, by its id or the start of that
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub commit: Option<String>,
    /// The same for a job, by GitHub's run_id or GitLab's job_id
    #[arg(long, value_name = "ID")]
    pub job: Option<String>,
}

#[derive(Subcommand)]
pub enum ShareCommand {
    /// List the shares that are in use or have been set
    List,
    /// Set the size of a share
    Set {
        /// A principal, or `guests:` for all guests together
        #[arg(value_name = "NAME")]
        holder: String,
        /// Such as 5GiB
        size: ByteSize,
    },
    /// Give a share the size in the box's configuration again
    Reset {
        #[arg(value_name = "NAME")]
        holder: String,
    },
}

#[derive(Args)]
pub struct Details {
    /// The name to show, such as a person's full name
    #[arg(long, value_name = "TEXT")]
    pub name: Option<String>,
    /// Replace the keys with those in FILE, a .pub or authorized_keys file or - for standard input;
    /// may be repeated
    #[arg(long, value_name = "FILE")]
    pub pubkeys: Vec<PathBuf>,
    /// Replace the keys with KEY, as `ssh-ed25519 AAAA…`; may be repeated
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    pub pubkey: Vec<String>,
    /// Remove all keys
    #[arg(long, conflicts_with_all = ["pubkeys", "pubkey"])]
    pub no_pubkeys: bool,
}

#[derive(Args)]
pub struct Confirmation {
    /// Do not ask first, even on a terminal
    #[arg(long, short)]
    pub yes: bool,
}

fn parse_seconds(text: &str) -> Result<u32, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    duration.as_secs().try_into().map_err(|_| "a token can last 136 years at most".to_owned())
}

/// Parses a date, a time or an age, as seconds since 1970.
fn parse_time(text: &str) -> Result<u64, &'static str> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let on = |text: &str| humantime::parse_rfc3339_weak(text).ok();
    let time = on(text.trim()).or_else(|| on(&format!("{} 00:00:00", text.trim()))).or_else(ago);
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    Ok(since
        .ok_or("expected a UTC date or time such as 2026-01-31 14:00:00, or an age such as 2h")?
        .as_secs())
}
