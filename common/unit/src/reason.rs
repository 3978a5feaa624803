//! What a build's report says about a unit: why it ran, and why it was not stored or not shared.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Root;

/// One clause of a unit's `reason` in the report. A payload is text for people, which may name files
/// and variables and never holds a variable's value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The unit ran exactly as under cargo.
    Bypassed(String),
    Missed,
    /// Follows [`Self::Missed`], in a build whose misses should run on the box.
    NotRunOnBox(String),
    /// The box has results of the recipe, and none under a key that this machine can have.
    OtherKeyOnBox,
    /// The box has the result, and the link is slow.
    QuickerToRun,
    EditedCrate,
    EditedScript,
    /// rustdoc adds to a site that an earlier build has left.
    EditedSite,
    /// The crate's documentation has not changed, but no stored site has exactly this build's crates.
    SiteChanged,
    /// The unit failed, so there is nothing to store.
    Failed(String),
    /// The unit succeeded, and did something that rules out storing its result.
    NotStorable(String),
    /// Verifying a hit gave another result.
    HitDiffers(String),
    NotVerified(String),
    BoundToPath(Root),
    SecondRunFailed(String),
    SecondRunPostponed,
    NotShareable(String),
    /// The unit's description cannot be written as a request to the box.
    NotSendable(String),
    UploadDropped(String),
    LostByBox,
    AwaitsToolchain,
}

impl Reason {
    /// Appends this clause to those before it.
    pub fn append_to(&self, sentence: &mut String) {
        *sentence += match self {
            _ if sentence.is_empty() => "",
            Self::NotRunOnBox(_) => ", and ",
            _ => "; ",
        };
        *sentence += &self.to_string();
    }

    /// The clause as a root cause, if the unit would have run for this reason whatever had changed.
    pub fn as_root_cause(&self) -> Option<String> {
        match self {
            Self::Bypassed(why) => Some(format!("it was bypassed: {why}")),
            Self::NotStorable(why) => Some(format!("it cannot be stored: {why}")),
            Self::HitDiffers(_) | Self::QuickerToRun | Self::EditedSite | Self::SiteChanged => {
                Some(self.to_string())
            }
            _ => None,
        }
    }

    /// The free text, which may quote a file's name or the box and so needs escaping.
    pub fn text_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Bypassed(text)
            | Self::NotRunOnBox(text)
            | Self::Failed(text)
            | Self::NotStorable(text)
            | Self::HitDiffers(text)
            | Self::NotVerified(text)
            | Self::SecondRunFailed(text)
            | Self::NotShareable(text)
            | Self::NotSendable(text)
            | Self::UploadDropped(text) => Some(text),
            Self::Missed
            | Self::OtherKeyOnBox
            | Self::QuickerToRun
            | Self::EditedCrate
            | Self::EditedScript
            | Self::EditedSite
            | Self::SiteChanged
            | Self::BoundToPath(_)
            | Self::SecondRunPostponed
            | Self::AwaitsToolchain
            | Self::LostByBox => None,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bypassed(why) => to.write_str(why),
            Self::Missed => to.write_str("it was not in the cache"),
            Self::NotRunOnBox(why) => write!(to, "did not run on the box: {why}"),
            Self::OtherKeyOnBox => {
                to.write_str("the box has it, but a file or a variable that it reads differs here")
            }
            Self::QuickerToRun => to.write_str("it was quicker to run than to download"),
            Self::EditedCrate => {
                to.write_str("it was edited, so it is compiled incrementally and not shared")
            }
            Self::EditedScript => to.write_str(
                "it was edited, so it runs with what it left in OUT_DIR and is not stored",
            ),
            Self::EditedSite => to.write_str("its folder has an earlier build's documentation, so it is not cached"),
            Self::SiteChanged => to.write_str("it is unchanged, but the search index that it shares with other crates had to be made"),
            Self::Failed(why) | Self::NotStorable(why) => write!(to, "not stored: {why}"),
            Self::HitDiffers(how) => write!(to, "its hit differs from a new run, {how}"),
            Self::NotVerified(why) => write!(to, "it is not verified: {why}"),
            Self::BoundToPath(root) => write!(
                to,
                "it depends on the path of the {root} folder, so it is reused only at that path"
            ),
            Self::SecondRunFailed(why) => {
                write!(to, "it is reused only in this place, as a second run failed: {why}")
            }
            Self::SecondRunPostponed => {
                to.write_str("it is reused elsewhere only after a second run, which is costly")
            }
            Self::NotShareable(why) => write!(to, "it stays on this machine: {why}"),
            Self::NotSendable(why) => write!(to, "it cannot be sent to the box: {why}"),
            Self::UploadDropped(why) => write!(to, "its upload was dropped: {why}"),
            Self::LostByBox => to.write_str("the box had lost it"),
            Self::AwaitsToolchain => {
                to.write_str("the box runs it for others once its toolchain is added there")
            }
        }
    }
}
