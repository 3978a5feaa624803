//! Groups the requests for a slot that must get the same answer. Each answer takes a pass over the fleet, and
//! there can be thousands of holders, waiting audits, and platforms that senders have made up.

use std::collections::BTreeSet;
use std::sync::Arc;

use shippy_daemon::config::Pool;
use shippy_unit::{ImageId, ToolchainId};

use super::slots::SlotRequest;
use crate::audit::{Role, RunnerId};

/// What a fleet can tell apart.
#[derive(Default)]
pub struct Kinds {
    images: BTreeSet<ImageId>,
    /// The holders that some pool names.
    holders: BTreeSet<String>,
}

/// A [`SlotRequest`], without what makes no difference to the fleet.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    holder: Option<Arc<str>>,
    toolchain: Option<ToolchainId>,
    architecture: Arc<str>,
    senders_image: Option<ImageId>,
    role: Role,
    avoid: Vec<RunnerId>,
    image: Option<ImageId>,
}

impl Kinds {
    /// `fleet` has each image that a runner has or may come back with, and that runner's pool.
    pub fn new<'a>(fleet: impl Iterator<Item = (ImageId, &'a Pool)>) -> Self {
        let (mut kinds, mut last) = (Self::default(), None);
        for (image, pool) in fleet {
            kinds.images.insert(image);
            if last.replace(&pool.sees) != Some(&pool.sees) {
                kinds.holders.extend(pool.sees.iter().flatten().cloned());
            }
        }
        kinds
    }

    pub fn of(&self, SlotRequest { class, role, avoid, image }: &SlotRequest) -> Kind {
        let senders_image = class.platform.as_ref().map(|it| it.image);
        Kind {
            holder: self.holders.contains(&*class.holder).then(|| class.holder.clone()),
            toolchain: class.toolchain,
            architecture: class.architecture.clone(),
            senders_image: senders_image.filter(|it| self.images.contains(it)),
            role: match *role {
                // Only the first runner's party counts.
                Role::Second(RunnerId::Worker(party, _)) => Role::Second(RunnerId::of(party, "")),
                other => other,
            },
            avoid: avoid.clone(),
            image: *image,
        }
    }
}
