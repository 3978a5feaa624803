//! What the overflow daemon may do, and why. It reaches one port, and opens no file of the box's.

use shippy_confine::Confinement;

/// `port` is the object storage's.
pub fn confinement(port: u16) -> Confinement {
    Confinement::for_client_of(port)
}
