//! `shippy setup`: makes shippy the compiler wrapper in the user's cargo configuration, or undoes that.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::{Format, share};
use crate::config_file::{read_text, read_toml};
use crate::{cargo, output::say, process};
use crate::{logging::OrLog, settings::Settings, shares::Shares};

const KEY: &str = "rustc-wrapper";

/// Make plain cargo and rust-analyzer use the local store, and in shared folders the box
#[derive(clap::Args)]
pub struct Arguments {
    /// Also use the box that is configured now, with its token, in this folder and below
    #[arg(long, value_name = "DIR")]
    share: Option<PathBuf>,
    /// Put cargo's configuration back as it was; with --share, only stop sharing that folder
    #[arg(long)]
    undo: bool,
    /// Take the place of another wrapper, such as sccache
    #[arg(long, conflicts_with = "undo")]
    replace: bool,
    #[command(flatten)]
    format: Format,
}

/// The file's text on either side of the change. `None` if there was no file.
#[derive(Serialize, Deserialize)]
struct Change {
    before: Option<String>,
    after: String,
}

struct Configuration {
    path: PathBuf,
    text: Option<String>,
    document: DocumentMut,
    /// Where the last [`Change`] is kept.
    change_file: PathBuf,
}

fn wrapper_in(document: &DocumentMut) -> Option<&Item> {
    document.get("build")?.get(KEY)
}

/// Replaces a file, following a link and keeping its mode. A new file is its owner's alone.
fn replace_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let folder = path.parent().context("it is not a file")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().sync_all()?;
        file.persist(&path)?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Configuration {
    fn read(cargo_home: &Path) -> Result<Self> {
        // Cargo prefers the older name.
        let path = Some(cargo_home.join("config")).filter(|it| it.exists());
        let path = path.unwrap_or_else(|| cargo_home.join("config.toml"));
        // For an error that quotes no line, which may hold a registry's token.
        read_toml::<toml::Table>(&path)?;
        let text = read_text(&path)?;
        let document = text.as_deref().unwrap_or_default().parse();
        let document = document.map_err(|_| anyhow!("{} changed just now", path.display()))?;
        Ok(Self { path, text, document, change_file: cargo_home.join("shippy-setup.json") })
    }

    fn wrapper(&self) -> Option<&str> {
        wrapper_in(&self.document)?.as_str().filter(|it| !it.is_empty())
    }

    fn build_table(&mut self) -> Result<&mut dyn TableLike> {
        let build = self.document.entry("build").or_insert_with(|| Table::new().into());
        build
            .as_table_like_mut()
            .with_context(|| format!("`build` in {} is not a table", self.path.display()))
    }

    /// The file's text with this wrapper. Keeps the comments around the key, and the file's line ends.
    fn with(&mut self, wrapper: Option<Item>) -> Result<String> {
        let build = self.build_table()?;
        match (wrapper, build.get_mut(KEY)) {
            (Some(mut new), Some(old)) => {
                if let Some((new, old)) = new.as_value_mut().zip(old.as_value()) {
                    *new.decor_mut() = old.decor().clone();
                }
                *old = new;
            }
            (Some(new), None) => drop(build.insert(KEY, new)),
            (None, _) => drop(build.remove(KEY)),
        }
        let text = self.document.to_string();
        let has_crlf = self.text.as_ref().is_some_and(|it| it.contains("\r\n"));
        Ok(if has_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text })
    }

    fn last_change(&self) -> Option<Change> {
        serde_json::from_str(&fs::read_to_string(&self.change_file).ok()?).ok()
    }

    /// Returns whether it changed the file, as [`Self::undo`] does.
    fn set_up(&mut self, shippy: &str, may_replace: bool) -> Result<bool> {
        let before = match self.wrapper() {
            Some(wrapper) if wrapper == shippy => return Ok(false),
            // shippy has moved. Undoing still leads to what was there before it.
            Some(wrapper) if cargo::is_shippy(wrapper) => self.without_shippy()?,
            Some(other) if !may_replace => bail!(
                "{} names the wrapper {other}, and cargo has room for one: --replace takes its place",
                self.path.display()
            ),
            _ => self.text.clone(),
        };
        let after = self.with(Some(toml_edit::value(shippy)))?;
        let change = json!(Change { before, after: after.clone() });
        replace_file(&self.change_file, &change.to_string())?;
        replace_file(&self.path, &after).map(|()| true)
    }

    /// The file's text without shippy: the very bytes from before, unless the user has changed the file
    /// since.
    fn without_shippy(&mut self) -> Result<Option<String>> {
        match self.last_change() {
            Some(Change { before, after }) if self.text.as_ref() == Some(&after) => Ok(before),
            change => {
                let before = change.and_then(|it| it.before?.parse::<DocumentMut>().ok());
                self.with(before.as_ref().and_then(wrapper_in).cloned()).map(Some)
            }
        }
    }

    fn undo(&mut self) -> Result<bool> {
        if !self.wrapper().is_some_and(cargo::is_shippy) {
            return Ok(false);
        }
        match self.without_shippy()? {
            Some(text) => replace_file(&self.path, &text)?,
            None => fs::remove_file(&self.path)?,
        }
        fs::remove_file(&self.change_file).or_log("cannot remove the record of the change");
        Ok(true)
    }
}

