//! Answers as people read them. All text is [`Escaped`], which keeps it from acting on the terminal.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use comfy_table::{Table, presets};
use shippy_ipc::control::{Answer, Origin, PrincipalSummary, TokenSummary, User};
use shippy_ipc::records::{
    AuditRecord, CheckReport, ClaimSummary, IndexHealth, Producer, ResultSummary, ShareSummary,
    WithdrawalCounts, WorkerSummary,
};
use shippy_ipc::store_admin::Toolchain;
use shippy_wire::text::Escaped;

pub fn render(answer: &Answer) -> String {
    match answer {
        Answer::Success {} | Answer::Error { .. } => String::new(),
        Answer::Token { token, .. } => format!("{}\n", token.reveal().escape_default()),
        Answer::User(user) => fields(user_fields(user)),
        Answer::Status(status) => fields(crate::status::fields(status)),
        Answer::Metrics { text } => {
            text.lines().map(|line| format!("{}\n", Escaped(line))).collect()
        }
        Answer::Tokens { tokens } => listing(
            ["ID", "ACCESS", "CREATED", "EXPIRES", "LAST USED", "LABEL"],
            tokens.iter().map(token_row),
        ),
        Answer::Principals { principals, .. } => listing(
            ["PRINCIPAL", "ORIGIN", "TRUSTED", "TOKENS", "KEYS", "NAME"],
            principals.iter().map(principal_row),
        ),
        Answer::Toolchains { toolchains } => listing(
            ["ID", "VERSION"],
            toolchains.iter().map(|Toolchain { id, version }| [id.clone(), version.clone()]),
        ),
        Answer::Claims(page) => listing(
            ["PRINCIPAL", "SENT", "VERDICT", "UNIT", "WHY"],
            page.rows.iter().map(claim_row),
        ),
        Answer::Results(page) => listing(
            ["PUBLISHED", "MADE BY", "ASKED BY", "UNIT", "VERSION", "SIZE", "TOKEN", "JOB"],
            page.rows.iter().map(result_row),
        ),
        Answer::Withdrawn(WithdrawalCounts { results, dependents, evicted, everything }) => {
            let dropped = if *everything { "all their results" } else { "their copies" };
            fields(vec![
                ("results withdrawn", results.to_string()),
                ("built on those, and withdrawn too", dependents.to_string()),
                ("no longer stored, and withdrawn too", evicted.to_string()),
                ("clients drop", dropped.into()),
            ])
        }
        Answer::Shares(page) => {
            listing(["HOLDER", "USED", "SHARE"], page.rows.iter().map(share_row))
        }
        Answer::Workers(page) => listing(
            [
                "WORKER",
                "POOL",
                "STATE",
                "LOAD",
                "RUNS",
                "AGREED",
                "OVERRULED",
                "UNSETTLED",
                "LOST",
                "PLATFORM",
                "WHY NO WORK",
            ],
            page.rows.iter().map(worker_row),
        ),
        Answer::Checked(checked) => fields(check_fields(checked)),
    }
}

fn claim_row(ClaimSummary { principal, unit, time, verdict }: &ClaimSummary) -> [String; 5] {
    let why = verdict.why().unwrap_or_default().to_owned();
    [principal.clone(), date(*time), verdict.name().to_owned(), unit.clone(), why]
}

fn result_row(
    ResultSummary { unit, maker, seconded_by, asked_by, time, version, bytes, token, job, .. }: &ResultSummary,
) -> [String; 8] {
    let makers = [maker].into_iter().chain(seconded_by).map(|maker| match maker {
        Producer::Box {} => "the box".to_owned(),
        Producer::Principal { name } => name.clone(),
        Producer::Worker { name } => format!("worker {name}"),
    });
    let made_by = Vec::from_iter(makers).join(" and ");
    let [asked_by, version, token] =
        [asked_by, version, token].map(|it| it.clone().unwrap_or_default());
    let size = bytes.map(|it| ByteSize(it).to_string()).unwrap_or_default();
    let commit = job.commit.as_ref().map(|it| format!("{it:.12}"));
    let job =
        Vec::from_iter([job.repository.clone(), commit, job.job.clone()].into_iter().flatten());
    [date(*time), made_by, asked_by, unit.clone(), version, size, token, job.join(" ")]
}

