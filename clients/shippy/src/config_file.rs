//! Reading and writing the small files that hold settings or a token.

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

const MAX_BYTES: u64 = 1 << 20;

/// `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let is_small = text.len() as u64 <= MAX_BYTES;
    ensure!(is_small, "{} is larger than {}", path.display(), ByteSize(MAX_BYTES));
    Ok(Some(text))
}

/// `None` if there is no such file. An error names the line and does not quote it: it may hold a token.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(text) = read_text(path)? else { return Ok(None) };
    toml::from_str(&text).map(Some).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = before.split(|&byte| byte == b'\n').count();
        let why = error
            .message()
            .replace("expected parsable string", r#"expected a size such as "8 GiB""#);
        anyhow!("{}, line {line}: {why}", path.display())
    })
}

/// A new file takes the old one's place, so the text is never in one that others can read.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().context("it is not a file")?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    writeln!(file, "{text}")?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
