//! What the box tells a caller about itself, and about that caller. Later releases may add fields.

use serde::{Deserialize, Serialize};
use shippy_unit::{ImageId, ToolchainId};

/// `GET`, for [`About`].
pub const ABOUT: &str = "/v1/about";
/// `GET`, for the status in Prometheus's text format.
pub const METRICS: &str = "/v1/metrics";
/// `GET`, for [`UploadProgress`].
pub const ARRIVING: &str = "/v1/arriving";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct About {
    /// The box's release, such as `0.1.0`.
    pub version: String,
    pub caller: CallerInfo,
    pub toolchains: Vec<ToolchainInfo>,
    /// The identity of the system files that its runs use.
    pub image: ImageId,
    /// The version of that image's C library, such as `2.36`. `None` if only its workers know.
    pub c_library: Option<String>,
    /// Whether the box or any worker can run this caller's recipes now.
    pub runs: bool,
    /// The system images of the runners that can.
    #[serde(default)]
    pub platforms: std::collections::BTreeSet<ImageId>,
}

/// What the caller's token is good for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallerInfo {
    /// `None` for a caller without a token, on a box that lets anyone read.
    pub principal: Option<String>,
    pub trusted: bool,
    pub may_write: bool,
    /// What its share still has room for. `None` if it has no share of its own.
    pub room_bytes: Option<u64>,
}

/// A toolchain that the box runs recipes with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolchainInfo {
    /// The id by which a recipe names the toolchain.
    pub digest: ToolchainId,
    /// What `rustc -V` prints.
    pub version: String,
    /// Whether it has the `rust-src` component.
    pub has_sources: bool,
}

/// The progress of a principal's uploads, which buffers on the way hide from their sender.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct UploadProgress {
    /// How much the store has taken so far of this principal's uploads that are under way.
    pub bytes: u64,
    /// How many bytes of them it has decompressed, plus how many it has compressed for keeping.
    #[serde(default)]
    pub processed: u64,
}
