//! The identity of the system files that the box's own runs use, and of those that its workers' do.

use std::collections::BTreeSet;
use std::sync::Mutex;

use shippy_unit::{ImageId, Platform, PlatformName};

use crate::sync::{blocking, lock};

pub struct SystemImage {
    /// `None` if the configuration names the image.
    local: Option<shippy_stage::Image>,
    name: PlatformName,
    current: Mutex<ImageId>,
    workers: Mutex<BTreeSet<ImageId>>,
    c_library: Mutex<Option<String>>,
}

impl SystemImage {
    pub async fn new(configured: Option<ImageId>) -> anyhow::Result<Self> {
        let (name, workers) = (shippy_system::image::platform_name(), Mutex::default());
        if let Some(image) = configured {
            return Ok(Self {
                local: None,
                name,
                current: image.into(),
                workers,
                c_library: None.into(),
            });
        }
        let local = shippy_stage::Image::new()?;
        let (current, c_library) =
            (local.compute().await, blocking(shippy_system::c_library).await);
        Ok(Self {
            local: Some(local),
            name,
            current: current.into(),
            workers,
            c_library: c_library.into(),
        })
    }

    /// The image as of the last [`Self::refresh`], which housekeeping calls every second.
    pub fn current(&self) -> ImageId {
        *lock(&self.current)
    }

    pub fn platform(&self) -> Platform {
        Platform { name: self.name.clone(), image: self.current() }
    }

    pub fn set_workers(&self, images: BTreeSet<ImageId>) {
        *lock(&self.workers) = images;
    }

    /// Whether the box or a worker still has the image, so that what was made with it is served.
    pub fn is_served(&self, image: ImageId) -> bool {
        image == self.current() || lock(&self.workers).contains(&image)
    }

    /// The image's glibc version, if the image is this machine's.
    pub fn c_library(&self) -> Option<String> {
        lock(&self.c_library).clone()
    }

    pub async fn refresh(&self) -> ImageId {
        let Some(local) = &self.local else { return self.current() };
        let now = local.compute().await;
        if std::mem::replace(&mut *lock(&self.current), now) != now {
            log::warn!("the system's files have changed: what the box made before is not served");
            let c_library = blocking(shippy_system::c_library).await;
            *lock(&self.c_library) = c_library;
        }
        now
    }
}
