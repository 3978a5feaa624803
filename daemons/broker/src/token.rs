//! Making tokens, and what is kept of one.

use std::time::Duration;

use rustix::rand::GetRandomFlags;
use serde::{Deserialize, Serialize};
use shippy_api::Token;
use shippy_ipc::control::TokenSummary;
use shippy_ipc::principal::Job;
use shippy_wire::{text::checked, tokens::PREFIX};

use crate::refusal::Refusal;

const ID_DIGITS: usize = 16;
const MAX_LABEL_BYTES: usize = 128;

/// What is kept of a token. A token is 256 random bits, so a fast hash with no salt hides it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenRecord {
    pub hash: String,
    label: String,
    created: u64,
    pub expires: Option<u64>,
    pub read_only: bool,
    /// The fingerprint of the SSH key that obtained it.
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
    /// As of the last write of the tokens file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_used: Option<u64>,
}

/// How a CI job obtained a token.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// A digest of the issuer's token that it showed.
    pub identity: String,
    pub job: Job,
}

impl TokenRecord {
    pub fn mint(
        label: String,
        seconds: Option<u32>,
        read_only: bool,
        now: Duration,
    ) -> Result<(Token, Self), Refusal> {
        let label = checked("label", label, MAX_LABEL_BYTES).map_err(Refusal::invalid)?;
        if seconds == Some(0) {
            return Err(Refusal::invalid("a token must last for at least a second"));
        }
        let token = Token::new(format!("{PREFIX}{}", random().map_err(Refusal::unavailable)?));
        let created = now.as_secs();
        // Rounded up, so that it lasts no less than was asked.
        let expires = seconds.map(|seconds| created + 1 + u64::from(seconds));
        let record = Self {
            hash: hash(&token),
            label,
            created,
            expires,
            read_only,
            key: None,
            grant: None,
            last_used: None,
        };
        Ok((token, record))
    }

    /// The start of the hash, which names the token in lists and logs.
    pub fn id(&self) -> &str {
        self.hash.get(..ID_DIGITS).unwrap_or_default()
    }

    pub fn is_live(&self, now: Duration) -> bool {
        is_live(self.expires, now)
    }

    pub fn summary(&self, used_since: Option<u64>) -> TokenSummary {
        let &Self { created, expires, read_only, .. } = self;
        TokenSummary {
            id: self.id().into(),
            label: self.label.clone(),
            created,
            expires,
            read_only,
            last_used: used_since.or(self.last_used),
        }
    }
}

pub fn is_live(expires: Option<u64>, now: Duration) -> bool {
    expires.is_none_or(|expires| now.as_secs() < expires)
}

pub fn hash(token: &Token) -> String {
    blake3::hash(token.reveal().as_bytes()).to_string()
}

/// 256 bits from the kernel, in a type that displays them as hexadecimal.
pub fn random() -> std::io::Result<blake3::Hash> {
    let mut bytes = [0; blake3::OUT_LEN];
    // The kernel never cuts a request of this size short.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes.into())
}
