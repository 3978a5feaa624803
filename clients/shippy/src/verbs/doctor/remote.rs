//! The checks of the box, and of how this machine fits it.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use shippy_api::about::{ABOUT, About, CallerInfo};
use shippy_api::http::BLOBS;
use shippy_http::{Connection, Obstacle, StatusCode, is_version_mismatch, obstacle_of, status_of};
use shippy_system::c_library;

use super::{Checks, State, machine::Platform};
use crate::token::{Found, Source};
use crate::{remote::STALL_TIMEOUT, settings::Settings};

/// With less room than this on the box, most uploads are refused.
const MIN_QUOTA: ByteSize = ByteSize::mib(1);
/// The sizes of upload that a proxy is tried with. It is a fault if any but the first is refused.
const PROBE_SIZES: [ByteSize; 4] =
    [ByteSize::gib(1), ByteSize::mib(64), ByteSize::mib(8), ByteSize::mib(2)];
/// A proxy that has not refused an upload by then is waiting for the rest of it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const NEW_TOKEN: &str =
    "run `shippy auth`, or set SHIPPY_TOKEN to what `shippyctl token new NAME` prints on the box";

pub fn check(checks: &mut Checks, settings: &Settings, here: &Platform) -> Result<()> {
    let about = match connect(checks, settings) {
        Some(connection) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let about = runtime.block_on(ask(checks, &connection, settings));
            if about.as_ref().is_some_and(|it| it.caller.may_write) {
                runtime.block_on(upload_limit(checks, &connection));
            }
            runtime.shutdown_background();
            about
        }
        None => None,
    };
    match about {
        Some(about) => {
            token(checks, &about.caller);
            toolchain(checks, &about, here);
            linker(checks, &about, here);
        }
        None => here.toolchain.iter().for_each(|(_, version)| checks.ok("toolchain", version)),
    }
    Ok(())
}

fn connect(checks: &mut Checks, settings: &Settings) -> Option<Connection> {
    let token = match settings.find_token() {
        Ok(Found::Token(token)) => Some(token),
        Ok(Found::Nothing) => None,
        Ok(Found::Withheld(why)) => {
            checks.note("token", why, "see TOKENS in shippy-config.toml(5)");
            None
        }
        Err(error) => {
            checks.fault("token", error, "correct SHIPPY_TOKEN_FILE, or run `shippy auth`");
            return None;
        }
    };
    let connection = settings.connection_with(token.as_deref()).map_err(|error| {
        checks.fault(
            "box",
            error,
            "correct SHIPPY_SERVER, the token or the proxy; see shippy-config.toml(5)",
        )
    });
    if let Ok(None) = connection {
        checks.ok("box", "none: the local store serves alone; SHIPPY_SERVER names one");
    }
    connection.ok()?
}

async fn ask(checks: &mut Checks, connection: &Connection, settings: &Settings) -> Option<About> {
    let answer = connection.poll_json::<About>(ABOUT, STALL_TIMEOUT).await;
    let (url, own) = (connection.to_string(), env!("CARGO_PKG_VERSION"));
    let error = match answer {
        Ok(about) => {
            let found = format!("{url} answers, and is at version {}", about.version);
            match () {
                () if !about.runs && !about.caller.trusted && about.caller.may_write => checks.fault(
                    "box",
                    format_args!("{found}, but can run nothing for you, so your uploads reach nobody else"),
                    "`shippyctl status` on the box says what its sandbox or its workers lack",
                ),
                () if about.version != own => checks.note("box", format_args!("{found}, and this is {own}"), "install the same release on both"),
                () => checks.ok("box", found),
            }
            return Some(about);
        }
        Err(error) => error,
    };
    if let Some(Obstacle { cause, fix }) = obstacle_of(&error) {
        checks.fault("box", format_args!("cannot use {url}: {cause}"), fix);
        return None;
    }
    let found = format!("cannot use {url}: {}", error.root_cause());
    match status_of(&error) {
        Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            checks.ok("box", format_args!("{url} answers"));
            let found = if connection.has_token() {
                format!("the box refuses it: {error}")
            } else {
                "there is none, and the box wants one".into()
            };
            checks.fault("token", found, how_to_replace_token(settings));
        }
        _ if is_version_mismatch(&error) => checks.fault(
            "box",
            format_args!("{found}; it is of another version, or is no box"),
            format_args!(
                "check SHIPPY_SERVER, and install the same release on both; this is {own}"
            ),
        ),
        _ if found.contains("certificate") => checks.fault(
            "box",
            found,
            "set SHIPPY_CA_FILE or ca_file to a PEM file with the certificate of the box's CA",
        ),
        _ => checks.fault(
            "box",
            found,
            "check SHIPPY_SERVER and the network, and on the box run `shippyctl status`",
        ),
    }
    None
}

