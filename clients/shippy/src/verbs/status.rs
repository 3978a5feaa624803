//! `shippy status`: what the cache has done, and how large the local store is.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::{Value, json};
use shippy_http::Address;

use super::{Format, duration, timestamp};
use crate::local::{Store, Totals, Usage};
use crate::settings::Settings;
use crate::{history::Counts, output::counted};

/// Show hit rates, the time saved and the local store's size
#[derive(clap::Args)]
pub struct Arguments {
    /// Start the counts again, and then show them
    #[arg(long)]
    reset: bool,
    #[command(flatten)]
    format: Format,
}

fn as_json(counts: Counts) -> Value {
    let mut value = json!(counts);
    (value["units"], value["hit_rate"]) = (counts.units().into(), counts.hit_rate().into());
    value
}

fn as_lines(heading: String, counts: Counts) -> [String; 3] {
    let of_all = |count: u64| 100.0 * count as f64 / counts.units().max(1) as f64;
    let [hits, local, from_box] =
        [counts.local + counts.r#box, counts.local, counts.r#box].map(of_all);
    [
        heading,
        format!("  {counts}"),
        format!(
            "  {hits:.0}% hits ({local:.0}% local, {from_box:.0}% from the box), which saved {} of compiling",
            duration(counts.seconds_saved.max(0.0))
        ),
    ]
}

pub fn run(Arguments { reset, format }: Arguments) -> Result<()> {
    let settings = Settings::here()?;
    let store = Store::open(&settings.store)?;
    let Totals { since, counts } = match reset {
        true => {
            store.update_totals(|it| *it = Totals::default()).context("cannot reset the counts")?
        }
        false => store.totals().context("cannot read the counts")?,
    };
    let last = super::explain::last_build(&store)?;
    let last =
        last.map(|it| (it.build.folder, timestamp(it.ended), Counts::default().with(&it.units)));
    let Usage { results, bytes } = store.size();
    // A server setting that is no address may hold a password.
    let server = settings.server.as_deref();
    let server =
        server.map(|url| if url.parse::<Address>().is_ok() { url } else { "not an address" });
    let answer = json!({
        "store": {
            "path": settings.store.to_string_lossy(),
            "bytes": bytes,
            "max_bytes": settings.max_size.as_u64(),
            "results": results,
        },
        "server": server,
        "since": timestamp(since),
        "all_builds": as_json(counts),
        "last_build": last.as_ref().map(|(.., counts)| as_json(*counts)),
    });
    format.print(&answer, || {
        let (path, size, results) =
            (settings.store.display(), ByteSize(bytes), counted(results, "result"));
        let mut lines = vec![
            format!("Local store: {size} of {}, {results}, in {path}", settings.max_size),
            format!("Box: {}", server.unwrap_or("none")),
        ];
        lines.extend(as_lines(format!("All builds since {}:", timestamp(since)), counts));
        lines.extend(last.into_iter().flat_map(|(folder, ended, counts)| {
            as_lines(format!("The last build, in {} at {ended}:", folder.display()), counts)
        }));
        lines
    })
}
