//! `shippy gc`: evicts from the local store now.

use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::json;

use super::Format;
use crate::local::{Store, Usage};
use crate::{output::counted, settings::Settings};

/// Shrink the local store, dropping first the results that were used longest ago
#[derive(clap::Args)]
pub struct Arguments {
    /// Keep at most this much, such as 5GiB [default: the store's bound]
    #[arg(long, visible_alias = "size", value_name = "SIZE", value_parser = size)]
    max_size: Option<ByteSize>,
    /// Drop what has not been used for this long, such as 30d
    #[arg(long, visible_alias = "age", value_name = "AGE", value_parser = humantime::parse_duration)]
    max_age: Option<Duration>,
    /// Say what would go, and remove nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim().parse().map_err(|_| "it is not a size such as 5GiB")
}

pub fn run(Arguments { max_size, max_age, dry_run, format }: Arguments) -> Result<()> {
    let settings = Settings::here()?;
    let max_bytes = max_size.unwrap_or(settings.max_size).as_u64();
    let swept = Store::open(&settings.store)?.sweep(max_bytes, max_age, dry_run);
    let advice = match swept
        .as_ref()
        .is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied)
    {
        true => {
            ", where another account such as root has left files (`sudo chown -R \"$USER\"` takes them back)"
        }
        false => "",
    };
    let swept = swept
        .with_context(|| format!("cannot remove from {}{advice}", settings.store.display()))?;
    let [removed, kept] =
        swept.context("a build is shrinking the local store just now; try again")?;
    format.print(&json!({ "dry_run": dry_run, "removed": removed, "kept": kept }), || {
        let [removed, kept] = [removed, kept].map(|Usage { results, bytes }| {
            format!("{} ({})", counted(results, "result"), ByteSize(bytes))
        });
        vec![match dry_run {
            true => format!("Would remove {removed}, and keep {kept}."),
            false => format!("Removed {removed}, and kept {kept}."),
        }]
    })
}
