//! The process that cargo starts in rustdoc's place for a crate's pages, and the one that ends such a build.

use std::process::ExitCode;
use std::time::{Instant, SystemTime};

use anyhow::{Context as _, Result};
use shippy_unit::Reason;

use super::unit;
use crate::cache::site::{Member, Site};
use crate::cache::{self, Context, Lookup, Miss, Product};
use crate::cargo::{self, Call};
use crate::explain::{self, Diagnosis};
use crate::session::{self, Documenting, Session};
use crate::{logging::OrLog, process, remote::Link, report::Fault};

/// The argument by which the agent starts [`finish`].
pub const FINISH: &str = "--finish-documentation";
/// That process's exit code if the pages came only after cargo had ended.
pub const CAME_LATE: u8 = 3;

/// An error means that rustdoc has yet to run, and is why it must run unobserved.
pub fn through_cache(
    call: &Call,
    session: &Session,
    link: &Link,
    start: Instant,
) -> Result<ExitCode, Reason> {
    let (Some(options), Some(folder)) = (&session.documenting, call.site_folder()) else {
        return Err(Reason::Bypassed("only `doc` and `rustdoc` cache documentation".into()));
    };
    let give_up = |error: anyhow::Error| {
        link.warn(Fault::LocalStore, format_args!("cannot cache documentation: {error:#}"));
        shippy_record::remove_tree(&options.progress).or_log("cannot give up a site");
        Reason::Bypassed("the documentation cannot be cached".into())
    };
    let site = || Site::open(options, &folder).map_err(give_up);
    if !site()?.is_new() {
        return Err(Reason::EditedSite);
    }
    let without_key = |reason: Reason| {
        let prepare = |mut site: Site| {
            site.prepare_for_run(session, link).and_then(|()| site.add_run(None, &[]))
        };
        site().and_then(|it| prepare(it).map_err(give_up)).err().unwrap_or(reason)
    };
    let keyed_at = SystemTime::now();
    let cx =
        &Context::open(call, session, link).map_err(|why| without_key(Reason::Bypassed(why.0)))?;
    let unit = &cache::describe(cx).map_err(|why| without_key(Reason::Bypassed(why.0)))?;
    let conclude = |completed, diagnosis| {
        let status = unit::conclude(cx, unit, completed, diagnosis, start);
        Ok(status.map_or_else(|error| call.cannot_start(error), process::exit_like))
    };
    let id = explain::id_of(&unit.recipe);
    let miss = match cache::look_up(cx, unit) {
        Lookup::Miss(miss) => Some(miss),
        Lookup::Hit(hit) => {
            let mut site = site()?;
            if let Some(member) =
                Member::of_hit(unit, &hit, id, keyed_at).filter(|_| site.is_waiting())
            {
                // The agent must know the unit before it hears of the site.
                let code = conclude(cache::serve(cx, unit, *hit), Diagnosis::default());
                link.sync();
                return site
                    .add_hit(cx, &member)
                    .map_err(give_up)
                    .map_or(Ok(ExitCode::SUCCESS), |()| code);
            }
            None
        }
    };
    site()?.prepare_for_run(session, link).map_err(give_up)?;
    let diagnosis = miss.as_ref().map(|it| explain::diagnose(cx, unit, it, false));
    let mut completed = cache::run_anyway(cx, unit, miss.unwrap_or_else(Miss::default));
    if diagnosis.is_none() && completed.reasons.first() == Some(&Reason::Missed) {
        completed.reasons[0] = Reason::SiteChanged;
        completed.root_cause = Reason::SiteChanged.as_root_cause();
    }
    let member = match &completed.product {
        Product::Stored(stored) => Member::new(unit, stored, id, keyed_at),
        Product::Edited | Product::Unstored => None,
    };
    // The pages are written, whatever comes of this.
    let _ =
        site().and_then(|mut it| it.add_run(member.as_ref(), &completed.pages).map_err(give_up));
    conclude(completed, diagnosis.unwrap_or_default())
}

/// Completes and stores each site of a build that has ended.
pub fn finish() -> ExitCode {
    let finish = || -> Result<bool> {
        let session: Session = serde_json::from_str(&std::env::var(session::VARIABLE)?)?;
        super::wrapper::start_log(&session);
        let options: &Documenting =
            session.documenting.as_ref().context("nothing is documented")?;
        let (call, link) =
            (Call::own(&[cargo::RUSTDOC.into()]), Link::connect(session.agent.as_deref()));
        let cx = &Context::open(&call, &session, &link)?;
        Site::all(options)?
            .into_iter()
            .try_fold(false, |is_late, site| Ok(site.finish(cx)? || is_late))
    };
    match finish().or_log("cannot complete the documentation") {
        Some(false) => ExitCode::SUCCESS,
        Some(true) => CAME_LATE.into(),
        None => ExitCode::FAILURE,
    }
}
