//! `shippy explain`: the last build's units that ran, each under its root cause.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use shippy_unit::{Digest, Reason};

use super::{Format, duration, timestamp};
use crate::history::{Build, Cause, Counts, Journal, JournalEntry, Outcome, UnitReport};
use crate::output::counted;
use crate::{local::Store, settings::Settings};

/// How many units a cause lists, unless all are asked for.
const MAX_LISTED: usize = 10;

/// Say why each unit of the last build ran, root causes first
#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this package's units, with those that made them run
    package: Option<String>,
    /// List every unit, and not only the first ten of each cause
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Root<'a> {
    cause: String,
    /// The time of all its units together.
    seconds: f64,
    units: Vec<Listed<'a>>,
}

#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    report: &'a UnitReport,
    version: &'a str,
    variant: Option<&'a str>,
    #[serde(skip)]
    title: String,
    #[serde(skip)]
    note: String,
    /// The dependency through which the cause reached this unit.
    after: Option<String>,
}

/// How many of the build's units have each title.
struct Titles(HashMap<String, usize>);

impl Titles {
    fn new(units: &[JournalEntry]) -> Self {
        let mut counts = HashMap::new();
        units.iter().for_each(|it| *counts.entry(it.title()).or_default() += 1);
        Self(counts)
    }

    /// A title that no other unit has.
    fn of(&self, entry: &JournalEntry) -> String {
        let title = entry.title();
        match entry.variant.as_ref().filter(|_| self.0.get(&title) > Some(&1)) {
            Some(variant) => format!("{title} [{variant}]"),
            None => title,
        }
    }
}

impl<'a> Listed<'a> {
    fn new(entry: &'a JournalEntry, after: Option<&JournalEntry>, titles: &Titles) -> Self {
        Self {
            report: &entry.report,
            version: &entry.version,
            variant: entry.variant.as_deref(),
            title: titles.of(entry),
            note: note(entry),
            after: after.map(|it| titles.of(it)),
        }
    }

    fn line(&self) -> String {
        let after = self.after.as_ref().map(|it| format!(", after {it}")).unwrap_or_default();
        let note = if self.note.is_empty() { String::new() } else { format!(": {}", self.note) };
        format!("  {:>8}  {}{after}{note}", duration(self.report.seconds), self.title)
    }
}

/// The unit's reasons, without those that the cause above it already gives.
fn note(entry: &JournalEntry) -> String {
    if entry.reasons.is_empty() {
        return entry.report.reason.clone();
    }
    let is_given = |reason: &&Reason| {
        matches!(reason, Reason::Missed | Reason::OtherKeyOnBox) || reason.as_root_cause().is_some()
    };
    let mut note = String::new();
    entry.reasons.iter().filter(|it| !is_given(it)).for_each(|it| it.append_to(&mut note));
    note
}

/// The journal of this workspace's last build, or else the newest anywhere.
pub fn last_build(store: &Store) -> Result<Option<Journal>> {
    let here = store.journal(Build::folder_of(&std::env::current_dir()?));
    Ok(here.or_else(|| store.newest_journal()))
}

/// A unit's own cause, or the position of a unit that it ran after.
fn cause_of(entry: &JournalEntry, ran: &HashMap<Digest, usize>) -> Result<String, usize> {
    let own = Vec::from_iter(entry.causes.iter().filter_map(Cause::own));
    let (mut changed, mut producers, mut otherwise) = (Vec::new(), Vec::new(), None);
    for cause in &entry.causes {
        match cause {
            Cause::Dependency { id, name } => {
                changed.push(format!("{name} changed"));
                producers.extend(ran.get(id));
            }
            Cause::Otherwise(text) => otherwise = Some(text.clone()),
            Cause::Own(_) => {}
        }
    }
    match producers.into_iter().max() {
        _ if entry.report.outcome == Outcome::Bypassed => {
            Ok(Reason::Bypassed(entry.report.reason.clone()).as_root_cause().unwrap_or_default())
        }
        _ if !own.is_empty() => Ok(own.join("; ")),
        Some(&producer) => Err(producer),
        None => Ok(otherwise.unwrap_or_else(|| changed.join("; "))),
    }
}

