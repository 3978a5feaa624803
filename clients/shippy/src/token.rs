//! Where the token comes from, and which box it may go to.
//!
//! A token file holds the token alone. `shippy auth` records the box that issued it in a second file
//! beside that one.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use shippy_http::Address;
use shippy_unit::Digest;

use crate::config_file::{read_text, write_private};

/// Added to a token file's name as an extension, it names the file with the [`Receipt`]s.
const RECEIPTS: &str = "issuer";

pub enum Source {
    /// `SHIPPY_TOKEN`.
    Variable(String),
    /// `SHIPPY_TOKEN_FILE`.
    VariableFile(PathBuf),
    /// `token` in the user's configuration.
    Key(String),
    /// `token_file` in the user's configuration.
    KeyFile(PathBuf),
    /// The file beside the user's configuration, which need not exist.
    DefaultFile(PathBuf),
}

/// The outcome of looking for the token of one box.
pub enum Found {
    Token(String),
    /// A token that is not known to be this box's. The text says so, and what to do.
    Withheld(String),
    Nothing,
}

/// What `shippy auth` knew of a token when it saved it.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    /// A token that the user has since put in the file is not the one that this describes.
    pub token: Digest,
    pub server: String,
    pub principal: String,
    pub is_guest: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_a_jobs: bool,
    /// Seconds since 1970.
    pub expires: u64,
}

pub fn digest(token: &str) -> Digest {
    Digest::of_value("saved token", &token)
}

fn trimmed(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim().to_owned()
}

impl Source {
    pub fn file(&self) -> Option<TokenFile<'_>> {
        match self {
            Self::VariableFile(path) | Self::KeyFile(path) | Self::DefaultFile(path) => {
                Some(TokenFile(path))
            }
            Self::Variable(_) | Self::Key(_) => None,
        }
    }

    /// An error names the setting and not its value, which may be the token itself.
    fn read(&self) -> Result<Option<String>> {
        let (setting, path) = match self {
            Self::Variable(token) | Self::Key(token) => return Ok(Some(trimmed(token))),
            Self::DefaultFile(path) => return TokenFile(path).read(),
            Self::VariableFile(path) => ("SHIPPY_TOKEN_FILE", path),
            Self::KeyFile(path) => ("token_file", path),
        };
        ensure!(
            !shippy_wire::tokens::is_in(path),
            "{setting} holds a token and not a file's name: use SHIPPY_TOKEN for that"
        );
        path.metadata().map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("the token file that {setting} names does not exist"),
            _ => anyhow!("the token file that {setting} names cannot be read: {error}"),
        })?;
        Ok(Some(TokenFile(path).read()?.with_context(|| format!("{} is empty", path.display()))?))
    }

    /// `configured` is `server` in the user's configuration, even if a variable overrides it.
    pub fn token_for(&self, server: &Address, configured: Option<&str>) -> Result<Found> {
        let Some(token) = self.read()? else { return Ok(Found::Nothing) };
        let receipt = self.file().map(|file| file.receipt(&token)).transpose()?.flatten();
        let url = &server.url;
        let withheld = match (receipt, self, configured) {
            (Some(Receipt { server: issuer, .. }), ..) => (!server.is(&issuer)).then(|| {
                format!("the saved token is from {issuer}, so it is not sent to {url}: run `shippy auth` to sign in there")
            }),
            (None, Self::Variable(_) | Self::VariableFile(_), _)
            | (None, Self::Key(_) | Self::KeyFile(_), None) => None,
            (None, _, Some(configured)) => (!server.is(configured)).then(|| {
                format!("your token goes only to `server` in your configuration, so it is not sent to {url}: run `shippy auth`, or set SHIPPY_TOKEN or SHIPPY_TOKEN_FILE")
            }),
            (None, Self::DefaultFile(path), None) => Some(format!(
                "nothing says which box the token in {} is for, so it is not sent to {url}: if it is that box's, add `server = {url:?}` to {}; else run `shippy auth`",
                path.display(),
                path.with_file_name("config.toml").display()
            )),
        };
        Ok(withheld.map_or(Found::Token(token), Found::Withheld))
    }
}

#[derive(Clone, Copy)]
pub struct TokenFile<'a>(pub &'a Path);

impl TokenFile<'_> {
    /// `None` if the file is missing or blank.
    pub fn read(self) -> Result<Option<String>> {
        Ok(read_text(self.0)?.map(|text| trimmed(&text)).filter(|token| !token.is_empty()))
    }

    fn receipts_path(self) -> PathBuf {
        self.0.with_added_extension(RECEIPTS)
    }

    /// `None` unless `shippy auth` saved this token here.
    pub fn receipt(self, token: &str) -> Result<Option<Receipt>> {
        let path = self.receipts_path();
        let Some(text) = read_text(&path)? else { return Ok(None) };
        let receipts: Vec<Receipt> = serde_json::from_str(&trimmed(&text)).map_err(|_| {
            let path = path.display();
            anyhow!("{path}, which names the token's box, is damaged: run `shippy auth`")
        })?;
        Ok(receipts.into_iter().find(|receipt| receipt.token == digest(token)))
    }

    /// The receipt is written first, and the old token's is kept with it. So whichever token a crash
    /// or a concurrent build finds in the file, its box is known.
    pub fn save(self, token: &str, receipt: Receipt) -> Result<()> {
        let is_special = self.0.metadata().is_ok_and(|found| !found.is_file());
        ensure!(!is_special, "it is not a regular file");
        let old = self.read().ok().flatten().and_then(|old| self.receipt(&old).ok()?);
        let receipts = Vec::from_iter([receipt].into_iter().chain(old));
        write_private(&self.receipts_path(), &serde_json::to_string_pretty(&receipts)?)?;
        write_private(self.0, token)
    }
}
