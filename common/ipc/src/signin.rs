//! Between the broker and the daemon that parses keys, signatures and jobs' tokens. One connection carries one
//! request. No answer names a principal.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shippy_api::Token;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Each item is a key or a whole `authorized_keys` file. Answered [`Answer::Keys`].
    Keys { pasted: Vec<String> },
    /// The same, but whatever is not a usable key is left out.
    UsableKeys { lines: Vec<String> },
    /// Answered [`Answer::Signer`] if the key inside the signature has signed the statement.
    Ssh { statement: String, signature: String },
    /// Answered [`Answer::Job`] if a configured issuer has signed the token, and it is valid now.
    Oidc { token: Token },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    Keys { keys: Vec<SshKey> },
    Signer { key: SshKey },
    Job { issuer: String, claims: Map<String, Value> },
    Refused { msg: String },
    Unavailable { msg: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SshKey {
    /// `TYPE BASE64 [COMMENT]`
    pub line: String,
    pub fingerprint: String,
}

impl SshKey {
    /// With this limit the largest record fits a datagram.
    pub const MAX_FOR_A_PRINCIPAL: usize = 32;

    /// The base64 in a key's line, which identifies it.
    pub fn encoded(line: &str) -> &str {
        line.split(' ').nth(1).unwrap_or_default()
    }
}
