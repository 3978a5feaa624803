//! Between the broker and the daemon that speaks LDAP. A connection carries any number of requests.

use serde::{Deserialize, Serialize};

/// `user` is an account's or a principal's name. `entry` is an [`Entry::id`], so that a change cannot reach
/// someone who has been given the name since.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Find {
        user: String,
    },
    /// What is `None` keeps its value.
    Change {
        user: String,
        entry: String,
        name: Option<String>,
        keys: Option<Vec<String>>,
    },
    Delete {
        user: String,
        entry: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    /// The person's entry as it is now, if there is one.
    Found {
        entry: Option<Entry>,
    },
    /// The directory answered, and will not make that change.
    Refused {
        msg: String,
    },
    Unavailable {
        msg: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// Differs for a new entry of the same name, where the directory has such ids.
    pub id: String,
    pub uid: Option<u32>,
    pub name: String,
    /// One line each, and not yet parsed.
    pub keys: Vec<String>,
}
