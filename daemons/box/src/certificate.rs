//! Keeping a copy of the certificate and key where the frontend's uid, and no other, can read them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use shippy_daemon::Daemon::Frontend;
use shippy_daemon::config::Tls;
use shippy_daemon::layout;

use crate::uids::Uids;

/// Beside the daemons' copy of the configuration.
const FOLDER: &str = "tls";
const NAMES: [&str; 2] = ["certificate", "key"];

pub struct Certificate {
    originals: [PathBuf; 2],
    /// What was last found there, which may be that they could not be read.
    seen: Option<[Option<Vec<u8>>; 2]>,
}

impl Certificate {
    pub fn of(Tls { certificate, key }: Tls) -> anyhow::Result<Self> {
        let originals = [certificate, key];
        for path in &originals {
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(Self { originals, seen: None })
    }

    /// The configuration for the daemons.
    pub fn name_the_copies(config: &str) -> anyhow::Result<String> {
        let mut config: toml::Table = config.parse()?;
        let copies = NAMES.map(|name| (name.to_owned(), format!("{FOLDER}/{name}").into()));
        config.insert("tls".into(), toml::Table::from_iter(copies).into());
        Ok(config.to_string())
    }

    pub fn copy_if_changed(&mut self, uids: Uids) -> anyhow::Result<()> {
        let contents = self.originals.each_ref().map(|path| fs::read(path).ok());
        if self.seen.as_ref() == Some(&contents) {
            return Ok(());
        }
        let folder = Path::new(layout::RUN).join(FOLDER);
        fs::create_dir_all(&folder)?;
        let contents = self.seen.insert(contents);
        for ((name, content), original) in NAMES.iter().zip(contents).zip(&self.originals) {
            let content =
                content.as_ref().with_context(|| format!("cannot read {}", original.display()))?;
            let (new, mut options) = (folder.join("new"), File::options());
            options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&new)?
                .write_all(content)?;
            uids.give(&new, Frontend, Frontend)?;
            fs::rename(new, folder.join(name))?;
        }
        Ok(())
    }
}
