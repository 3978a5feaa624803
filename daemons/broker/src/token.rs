//! Making tokens, and what is kept of one.

use std::time::Duration;

use rustix::rand::GetRandomFlags;
use serde::{Deserialize, Serialize};
use shippy_api::Token;
use shippy_ipc::control::TokenSummary;
use shippy_wire::tokens::PREFIX;

use crate::refusal::Refusal;
use crate::text::checked_text;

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
}

impl TokenRecord {
    pub fn mint(
        label: String,
        seconds: Option<u32>,
        read_only: bool,
        now: Duration,
    ) -> Result<(Token, Self), Refusal> {
        let label = checked_text("label", label, MAX_LABEL_BYTES)?;
        if seconds == Some(0) {
            return Err(Refusal::invalid("a token must last for at least a second"));
        }
        let token = Token::new(format!("{PREFIX}{}", random().map_err(Refusal::unavailable)?));
        let created = now.as_secs();
        // Rounded up, so that it lasts no less than was asked.
        let expires = seconds.map(|seconds| created + 1 + u64::from(seconds));
        let record = Self { hash: hash(&token), label, created, expires, read_only, key: None };
        Ok((token, record))
    }

    /// The start of the hash, which names the token in lists and logs.
    pub fn id(&self) -> &str {
        self.hash.get(..ID_DIGITS).unwrap_or_default()
    }

    pub fn is_live(&self, now: Duration) -> bool {
        is_live(self.expires, now)
    }

    pub fn summary(&self) -> TokenSummary {
        let &Self { created, expires, read_only, .. } = self;
        TokenSummary {
            id: self.id().into(),
            label: self.label.clone(),
            created,
            expires,
            read_only,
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
