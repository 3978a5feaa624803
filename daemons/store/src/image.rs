//! The system files that runs must use.

use std::sync::Mutex;

use shippy_unit::Digest;

use crate::{blocking, lock};

pub struct Image {
    /// `None` if the configuration names the image.
    own: Option<shippy_stage::Image>,
    current: Mutex<Digest>,
    c_library: Mutex<Option<String>>,
}

impl Image {
    pub async fn new(configured: Option<Digest>) -> anyhow::Result<Self> {
        if let Some(image) = configured {
            return Ok(Self { own: None, current: image.into(), c_library: None.into() });
        }
        let own = shippy_stage::Image::new()?;
        let (current, c_library) = (own.look().await, blocking(shippy_system::c_library).await);
        Ok(Self { own: Some(own), current: current.into(), c_library: c_library.into() })
    }

    /// As of a second ago at most.
    pub fn current(&self) -> Digest {
        *lock(&self.current)
    }

    /// The version of its glibc, if the image is this machine's.
    pub fn c_library(&self) -> Option<String> {
        lock(&self.c_library).clone()
    }

    pub async fn look_again(&self) -> Digest {
        let Some(own) = &self.own else { return self.current() };
        let now = own.look().await;
        if std::mem::replace(&mut *lock(&self.current), now) != now {
            log::warn!("the system's files have changed: what the box made before is not served");
            let c_library = blocking(shippy_system::c_library).await;
            *lock(&self.c_library) = c_library;
        }
        now
    }
}