/// shippy's path. Prefers a link on `PATH`, since a package manager keeps that through upgrades.
fn own_path() -> Result<String> {
    let real = std::env::current_exe().context("cannot find shippy's own path")?;
    let mut links = process::on_path("shippy");
    let path = links.find(|it| it.canonicalize().is_ok_and(|it| it == real)).unwrap_or(real);
    let text = path.to_str().filter(cargo::is_shippy);
    Ok(text.with_context(|| format!("{path:?} must be UTF-8, and be named shippy"))?.into())
}

pub fn run(Arguments { share, undo, replace, format }: Arguments) -> Result<()> {
    let settings = Settings::of_this_process()?;
    let mut shares = Shares::read(&settings.cargo_home)?;
    let folder = share.map(|it| share::folder(&it, undo)).transpose()?;
    if let (Some(folder), true) = (&folder, undo) {
        let (changed, folder) = (shares.remove(Some(folder))?, folder.display());
        return format.print(&json!({ "share": folder.to_string(), "changed": changed }), || {
            vec![format!("{folder} is {} shared.", if changed { "no longer" } else { "not" })]
        });
    }
    let new = folder.map(|folder| share::as_configured(&settings, &shares, folder)).transpose()?;
    let mut configuration = Configuration::read(&settings.cargo_home)?;
    let changed = match undo {
        true => shares.remove(None)? | configuration.undo()?,
        false => configuration.set_up(&own_path()?, replace)?,
    };
    if let Some(new) = &new {
        shares.add(new, settings.folder.as_ref().context("the token has no place: set HOME")?)?;
    }
    if !undo
        && let Some(wrapper) = cargo::Invocation::here()?.wrapper()
        && !cargo::is_shippy(&wrapper.program)
    {
        say(format_args!(
            "warning: {wrapper} is {:?}, and wins over this for as long as it is set",
            wrapper.program
        ));
    }
    let file = configuration.path.display();
    let shared = new.map(|it| it.folder.display().to_string());
    let mut answer = json!({ "file": file.to_string(), "changed": changed || shared.is_some() });
    shared.iter().for_each(|folder| answer["share"] = json!(folder));
    format.print(&answer, || {
        let mut lines = match (undo, changed) {
            (false, true) => vec![
                format!(
                    "Set build.{KEY} in {file}: cargo and rust-analyzer now use the local store."
                ),
                "`shippy setup --undo` puts it back. Do that before you remove shippy.".into(),
            ],
            (false, false) => vec![format!("{file} names shippy already.")],
            (true, true) => vec![format!("Took shippy out of {file}.")],
            (true, false) => vec![format!("{file} does not name shippy.")],
        };
        lines.extend(shared.map(|it| {
            format!("In {it} and below they use the box too, and upload what they build.")
        }));
        lines
    })
}
