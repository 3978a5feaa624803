//! `shippyctl`: the control socket's client. It has no privilege of its own: the broker learns from
//! the kernel who runs it.

#![forbid(unsafe_code)]

mod arguments;
mod commands;
mod connection;
mod output;
mod records;
mod status;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use shippy_ipc::control::ErrorCode;
use shippy_wire::text::Escaped;

use crate::arguments::Arguments;
use crate::connection::Failure;

pub fn main() -> ExitCode {
    shippy_wire::tokens::refuse_in_arguments("shippyctl");
    let printed = commands::run(Arguments::parse()).and_then(|(text, is_healthy)| {
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    });
    let error = match printed {
        Ok(status) => return status,
        Err(error) => error,
    };
    eprintln!("shippyctl: {}", Escaped(&format!("{error:#}")));
    // As `arguments::EXIT_STATUSES` lists them. clap itself exits with 2.
    ExitCode::from(match error.downcast_ref::<Failure>().and_then(|failure| failure.code) {
        None => 1,
        Some(ErrorCode::Unavailable) => 3,
        Some(ErrorCode::Denied) => 4,
        Some(ErrorCode::NotFound) => 5,
    })
}
