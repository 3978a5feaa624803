//! The box's status at a glance.

use bytesize::ByteSize;
use shippy_ipc::status::{Activity, ClaimCounts, RunCounts, Shares, Status};

const MAX_SHARES_SHOWN: usize = 3;

pub fn fields(status: &Status) -> Vec<(&'static str, String)> {
    let ClaimCounts { pending, running, matched, differed, failed } = status.claims;
    let Activity { audits, box_runs, worker_runs, no_room, .. } = status.activity;
    let [used, limit] = [status.used_bytes, status.limit_bytes].map(ByteSize);
    let sandbox = if status.sandbox_runs { "runs recipes" } else { "runs nothing" };
    let audited = format!(
        "{} agreed, {} differed, {} abandoned",
        audits.agreed, audits.differed, audits.abandoned
    );
    let workers = format!("{} connected, {} suspended", status.workers, status.suspended_workers);
    let mut fields = vec![
        ("hits", hits(&status.activity)),
        ("queue", format!("{pending} pending, {running} running, {} slots", status.slots)),
        ("runs on the box", runs(box_runs)),
        ("runs on workers", runs(worker_runs)),
        ("claims settled", format!("{matched} matched, {differed} differed, {failed} failed")),
        ("audits", audited),
        ("mismatches", (differed + audits.differed).to_string()),
        ("shares", shares(&status.shares)),
        ("evictions", status.evictions.to_string()),
        ("refused for room", no_room.to_string()),
        ("store", format!("{used} of {limit}")),
        ("blobs", format!("{} ({})", status.blobs, ByteSize(status.bytes))),
        ("public results", status.public_results.to_string()),
        ("sandbox", sandbox.to_owned()),
        ("workers", workers),
        ("system image", status.image.clone()),
    ];
    fields.extend(status.platforms.iter().map(|it| match it.runners {
        0 => ("platform with no worker", format!("{}, {} waiting", it.platform, it.jobs)),
        runners => {
            ("platform", format!("{}, {runners} running it, {} waiting", it.platform, it.jobs))
        }
    }));
    fields.extend(status.sandbox_lacks.iter().map(|lack| ("sandbox lacks", lack.clone())));
    if let damaged @ 1.. = status.activity.damaged_blobs {
        fields.push(("damaged blobs", format!("{damaged} dropped: run `shippyctl check`")));
    }
    let stranded =
        status.stranded.iter().map(|it| format!("{} of {}: {}", it.runs, it.holder, it.why));
    fields.extend(stranded.map(|it| ("runs with no runner", it)));
    if let Some(overflow) = &status.overflow {
        let [all, only] = [overflow.bytes, overflow.only_there_bytes].map(ByteSize);
        fields.push(("object storage", format!("{all}, of which {only} is only there")));
        fields.extend(overflow.trouble.clone().map(|why| ("object storage fails", why)));
    }
    fields.extend(status.toolchains.iter().map(|each| ("toolchain", each.version.clone())));
    if status.toolchains.is_empty() {
        fields.push(("toolchain", "none: add one with `shippyctl toolchain add`".to_owned()));
    }
    fields
}

fn hits(&Activity { lookups, empty_lookups, hits, hits_ahead, .. }: &Activity) -> String {
    // A client can fetch a key that it looked up before the store started.
    let (served, missed) = (hits + hits_ahead, lookups.saturating_sub(hits));
    let percent = (100 * served).checked_div(served + missed);
    let percent = percent.map(|it| format!(" ({it}%)")).unwrap_or_default();
    format!(
        "{served} served{percent}, {hits_ahead} of them by a plan; {missed} look-ups missed, \
         {empty_lookups} with nothing listed"
    )
}

fn runs(RunCounts { succeeded, failed, lost, milliseconds }: RunCounts) -> String {
    format!("{succeeded} succeeded, {failed} failed, {lost} lost, in {} s", milliseconds / 1000)
}

fn shares(Shares { count, used_bytes, nearly_full, fullest }: &Shares) -> String {
    let named = fullest.iter().take(MAX_SHARES_SHOWN);
    let named: String =
        named.map(|it| format!("; {} {:.0}%", it.holder, 100.0 * it.fullness())).collect();
    format!("{count} using {}, {nearly_full} nearly full{named}", ByteSize(*used_bytes))
}
