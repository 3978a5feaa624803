//! Each workspace's last build, and the counts over all builds.
//!
//! Under plain cargo each wrapper adds its own unit, so these files are changed in place, under a lock.
//! A writer that cannot get the lock soon goes without its record, and a reader takes none.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use shippy_unit::Digest;

use super::{BUILDS, Store, in_folder, open_shared};
use crate::history::{Build, Counts, Journal, JournalEntry};
use crate::logging::OrLog;

const TOTALS: &str = "tally";
/// A writer needs its lock for microseconds. One that has had it for this long is stopped or hung.
const HOLD_TIMEOUT: Duration = Duration::from_secs(2);
/// Time for a writer that has just taken the lock to date the file.
const GRACE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct Totals {
    pub since: SystemTime,
    pub counts: Counts,
}

impl Default for Totals {
    fn default() -> Self {
        Self { since: SystemTime::now(), counts: Counts::default() }
    }
}

/// Opens and locks a file. A holder sets its time, so a holder that is stuck delays each later unit by
/// [`GRACE`] alone.
fn locked(path: &Path) -> io::Result<File> {
    let file = in_folder(path.parent().unwrap_or(path), || open_shared(path))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => {
                file.set_modified(SystemTime::now()).or_log("cannot date a lock");
                return Ok(file);
            }
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {}
        }
        let (held, waited) = (file.metadata()?.modified()?.elapsed(), start.elapsed());
        if waited > GRACE && held.unwrap_or_default().max(waited) > HOLD_TIMEOUT {
            let why = format!("another process keeps {} locked", path.display());
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn first_line(file: &File) -> Option<String> {
    BufReader::new(file).lines().next()?.ok()
}

/// Damaged totals start again. Only the first line counts, as the end of a longer one may follow it.
fn read_totals(file: &File) -> Totals {
    first_line(file).and_then(|line| serde_json::from_str(&line).ok()).unwrap_or_default()
}

fn line(value: &impl Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(value)? + "\n")
}

/// A journal is a line for its build, and one for each unit. A line that is cut short is passed over.
fn read_journal(path: &Path) -> Option<Journal> {
    let file = File::open(path).ok()?;
    let mut lines = BufReader::new(&file).lines().map_while(Result::ok);
    Some(Journal {
        build: serde_json::from_str(&lines.next()?).or_log("cannot read a journal")?,
        ended: file.metadata().ok()?.modified().ok()?,
        units: lines
            .filter_map(|line| serde_json::from_str(&line).or_log("cannot read a journal's line"))
            .collect(),
    })
}

impl Store {
    fn journal_path(&self, workspace: &Path) -> PathBuf {
        self.path(BUILDS, Digest::of_bytes(workspace.as_os_str().as_encoded_bytes()))
    }

    /// Adds units to their build's journal, which takes the place of an earlier build's.
    pub fn write_journal(&self, build: &Build, units: &[JournalEntry]) -> io::Result<()> {
        let (mut file, heading) = (locked(&self.journal_path(&build.folder))?, line(build)?);
        let mut text: String = units.iter().map(line).collect::<Result<_, _>>()?;
        if first_line(&file).as_deref() != Some(heading.trim_end()) {
            file.set_len(0)?;
            text.insert_str(0, &heading);
            self.add_usage(text.len() as u64);
        }
        file.seek(io::SeekFrom::End(0))?;
        file.write_all(text.as_bytes())
    }

    /// Replaces the units in a build's journal, unless a later build has taken its place.
    pub fn rewrite_journal(&self, build: &Build, units: &[JournalEntry]) -> io::Result<()> {
        let (mut file, heading) = (locked(&self.journal_path(&build.folder))?, line(build)?);
        if first_line(&file).as_deref() == Some(heading.trim_end()) {
            let text: String = units.iter().map(line).collect::<Result<_, _>>()?;
            file.seek(io::SeekFrom::Start(heading.len() as u64))?;
            file.write_all(text.as_bytes())?;
            file.set_len((heading.len() + text.len()) as u64)?;
        }
        Ok(())
    }

    pub fn journal(&self, workspace: &Path) -> Option<Journal> {
        read_journal(&self.journal_path(workspace))
    }

    pub fn newest_journal(&self) -> Option<Journal> {
        read_journal(&self.files(BUILDS).max_by_key(|(_, file)| file.modified().ok())?.0)
    }

    /// A new store's counts start now.
    pub fn totals(&self) -> io::Result<Totals> {
        self.update_totals(|_| {}).or_else(|error| match error.kind() {
            io::ErrorKind::TimedOut => Ok(read_totals(&File::open(self.folder.join(TOTALS))?)),
            _ => Err(error),
        })
    }

    /// Returns the changed totals.
    pub fn update_totals(&self, change: impl FnOnce(&mut Totals)) -> io::Result<Totals> {
        let mut file = locked(&self.folder.join(TOTALS))?;
        let mut totals = read_totals(&file);
        change(&mut totals);
        let text = line(&totals)?;
        file.rewind()?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64).map(|()| totals)
    }

    pub fn add_to_totals(&self, units: &[JournalEntry]) -> io::Result<()> {
        self.update_totals(|totals| totals.counts = totals.counts.with(units)).map(drop)
    }
}
