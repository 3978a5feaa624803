//! Cargo's `http.proxy`, as far as the user and no repository has set it.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail};
use shippy_http::ProxySetting;
use shippy_inputs::Environment;

use super::{Configuration, normalized};

/// From `CARGO_HTTP_PROXY` or the cargo home. `--config` does not count, as a repository's alias can pass it.
pub fn users_proxy(environment: &Environment, cargo_home: &Path) -> Result<Option<ProxySetting>> {
    let folder = Some(cargo_home).filter(|it| !is_in_a_repository(it, environment));
    let configuration = Configuration::in_folder(folder, environment);
    if let Some(file) = configuration.unreadable.first() {
        bail!("cannot tell which proxy to use: {} cannot be read as TOML", file.display());
    }
    let Some((value, origin)) = configuration.get(&["http", "proxy"]) else { return Ok(None) };
    let value = value.as_str().with_context(|| format!("http.proxy in {origin} is not text"))?;
    Ok(Some(ProxySetting { value: value.into(), origin: origin.to_string() }))
}

/// CI jobs often put the cargo home in the checkout, where a commit can give it a configuration. The
/// user's home is the user's own even if git tracks it.
fn is_in_a_repository(cargo_home: &Path, environment: &Environment) -> bool {
    let home = environment.get(OsStr::new("HOME")).map(Path::new);
    normalized(cargo_home)
        .ancestors()
        .take_while(|folder| !home.is_some_and(|home| home.starts_with(folder)))
        .any(|folder| [".git", "Cargo.toml"].iter().any(|name| folder.join(name).exists()))
}
