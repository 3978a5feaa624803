//! What `shippy setup --share` saves of the settings that are in effect.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::settings::{Settings, Upload};
use crate::shares::{Share, Shares};
use crate::{git::Git, logging, token::Found};

/// These are saved if they are set. The user's configuration file is read anew for each build.
const VARIABLES: [&str; 4] =
    ["SHIPPY_MAX_SIZE", "SHIPPY_PRIME", Upload::VARIABLE, logging::VARIABLE];

/// A folder that is gone can still be taken off the list.
pub fn folder(given: &Path, may_be_gone: bool) -> Result<PathBuf> {
    match given.canonicalize() {
        Ok(real) => {
            ensure!(
                real.is_dir() && real.to_str().is_some(),
                "{given:?} must be a folder, with a path in UTF-8"
            );
            Ok(real)
        }
        Err(_) if may_be_gone => Ok(std::path::absolute(given)?),
        Err(error) => Err(error).with_context(|| format!("cannot share {given:?}")),
    }
}

pub fn as_configured(settings: &Settings, shares: &Shares, folder: PathBuf) -> Result<Share> {
    let token = match settings.find_token()? {
        Found::Token(token) => Some(token),
        Found::Withheld(why) => bail!(why),
        Found::Nothing => None,
    };
    let connection = settings.connection_with(token.as_deref())?;
    let server = connection
        .and(settings.server.clone())
        .context("there is no box to share with: set SHIPPY_SERVER")?;
    let is_saved = |name: &str| {
        VARIABLES.contains(&name)
            || Git::needs(name)
            || name.to_ascii_lowercase().ends_with("_proxy")
    };
    let set =
        settings.environment.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
    let mut variables: BTreeMap<String, String> = set
        .filter(|(name, _)| is_saved(name))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    // These may have been given relative to the working directory.
    let paths = [
        ("CARGO_HOME", Some(&settings.cargo_home)),
        ("SHIPPY_DIR", Some(&settings.store)),
        ("SHIPPY_CA_FILE", settings.ca_file.as_ref()),
    ];
    for (name, path) in paths.into_iter().filter_map(|(name, path)| Some((name, path?))) {
        variables.insert(
            name.into(),
            path.to_str().with_context(|| format!("{name} is not UTF-8"))?.into(),
        );
    }
    // Renewing a token must not lift a limit on uploads.
    let earlier = shares
        .find(&folder)
        .ok()
        .flatten()
        .and_then(|mut it| it.variables.remove(Upload::VARIABLE));
    variables.extend(
        earlier
            .filter(|_| matches!(Upload::in_environment(&settings.environment), Ok(None)))
            .map(|it| (Upload::VARIABLE.into(), it)),
    );
    variables.insert("SHIPPY_SERVER".into(), server);
    variables.extend(token.map(|token| ("SHIPPY_TOKEN".into(), token)));
    Ok(Share { folder, variables })
}
