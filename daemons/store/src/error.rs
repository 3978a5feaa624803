//! Why a request or a run did not succeed.

use shippy_ipc::store::Refusal;
use shippy_unit::Invalid;

/// Why a request was not carried out.
pub enum RequestError {
    Refused(Refusal),
    /// The box's own trouble. It goes to the log and not to the caller.
    Internal(anyhow::Error),
}

impl From<Refusal> for RequestError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<anyhow::Error> for RequestError {
    fn from(error: anyhow::Error) -> Self {
        Self::Internal(error)
    }
}

/// Why a job led to no public result.
#[derive(Debug)]
pub enum RunError {
    /// Trying again would not help.
    Failed(String),
    /// The runners that could take the job have gone.
    NoRunner,
    /// The box's own trouble, which may pass.
    Unavailable(anyhow::Error),
}

impl From<anyhow::Error> for RunError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(error)
    }
}

impl From<Invalid> for RunError {
    fn from(why: Invalid) -> Self {
        Self::Failed(why.0)
    }
}