/// Each unit that ran, with its root cause and the unit that it ran after.
fn trace(units: &[JournalEntry]) -> Vec<(&JournalEntry, String, Option<usize>)> {
    // A dependent can end first, since it starts as soon as the metadata is there.
    let ran = Vec::from_iter(units.iter().filter(|it| !it.report.outcome.is_a_hit()));
    let positions =
        HashMap::from_iter(ran.iter().enumerate().filter_map(|(at, it)| Some((it.id?, at))));
    let causes = Vec::from_iter(ran.iter().map(|entry| cause_of(entry, &positions)));
    let traced = ran.iter().zip(&causes).map(|(entry, cause)| {
        let chain =
            std::iter::successors(Some(cause), |it| it.as_ref().err().map(|&at| &causes[at]));
        let root = chain.take(causes.len()).find_map(|it| it.clone().ok()).unwrap_or_default();
        (*entry, root, cause.as_ref().err().copied())
    });
    traced.collect()
}

fn roots<'a>(
    units: &'a [JournalEntry],
    titles: &Titles,
    is_asked: impl Fn(&JournalEntry) -> bool,
) -> Vec<Root<'a>> {
    let traced = trace(units);
    let mut is_shown = vec![false; traced.len()];
    for asked in (0..traced.len()).filter(|&at| is_asked(traced[at].0)) {
        let mut next = Some(asked);
        while let Some(at) = next.filter(|&at| !is_shown[at]) {
            (is_shown[at], next) = (true, traced[at].2);
        }
    }
    let mut roots = HashMap::<&str, Vec<Listed>>::new();
    for ((entry, cause, after), _) in traced.iter().zip(is_shown).filter(|(_, is_shown)| *is_shown)
    {
        roots.entry(cause).or_default().push(Listed::new(
            entry,
            after.map(|at| traced[at].0),
            titles,
        ));
    }
    let mut roots = Vec::from_iter(roots.into_iter().map(|(cause, mut units)| {
        units.sort_by(|a, b| {
            let direct_first = a.after.is_some().cmp(&b.after.is_some());
            direct_first.then(b.report.seconds.total_cmp(&a.report.seconds))
        });
        Root { cause: cause.into(), seconds: units.iter().map(|it| it.report.seconds).sum(), units }
    }));
    roots.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    roots
}

pub fn run(Arguments { package, all, format }: Arguments) -> Result<()> {
    let store = Store::open(&Settings::here()?.store)?;
    let Journal { build, ended, units } =
        last_build(&store)?.context("there is no build to explain: run shippy build first")?;
    let (folder, counts) = (build.folder.display(), Counts::default().with(&units));
    let wanted = package.as_ref().map(|it| it.replace('-', "_"));
    let is_asked = |entry: &JournalEntry| {
        wanted.as_ref().is_none_or(|it| *it == entry.report.package.replace('-', "_"))
    };
    if let Some(package) = &package {
        ensure!(
            units.iter().any(is_asked),
            "the last build, in {folder}, had no unit of {package:?}: cargo found it fresh, or it is not part of that build"
        );
    }
    let titles = Titles::new(&units);
    let roots = roots(&units, &titles, is_asked);
    let hits = units.iter().filter(|it| it.report.outcome.is_a_hit() && is_asked(it));
    let hits = hits.filter(|it| package.is_some() || !it.report.reason.is_empty());
    let hits = Vec::from_iter(hits.map(|entry| Listed::new(entry, None, &titles)));
    let answer = json!({
        "folder": folder.to_string(), "ended": timestamp(ended), "counts": counts, "causes": roots, "hits": hits,
    });
    format.print(&answer, || {
        let mut lines = vec![format!("The last build, in {folder} at {}", timestamp(ended))];
        lines.push(if units.is_empty() {
            "Nothing ran: cargo found every unit fresh.".into()
        } else {
            counts.to_string()
        });
        let max = if all || package.is_some() { usize::MAX } else { MAX_LISTED };
        let mut list = |heading: String, units: &[Listed]| {
            lines.extend([String::new(), heading]);
            lines.extend(units.iter().take(max).map(Listed::line));
            if units.len() > max {
                lines.push(format!("{:12}and {} more, which --all lists", "", units.len() - max));
            }
        };
        for Root { cause, seconds, units } in &roots {
            let count = counted(units.len(), "unit");
            list(format!("{} in {count}: {cause}", duration(*seconds)), units);
        }
        if !hits.is_empty() {
            list("From the cache:".into(), &hits);
        }
        lines
    })
}