fn worker_row(it: &WorkerSummary) -> [String; 11] {
    let AuditRecord { agreed, overruled, unsettled, lost } = it.record;
    let [runs, agreed, overruled, unsettled, lost] =
        [it.runs, agreed, overruled, unsettled, lost].map(|it| it.to_string());
    let (state, load) =
        (format!("{:?}", it.state).to_lowercase(), format!("{}/{}", it.running, it.slots));
    let why = it.why.clone().unwrap_or_default();
    let state = if it.replicas > 1 { format!("{state} x{}", it.replicas) } else { state };
    let platform = it.platform.as_ref().map(ToString::to_string).unwrap_or_default();
    [
        it.worker.clone(),
        it.pool.clone(),
        state,
        load,
        runs,
        agreed,
        overruled,
        unsettled,
        lost,
        platform,
        why,
    ]
}

fn share_row(share: &ShareSummary) -> [String; 3] {
    let [used, limit] = [share.used_bytes, share.limit_bytes].map(|it| ByteSize(it).to_string());
    [share.holder.clone(), used, limit]
}

fn check_fields(checked: &CheckReport) -> Vec<(&'static str, String)> {
    let index = match checked.index {
        IndexHealth::Sound => "sound",
        IndexHealth::Mended => {
            "was damaged, and has been mended with nothing lost; look at the disk"
        }
        IndexHealth::Damaged => {
            return vec![("index", format!("damaged, with its mirror: {}", IndexHealth::RECOVERY))];
        }
    };
    let mut fields = vec![
        ("index", index.to_owned()),
        ("blobs checked", checked.blobs.to_string()),
        ("damaged", checked.damaged.to_string()),
        ("results and claims that hold one", checked.results.to_string()),
        ("stray files", checked.strays.to_string()),
    ];
    fields.extend(checked.examples.iter().map(|digest| ("damaged blob", digest.to_string())));
    if checked.damaged + checked.strays > 0 || checked.index == IndexHealth::Mended {
        let done = if checked.repaired { "yes" } else { "no: run `shippyctl check --repair`" };
        fields.push(("repaired", done.to_owned()));
    }
    fields
}

fn user_fields(user: &User) -> Vec<(&'static str, String)> {
    let mut fields = vec![
        ("user", user.user.clone()),
        ("uid", user.uid.to_string()),
        ("name", user.name.clone()),
        ("trusted", yes_or_no(user.trusted)),
        ("admin", yes_or_no(user.admin)),
    ];
    fields.extend(user.pubkeys.iter().map(|key| ("pubkey", key.clone())));
    fields
}

fn token_row(token: &TokenSummary) -> [String; 6] {
    let access = if token.read_only { "read-only" } else { "read-write" };
    let expires = token.expires.map_or_else(|| "never".to_owned(), date);
    let used = token.last_used.map_or_else(|| "-".to_owned(), date);
    [token.id.clone(), access.to_owned(), date(token.created), expires, used, token.label.clone()]
}

fn principal_row(principal: &PrincipalSummary) -> [String; 6] {
    let origin = match principal.origin {
        Origin::Added {} => "added".to_owned(),
        Origin::Worker {} => "worker".to_owned(),
        Origin::Oidc {} => "oidc rule".to_owned(),
        Origin::Directory {} => "directory".to_owned(),
        Origin::Local { uid } => format!("uid {uid}"),
        Origin::Guest { expires } => format!("guest until {}", date(expires)),
    };
    [
        principal.principal.clone(),
        origin,
        yes_or_no(principal.trusted),
        principal.tokens.to_string(),
        principal.pubkeys.to_string(),
        principal.name.clone(),
    ]
}

fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.to_owned()
}

fn date(seconds: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    humantime::format_rfc3339_seconds(time).to_string()
}

fn fields(fields: Vec<(&str, String)>) -> String {
    table(fields.into_iter().map(|(label, value)| [label.to_owned(), value]))
}

fn listing<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    table([heading.map(str::to_owned)].into_iter().chain(rows))
}

fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| Escaped(&cell).to_string())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}
