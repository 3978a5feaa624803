//! Signing in as a CI job, by the rules in the configuration.

use serde_json::{Map, Value};
use shippy_api::sign_in::{IssuedToken, OidcProof};
use shippy_daemon::config::OidcRule;
use shippy_ipc::control::Origin;
use shippy_ipc::principal::Job;
use shippy_wire::text::checked;

use crate::refusal::Refusal;
use crate::registry::{Principal, Registry};
use crate::token::{self, Grant, TokenRecord};
use crate::{Broker, now, signin};

const MAX_CLAIM_BYTES: usize = 200;
const MAX_LABEL_BYTES: usize = 100;
const DIGEST_DIGITS: usize = 32;

type Claims = Map<String, Value>;

/// Changes with any part of the rule.
fn digest(rule: &OidcRule) -> String {
    let json = serde_json::to_vec(rule).unwrap_or_default();
    blake3::hash(&json).to_hex()[..DIGEST_DIGITS].into()
}

/// The first claim in which a job differs from the rule.
fn mismatch<'r>(rule: &'r OidcRule, claims: &Claims) -> Option<&'r str> {
    let is_for_us = match claims.get("aud") {
        Some(Value::Array(several)) => several.iter().any(|it| *it == *rule.audience),
        one => one.is_some_and(|it| *it == *rule.audience),
    };
    let differs =
        |(name, wanted): &(&String, _)| claims.get(*name) != Some(&serde_json::json!(wanted));
    (!is_for_us).then_some("aud").or(rule.claims.iter().find(differs).map(|(name, _)| &**name))
}

/// By GitHub's names for these, or else GitLab's.
fn job_of(claims: &Claims) -> Job {
    let first = |names: [&str; 2]| {
        let text = names.iter().find_map(|it| claims.get(*it)?.as_str())?;
        checked("claim", text.into(), MAX_CLAIM_BYTES).ok()
    };
    Job {
        repository: first(["repository", "project_path"]),
        commit: first(["sha", "commit"]),
        job: first(["run_id", "job_id"]),
    }
}

pub async fn verify(
    broker: &Broker,
    OidcProof { token: proof }: OidcProof,
) -> Result<IssuedToken, Refusal> {
    let access = &broker.config.access;
    if access.oidc.is_empty() {
        return Err(Refusal::denied("this box has no rule for signing in by OIDC"));
    }
    let identity = token::hash(&proof)[..DIGEST_DIGITS].to_owned();
    let (issuer, claims) = signin::job(proof).await?;
    let (rules, job) = (access.oidc.iter().filter(|it| it.issuer == issuer), job_of(&claims));
    let repository = job.repository.as_deref().unwrap_or("an unnamed repository");
    let Some(rule) = rules.clone().find(|it| mismatch(it, &claims).is_none()) else {
        // The names help whoever set the job up. The rules' values are not told.
        let names =
            std::collections::BTreeSet::from_iter(rules.filter_map(|it| mismatch(it, &claims)));
        let names = Vec::from_iter(names).join(", ");
        return Err(Refusal::denied(format!(
            "no rule admits this job of {repository}: it differs in {names}"
        )));
    };
    let mut label = format!("job {} of {repository}", job.job.as_deref().unwrap_or("?"));
    label.truncate(label.floor_char_boundary(MAX_LABEL_BYTES));
    let (token, mut record) =
        TokenRecord::mint(label.clone(), Some(access.oidc_seconds.get()), false, now())?;
    record.grant = Some(Grant { identity, job });
    let done =
        format!("{} signed in as the {label}, and got the token {}", rule.principal, record.id());
    let issued = IssuedToken {
        principal: rule.principal.clone(),
        token,
        expires: record.expires.unwrap_or(0),
    };
    let (rule, _guard) = (rule.clone(), broker.sign_in_lock.lock().await);
    let kept = broker
        .tokens
        .update(move |registry| principal_of(registry, &rule).map(|it| it.add_job_token(record)));
    kept.await?;
    crate::SIGN_INS.log(format_args!("{done}"));
    Ok(issued)
}

/// Makes the rule's principal if it is missing. A rule never takes over another's, whose trust may be greater.
fn principal_of<'r>(
    registry: &'r mut Registry,
    rule: &OidcRule,
) -> Result<&'r mut Principal, Refusal> {
    let name = &rule.principal;
    if registry.get(name).is_err() {
        registry.add(name, now())?.origin = Origin::Oidc {};
    }
    let principal = registry.get_mut(name)?;
    if principal.origin != (Origin::Oidc {}) {
        return Err(Refusal::denied(format!(
            "the rule's principal {name} is not one that a rule made: an administrator must remove it, or name \
             another in the rule"
        )));
    }
    principal.trusted = rule.trusted;
    principal.rules.insert(digest(rule));
    Ok(principal)
}

/// Gives each rule its principal, and removes that of a rule that has changed or gone. Other jobs, or trusted ones,
/// must not inherit what it has uploaded.
pub async fn apply_rules(broker: &Broker) -> Result<(), Refusal> {
    let rules = broker.config.access.oidc.clone();
    let is_for_jobs = |it: &Principal| it.origin == Origin::Oidc {};
    if rules.is_empty() && !broker.tokens.registry().all().any(|(_, it)| is_for_jobs(it)) {
        return Ok(());
    }
    let applied = broker.tokens.update(move |registry| {
        let digests = Vec::from_iter(rules.iter().map(digest));
        let is_outdated =
            |it: &Principal| is_for_jobs(it) && !it.rules.iter().all(|it| digests.contains(it));
        let outdated = registry.all().filter(|(_, it)| is_outdated(it));
        for name in Vec::from_iter(outdated.map(|(name, _)| name.clone())) {
            log::info!("removed {name}, as one of its rules has changed or gone");
            registry.remove(&name)?;
        }
        for rule in &rules {
            principal_of(registry, rule).err().inspect(|refusal| log::warn!("{}", refusal.msg));
        }
        Ok(())
    });
    applied.await
}
