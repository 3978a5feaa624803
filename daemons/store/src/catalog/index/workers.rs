//! Each worker's stored record: its audits, and whether it is drained or suspended.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::records::AuditRecord;
use shippy_unit::ImageId;

use super::{Change, View, WORKERS, rights};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub audits: AuditRecord,
    /// How many of its next runs are audited for certain.
    pub watched: u32,
    pub drained: bool,
    /// The unit that it lied about, if it is suspended.
    pub suspended: Option<String>,
    /// The system images with which it has made public results, and which it had when it was last heard.
    #[serde(default)]
    pub images: BTreeSet<ImageId>,
    /// The name of its pool, once it has asked for work.
    #[serde(default)]
    pub pool: String,
}

impl WorkerRecord {
    /// Why the worker gets no work, if it gets none.
    pub fn blocked(&self) -> Option<String> {
        let lied =
            self.suspended.as_ref().map(|unit| format!("it is suspended for a lie about {unit}"));
        lied.or_else(|| self.drained.then(|| "it is drained".into()))
    }
}

pub fn all(view: &impl View) -> Result<HashMap<PrincipalId, WorkerRecord>> {
    let table = view.table(WORKERS)?;
    let rows = table.iter()?.map(|row| {
        let (worker, json) = row?;
        Ok((PrincipalId(worker.value()), serde_json::from_slice(json.value())?))
    });
    rows.collect()
}

/// False once a worker is suspended or revoked. Its run can end just before that, and reach the index
/// just after.
pub(super) fn is_in_good_standing(view: &impl View, worker: PrincipalId) -> Result<bool> {
    let record: WorkerRecord = view.json(WORKERS, worker.0)?.unwrap_or_default();
    Ok(record.suspended.is_none() && !rights::is_forgotten(view, worker)?)
}

impl Change {
    pub fn set_worker(&self, worker: PrincipalId, record: &WorkerRecord) -> Result<()> {
        if rights::is_forgotten(self, worker)? {
            return Ok(());
        }
        self.put(WORKERS, worker.0, &serde_json::to_vec(record)?)
    }
}
