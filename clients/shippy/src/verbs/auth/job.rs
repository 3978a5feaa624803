//! Finding the token with which a CI system vouches for this job.

use std::env;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use shippy_api::Token;
use shippy_http::Connection;
use url::{Position, Url};

use super::REQUEST_TIMEOUT;
use crate::process::OIDC_TOKEN;

const GITHUB_URL: &str = "ACTIONS_ID_TOKEN_REQUEST_URL";
const GITHUB_TOKEN: &str = "ACTIONS_ID_TOKEN_REQUEST_TOKEN";

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
}

pub async fn identity(audience: &str) -> Result<Token> {
    match (variable(OIDC_TOKEN), variable(GITHUB_URL), variable(GITHUB_TOKEN)) {
        (Some(token), ..) => Ok(Token::new(token)),
        (None, Some(url), Some(bearer)) => from_github(&url, &bearer, audience)
            .await
            .context("cannot get this job's token from GitHub"),
        _ => bail!(
            "this job has no identity: set {OIDC_TOKEN}, or on GitHub give the job `id-token: write`, which a \
             fork's job never gets"
        ),
    }
}

async fn from_github(url: &str, bearer: &str, audience: &str) -> Result<Token> {
    #[derive(Deserialize)]
    struct Answer {
        value: Token,
    }
    let mut url = Url::parse(url).with_context(|| format!("{GITHUB_URL} is not a URL"))?;
    url.query_pairs_mut().append_pair("audience", audience);
    let github = Connection::new(&url[..Position::BeforePath], Some(bearer), None, false)?;
    let github = github.with_proxy(None, |name| env::var(name).ok())?;
    let answer =
        github.get(&url[Position::BeforePath..Position::AfterQuery], REQUEST_TIMEOUT).await?;
    Ok(answer.json::<Answer>().await?.value)
}
