//! Files by which a supervisor tells how the worker is, since it listens on no socket.

use std::fs;
use std::path::Path;
use std::time::Duration;

use shippy_daemon::layout;

const INTERVAL: Duration = Duration::from_secs(5);

/// A probe that then fails says so itself.
pub fn set_ready(is_ready: bool) {
    let path = Path::new(layout::WORKER).join("ready");
    let _ = if is_ready { fs::write(path, "") } else { fs::remove_file(path) };
}

pub async fn show_alive() {
    loop {
        let _ = fs::write(Path::new(layout::WORKER).join("alive"), "\n");
        tokio::time::sleep(INTERVAL).await;
    }
}
