//! The identity of the system image: the system files that runs must use.

use std::sync::Mutex;

use shippy_unit::ImageId;

use crate::sync::{blocking, lock};

pub struct SystemImage {
    /// `None` if the configuration names the image.
    local: Option<shippy_stage::Image>,
    current: Mutex<ImageId>,
    c_library: Mutex<Option<String>>,
}

impl SystemImage {
    pub async fn new(configured: Option<ImageId>) -> anyhow::Result<Self> {
        if let Some(image) = configured {
            return Ok(Self { local: None, current: image.into(), c_library: None.into() });
        }
        let local = shippy_stage::Image::new()?;
        let (current, c_library) =
            (local.compute().await, blocking(shippy_system::c_library).await);
        Ok(Self { local: Some(local), current: current.into(), c_library: c_library.into() })
    }

    /// The image as of the last [`Self::refresh`], which housekeeping calls every second.
    pub fn current(&self) -> ImageId {
        *lock(&self.current)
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
