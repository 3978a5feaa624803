//! A session is one run of the store, from its start to a clean stop.
//!
//! A client remembers the session in which it last heard from the box. If the index does not list that
//! one, it has been wiped, restored or cut off since, and may not know every result that the client has.

use anyhow::Result;
use redb::{ReadableTable, ReadableTableMetadata};
use shippy_api::http::Session;

use super::{Change, SESSIONS, View};

const MAX_SESSIONS: u64 = 32;

/// A new session id: random, and small enough for I-JSON.
pub fn new() -> Session {
    Session(fastrand::u64(..1 << 53))
}

/// The latest sessions that ended cleanly, oldest first.
pub fn ended(view: &impl View) -> Result<Vec<Session>> {
    view.table(SESSIONS)?.iter()?.map(|row| Ok(Session(row?.1.value()))).collect()
}

impl Change {
    /// Only a session's last change may record it, or a snapshot taken meanwhile would list it too.
    pub fn end_session(&self, session: Session) -> Result<()> {
        let mut sessions = self.transaction.open_table(SESSIONS)?;
        sessions.insert(self.next_sequence()?, session.0)?;
        if sessions.len()? > MAX_SESSIONS {
            sessions.pop_first()?;
        }
        Ok(())
    }
}
