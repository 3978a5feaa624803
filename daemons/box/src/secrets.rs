//! Copies of the files that one daemon needs, where its uid and no other can read them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use shippy_daemon::{Daemon, layout};

use crate::uids::Uids;

pub struct Secret {
    /// The table and the key by which the configuration names it.
    setting: [&'static str; 2],
    reader: Daemon,
    /// The file that is copied. `None` if the secret came from an environment variable.
    original: Option<PathBuf>,
    /// `None` if the original could not be read.
    content: Option<Vec<u8>>,
}

impl Secret {
    pub fn from_file(
        setting: [&'static str; 2],
        reader: Daemon,
        path: PathBuf,
    ) -> anyhow::Result<Self> {
        let content = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { setting, reader, original: Some(path), content: Some(content) })
    }

    pub fn from_bytes(setting: [&'static str; 2], reader: Daemon, content: Vec<u8>) -> Self {
        Self { setting, reader, original: None, content: Some(content) }
    }

    fn folder(&self) -> String {
        format!("{}-files", self.setting[0])
    }

    /// Makes the setting name the copy, by a path from the folder of the daemons' configuration.
    pub fn point_config_at_copy(&self, config: &mut toml::Table) {
        set(config, self.setting, format!("{}/{}", self.folder(), self.setting[1]));
    }

    pub fn copy(&self, uids: Uids) -> anyhow::Result<()> {
        let unreadable = || format!("cannot read {}", self.setting.join("."));
        let content = self.content.as_ref().with_context(unreadable)?;
        let folder = Path::new(layout::RUN).join(self.folder());
        fs::create_dir_all(&folder)?;
        let new = folder.join("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(content)?;
        uids.chown(&new, self.reader, self.reader)?;
        Ok(fs::rename(new, folder.join(self.setting[1]))?)
    }

    pub fn copy_if_changed(&mut self, uids: Uids) -> anyhow::Result<()> {
        let Some(content) = self.original.as_ref().map(|path| fs::read(path).ok()) else {
            return Ok(());
        };
        match std::mem::replace(&mut self.content, content) == self.content {
            true => Ok(()),
            false => self.copy(uids),
        }
    }
}

/// Sets `table.key`. The configuration has been parsed before, so `table` is no other kind of value.
pub fn set(config: &mut toml::Table, [table, key]: [&str; 2], value: String) {
    if let Some(table) = config.entry(table).or_insert(toml::Table::new().into()).as_table_mut() {
        table.insert(key.into(), value.into());
    }
}
