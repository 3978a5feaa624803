//! The `[[access.oidc]]` rules, and the refusal of those that would trust a fork's job.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{is_loopback, scheme_and_host};

/// Each issuer takes a process of shippy-signin.
const MAX_ISSUERS: usize = 32;

/// A job whose identity has this issuer, audience and claims signs in as the principal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcRule {
    pub issuer: String,
    pub audience: String,
    #[serde(default)]
    pub claims: BTreeMap<String, ClaimValue>,
    pub principal: String,
    #[serde(default)]
    pub trusted: bool,
}

/// A claim matches only if it has the same type too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a claim's value is a string, a whole number or a boolean")]
pub enum ClaimValue {
    Text(String),
    Number(i64),
    Flag(bool),
}

/// What a trusted rule must say of a claim: one of these values, or any if there are none.
type Required = &'static [(&'static str, &'static [&'static str])];

/// `pull_request_target`, `workflow_run` and a merged pull request carry the main branch's `ref` too. Ids are
/// needed because a name can be registered again.
const GITHUB: Required = &[
    ("repository_id", &[]),
    ("repository_owner_id", &[]),
    ("event_name", &["push"]),
    ("ref", &[]),
    ("ref_type", &["branch", "tag"]),
];

/// A fork's merge request can run in the parent project, on a branch of any name.
const GITLAB: Required = &[
    ("project_id", &[]),
    ("pipeline_source", &["push", "schedule", "web"]),
    ("ref", &[]),
    ("ref_type", &["branch", "tag"]),
    ("ref_protected", &["true"]),
];

pub(super) fn check(rules: &[OidcRule]) -> Result<()> {
    let mut trust = BTreeMap::new();
    for (number, rule) in (1..).zip(rules) {
        rule.check().with_context(|| format!("rule {number} of [[access.oidc]] is refused"))?;
        ensure!(
            *trust.entry(&rule.principal).or_insert(rule.trusted) == rule.trusted,
            "[[access.oidc]] has both a trusted and an untrusted rule for the principal {}",
            rule.principal
        );
    }
    let issuers = std::collections::BTreeSet::from_iter(rules.iter().map(|it| &it.issuer));
    ensure!(issuers.len() <= MAX_ISSUERS, "[[access.oidc]] may name {MAX_ISSUERS} issuers");
    Ok(())
}

impl OidcRule {
    fn check(&self) -> Result<()> {
        let host = match scheme_and_host(&self.issuer) {
            Some(("https", host)) => host,
            Some(("http", host)) if is_loopback(&host) => host,
            _ => bail!("its issuer must be a URL with https, or with http on loopback"),
        };
        ensure!(!self.audience.is_empty(), "its audience is empty");
        shippy_ipc::principal::check_name(&self.principal).map_err(anyhow::Error::msg)?;
        ensure!(
            !self.trusted || !self.claims.is_empty(),
            "with no claims it would trust every job of its issuer"
        );
        let texts = self.claims.values().filter_map(|it| match it {
            ClaimValue::Text(text) => Some(text),
            ClaimValue::Number(_) | ClaimValue::Flag(_) => None,
        });
        if let Some(text) = texts.chain([&self.audience]).find(|it| it.trim() != *it) {
            bail!("{text:?} begins or ends with a space");
        }
        let host = host.trim_end_matches('.');
        let is_enterprise_server = self.issuer.trim_end_matches('/').ends_with("/_services/token");
        let (system, required) = match () {
            () if host.starts_with("token.actions.") || is_enterprise_server => ("GitHub", GITHUB),
            () if host.starts_with("gitlab.") => ("GitLab", GITLAB),
            () => return Ok(()),
        };
        ensure!(
            !self.issuer.ends_with('/'),
            "{system} names its issuer without a slash at the end"
        );
        ensure!(!self.claims.is_empty(), "with no claims it would admit every job on {system}");
        for (name, allowed) in required {
            match self.claims.get(*name) {
                None if !self.trusted => {}
                None => bail!(
                    "it could trust a fork's job: a trusted rule for {system} needs the claim {name}"
                ),
                Some(ClaimValue::Text(value)) => ensure!(
                    !self.trusted || allowed.is_empty() || allowed.contains(&&**value),
                    "it could trust a fork's job: the claim {name} must be one of {allowed:?}"
                ),
                Some(_) => {
                    bail!("{system} gives the claim {name} as a string, so put it in quotes")
                }
            }
        }
        let is_a_request =
            |it: &str| it.starts_with("refs/pull/") || it.starts_with("refs/merge-requests/");
        match self.claims.get("ref") {
            Some(ClaimValue::Text(name)) if self.trusted && is_a_request(name) => {
                bail!("it could trust a fork's job: its ref is that of a request to merge")
            }
            Some(ClaimValue::Text(name)) if required == GITHUB && !name.starts_with("refs/") => {
                bail!("{system} gives a ref in full, as in refs/heads/{name}")
            }
            _ => Ok(()),
        }
    }
}