/// A new token helps only if it takes the place of the one that is in effect.
fn how_to_replace_token(settings: &Settings) -> String {
    let is_guest = || {
        let file = settings.token.as_ref()?.file()?;
        Some(file.receipt(&file.read().ok()??).ok()??.is_guest)
    };
    let new = "what `shippyctl token new NAME` prints on the box";
    match (&settings.share, &settings.token) {
        (Some(folder), _) => {
            let (server, folder) =
                (settings.server.as_deref().unwrap_or_default(), folder.display());
            format!(
                "set SHIPPY_SERVER to {server} and get a token, then run `shippy setup --share {folder}` again"
            )
        }
        (_, Some(Source::Variable(_))) => {
            format!("set SHIPPY_TOKEN to {new}; or unset it, and run `shippy auth`")
        }
        (_, Some(Source::Key(_))) => format!(
            "set `token` in your configuration to {new}; or remove it, and run `shippy auth`"
        ),
        _ if is_guest() == Some(true) => "run `shippy auth --guest`".into(),
        _ => NEW_TOKEN.into(),
    }
}

/// Finds a proxy's limit on bodies. The route names no digest, so the box itself stores nothing.
async fn upload_limit(checks: &mut Checks, connection: &Connection) {
    let (route, mut refused) = (format!("{BLOBS}/probe"), None);
    for size in PROBE_SIZES {
        let error = connection.probe_put(&route, size.0, PROBE_TIMEOUT).await.err();
        let error = error.filter(|it| status_of(it) == Some(StatusCode::PAYLOAD_TOO_LARGE));
        let Some(obstacle) = error.as_ref().and_then(obstacle_of) else { break };
        refused = Some((size, obstacle.clone()));
    }
    if let Some((size, Obstacle { cause, fix })) = refused {
        let state = if size == PROBE_SIZES[0] { State::Note } else { State::Fault };
        checks.flag(state, "uploads", format_args!("a file of {size} is refused: {cause}"), fix);
    }
}

fn token(
    checks: &mut Checks,
    CallerInfo { principal, trusted, may_write, room_bytes }: &CallerInfo,
) {
    match (principal, room_bytes.map(ByteSize)) {
        (None, _) => checks.note("token", "there is none, so builds only read", NEW_TOKEN),
        (Some(name), _) if !may_write => {
            checks.note("token", format_args!("{name}, who may only read"), NEW_TOKEN)
        }
        (Some(name), Some(room)) if room < MIN_QUOTA => checks.fault(
            "token",
            format_args!("{name}, whose share is full: it has room for {room}"),
            format_args!(
                "on the box, run `shippyctl share set {name} SIZE`, or raise limits.share_bytes"
            ),
        ),
        (Some(name), _) if *trusted => {
            checks.ok("token", format_args!("{name}, trusted: its results are published as sent"))
        }
        (Some(name), _) => checks.ok(
            "token",
            format_args!("{name}, untrusted: the box runs its results again for others"),
        ),
    }
}

fn toolchain(checks: &mut Checks, about: &About, here: &Platform) {
    let Some((toolchain, version)) = &here.toolchain else { return };
    let has_sources = toolchain
        .root
        .as_ref()
        .is_some_and(|it| it.join(shippy_unit::rust_src::COMPONENT).exists());
    match about.toolchains.iter().find(|it| it.digest == toolchain.digest) {
        Some(theirs) if theirs.has_sources || !has_sources => checks.ok("toolchain", format_args!("{version}, as on the box")),
        Some(_) => checks.note(
            "toolchain",
            format_args!("{version} has rust-src here and not on the box, so a unit whose messages quote the standard library is not shared"),
            "on the box, run `rustup component add rust-src` and add the toolchain again",
        ),
        None => {
            let theirs = Vec::from_iter(about.toolchains.iter().map(|it| &*it.version)).join(", ");
            checks.fault(
                "toolchain",
                format_args!("the box lacks this {version}, and has {}", if theirs.is_empty() { "none" } else { &theirs }),
                "use one of the box's, or install this one there and run `shippyctl toolchain add SYSROOT`",
            )
        }
    }
}

fn linker(checks: &mut Checks, about: &About, here: &Platform) {
    let Some(image) = here.image else { return };
    let numbers =
        |version: &str| Vec::from_iter(version.split('.').map(|it| it.parse::<u32>().ok()));
    let (ours, theirs) = (c_library().as_deref().map(numbers), about.c_library.as_deref());
    let platform = shippy_unit::Platform { name: shippy_system::image::platform_name(), image };
    if image == about.image && (about.platforms.is_empty() || about.platforms.contains(&image)) {
        checks.ok("linker", "the system's linker and C runtime are the box's");
    } else if about.platforms.contains(&image) {
        checks.ok("linker", format_args!("the box has a worker for this platform, {platform}"));
    } else if let Some(theirs) = theirs.filter(|it| Some(numbers(it)) > ours) {
        checks.fault(
            "linker",
            format_args!("the C library is older than the box's glibc {theirs}, so the box's macros and build scripts may not run here"),
            format_args!("add a worker for {platform}, or run the box on the oldest distribution that its clients use"),
        );
    } else {
        checks.note(
            "linker",
            format_args!("the system's linker or C runtime is not the box's, and {platform} has no worker: the box's macros and build scripts serve here, but C code and programs are made here"),
            "to share those too, add a worker with this distribution and the same updates",
        );
    }
}
