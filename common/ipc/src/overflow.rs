//! Between the store and the daemon that reaches object storage. One connection carries one request.

use serde::{Deserialize, Serialize};
use shippy_unit::BlobId;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Comes with the blob's file, open for reading.
    Put {
        blob: BlobId,
    },
    /// Comes with a pipe for the object's content. The reply follows when that has been closed.
    Get {
        blob: BlobId,
    },
    Delete {
        blob: BlobId,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Reply {
    Done {},
    Missing {},
    Failed { reason: String },
}
