//! What each command asks the broker.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::CommandFactory;
use shippy_ipc::control::{Answer, ErrorCode, Request};
use shippy_toolchain::Sysroot;
use shippy_wire::MAX_MESSAGE_BYTES;
use shippy_wire::text::Escaped;

use crate::arguments::{
    Arguments, Command, Confirmation, Details, PrincipalCommand, TokenCommand, ToolchainCommand,
};
use crate::connection::{Connection, Failure};
use crate::{output, records};

/// Carries the command out. Returns what to print, and false if a check found damage.
pub fn run(Arguments { socket, json, command }: Arguments) -> anyhow::Result<(String, bool)> {
    let connect = || Connection::open(&socket);
    let ask = |request| connect()?.ask(&request);
    let answer = match command {
        Command::Whoami => Answer::User(connect()?.user),
        Command::Change(details) => {
            let (name, pubkeys) = read_details(details)?;
            ensure!(name.is_some() || pubkeys.is_some(), NOTHING_TO_CHANGE);
            ask(Request::Change { name, pubkeys })?
        }
        Command::Delete(confirmation) => {
            confirm(&confirmation, || Ok(removal_prompt(&connect()?.user.user)))?;
            ask(Request::Delete {})?
        }
        Command::Token(TokenCommand::New { principal, label, expires, read_only }) => {
            ask(Request::NewToken { principal, label, seconds: expires, read_only })?
        }
        Command::Token(TokenCommand::List { principal }) => ask(Request::ListTokens { principal })?,
        Command::Token(TokenCommand::Revoke { id }) => ask(Request::RevokeToken { id })?,
        Command::Principal(command) => principal(command, &socket)?,
        Command::Toolchain(command) => toolchain(command, &connect()?)?,
        Command::Worker(command) => records::workers(command, &connect()?)?,
        Command::Claim(command) => records::claims(command, &connect()?)?,
        Command::Result(command) => records::results(command, &socket)?,
        Command::Share(command) => records::shares(command, &connect()?)?,
        Command::Check { repair } => ask(Request::Check { repair })?,
        Command::Status => ask(Request::Status {})?,
        Command::Metrics => ask(Request::Metrics {})?,
        Command::Wait => ask(Request::Wait {})?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "shippyctl", &mut script);
            return Ok((String::from_utf8(script)?, true));
        }
    };
    let is_damaged = matches!(&answer, Answer::Checked(it) if it.needs_attention());
    let text = if json { serde_json::to_string(&answer)? + "\n" } else { output::render(&answer) };
    Ok((text, !is_damaged))
}

const NOTHING_TO_CHANGE: &str =
    "nothing to change: give --name, --pubkeys, --pubkey or --no-pubkeys";

fn principal(command: PrincipalCommand, socket: &Path) -> anyhow::Result<Answer> {
    let set_trust = |principal, trusted| Request::ChangePrincipal {
        principal,
        trusted: Some(trusted),
        name: None,
        pubkeys: None,
    };
    let request = match command {
        PrincipalCommand::Add { principal, trusted, details } => {
            let (name, pubkeys) = read_details(details)?;
            Request::AddPrincipal { principal, trusted, name, pubkeys }
        }
        PrincipalCommand::List => return Ok(all_principals(&Connection::open(socket)?)?),
        PrincipalCommand::Change { principal, details } => {
            let (name, pubkeys) = read_details(details)?;
            ensure!(name.is_some() || pubkeys.is_some(), NOTHING_TO_CHANGE);
            Request::ChangePrincipal { principal, trusted: None, name, pubkeys }
        }
        PrincipalCommand::Trust { principal } => set_trust(principal, true),
        PrincipalCommand::Untrust { principal } => set_trust(principal, false),
        PrincipalCommand::Remove { principal, confirmation } => {
            confirm(&confirmation, || Ok(removal_prompt(&principal)))?;
            Request::RemovePrincipal { principal }
        }
    };
    Ok(Connection::open(socket)?.ask(&request)?)
}

fn all_principals(broker: &Connection) -> Result<Answer, Failure> {
    let (mut all, mut after) = (Vec::new(), String::new());
    loop {
        let Answer::Principals { principals, more } =
            broker.ask(&Request::ListPrincipals { after })?
        else {
            return Err(Failure::unexpected());
        };
        all.extend(principals);
        match all.last() {
            Some(last) if more => after = last.principal.clone(),
            _ => return Ok(Answer::Principals { principals: all, more: false }),
        }
    }
}

fn toolchain(command: ToolchainCommand, broker: &Connection) -> anyhow::Result<Answer> {
    match command {
        ToolchainCommand::Add { sysroot } => {
            let store = broker.ask_for_descriptor(&Request::AddToolchain {})?;
            let added = shippy_toolchain::send(store, &Sysroot::at(&sysroot)?)?;
            Ok(Answer::Toolchains { toolchains: vec![added] })
        }
        ToolchainCommand::List => Ok(broker.ask(&Request::ListToolchains {})?),
        ToolchainCommand::Remove { id } => {
            let Answer::Toolchains { mut toolchains } = broker.ask(&Request::ListToolchains {})?
            else {
                bail!(Failure::unexpected());
            };
            toolchains.retain(|toolchain| !id.is_empty() && toolchain.id.starts_with(&id));
            ensure!(toolchains.len() <= 1, "more than one toolchain's id begins with {id}");
            let found = toolchains.pop().ok_or_else(|| Failure {
                code: Some(ErrorCode::NotFound),
                msg: format!("there is no toolchain {id:?}: see `shippyctl toolchain list`"),
            })?;
            Ok(broker.ask(&Request::RemoveToolchain { id: found.id })?)
        }
    }
}

/// The `name` and `pubkeys` of a request.
fn read_details(details: Details) -> anyhow::Result<(Option<String>, Option<Vec<String>>)> {
    let Details { name, pubkeys: files, pubkey: mut keys, no_pubkeys } = details;
    for file in &files {
        keys.push(
            read_keys(file).with_context(|| format!("cannot take keys from {}", file.display()))?,
        );
    }
    // A pipeline that failed, or a variable that is unset, must not wipe the keys.
    let holds_a_key = |text: &String| {
        let mut lines = text.trim_start_matches('\u{FEFF}').split(['\n', '\r']).map(str::trim);
        lines.any(|line| !line.is_empty() && !line.starts_with('#'))
    };
    ensure!(keys.iter().all(holds_a_key), "no key was given: to remove all keys, use --no-pubkeys");
    Ok((name, (no_pubkeys || !keys.is_empty()).then_some(keys)))
}

fn read_keys(file: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_MESSAGE_BYTES as u64).read_to_end(&mut bytes)?;
    ensure!(bytes.len() < MAX_MESSAGE_BYTES, "it must be smaller than {MAX_MESSAGE_BYTES} bytes");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.context("it is not UTF-8 text: save it as UTF-8")
}

fn removal_prompt(principal: &str) -> String {
    format!("Remove {} with its tokens, claims and private blobs?", Escaped(principal))
}

/// Fails unless the user agrees to `question`. It is asked only on a terminal, and without `--yes`.
pub fn confirm(
    confirmation: &Confirmation,
    question: impl FnOnce() -> Result<String, Failure>,
) -> anyhow::Result<()> {
    if confirmation.yes || !io::stdin().is_terminal() {
        return Ok(());
    }
    eprint!("{} [y/N] ", question()?);
    let mut reply = String::new();
    io::stdin().read_line(&mut reply)?;
    ensure!(matches!(reply.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was removed");
    Ok(())
}
