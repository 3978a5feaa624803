//! Checking one issuer's tokens: their signature, their issuer and their times. The broker judges the rest.

use anyhow::Result;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use shippy_api::Token;
use shippy_wire::ijson;

use crate::keys::Keys;

/// How far the issuer's clock may be from this machine's.
const LEEWAY_SECONDS: u64 = 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Valid(Map<String, Value>),
    Refused(String),
    Unavailable(String),
}

pub struct Issuer {
    url: String,
    keys: Keys,
}

impl Issuer {
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { url: url.into(), keys: Keys::new(url)? })
    }

    pub fn port(&self) -> u16 {
        self.keys.port()
    }

    pub async fn check(&self, token: &Token) -> Verdict {
        let refused = |why: &str| Verdict::Refused(format!("the token {why}"));
        let Ok(header) = jsonwebtoken::decode_header(token.reveal()) else {
            return refused("has a malformed header, or no known algorithm");
        };
        // With a shared secret, whoever has the issuer's public key could sign.
        if header.alg.family() == AlgorithmFamily::Hmac {
            return refused("has an algorithm that is not one of public keys");
        }
        if header.crit.is_some() {
            return refused("needs an extension that the box does not have");
        }
        match self.keys.find(header.kid.as_deref(), header.alg).await {
            Ok(Some(key)) => {
                self.claims(token, header.alg, &key).map_or_else(refused, Verdict::Valid)
            }
            Ok(None) => refused("names a key that its issuer does not publish for its algorithm"),
            Err(why) => {
                Verdict::Unavailable(format!("cannot get the keys of {}: {why:.500}", self.url))
            }
        }
    }

    fn claims(
        &self,
        token: &Token,
        algorithm: Algorithm,
        key: &DecodingKey,
    ) -> Result<Map<String, Value>, &'static str> {
        let mut validation = Validation::new(algorithm);
        validation.set_issuer(&[&self.url]);
        validation.set_required_spec_claims(&["exp", "iss"]);
        (validation.leeway, validation.validate_nbf, validation.validate_aud) =
            (LEEWAY_SECONDS, true, false);
        let decoded = jsonwebtoken::decode::<Box<RawValue>>(token.reveal(), key, &validation);
        let decoded = decoded.map_err(|error| match error.kind() {
            ErrorKind::ExpiredSignature => "has expired",
            ErrorKind::ImmatureSignature => "is not valid yet",
            ErrorKind::InvalidIssuer => "is from another issuer",
            ErrorKind::InvalidAlgorithm => "has an algorithm that does not go with its key",
            ErrorKind::MissingRequiredClaim(_)
            | ErrorKind::InvalidClaimFormat(_)
            | ErrorKind::Json(_) => "lacks a time or an issuer of the right type",
            _ => "has a signature that its issuer did not make",
        })?;
        let claims: Map<String, Value> = ijson::from_slice(decoded.claims.get().as_bytes())
            .map_err(|_| "has claims that are not I-JSON")?;
        let latest = (jsonwebtoken::get_current_timestamp() + LEEWAY_SECONDS) as f64;
        let has_come =
            |name| claims.get(name).is_none_or(|it| it.as_f64().is_some_and(|it| it <= latest));
        (has_come("iat") && has_come("nbf")).then_some(claims).ok_or("is not valid yet")
    }
}
