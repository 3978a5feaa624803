//! Network namespaces that are a test's own. They need root and `ip`.

use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, unshare};

use crate::eventually;

fn ip(launcher: &[String], line: &str) {
    let status = Command::new("env").args(launcher).arg("ip").args(line.split(' ')).status();
    assert!(status.unwrap().success(), "ip {line}");
}

/// Moves this thread, and all that it starts, to a network with nothing but loopback.
pub fn leave_the_machines() {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    ip(&[], "link set lo up");
}

/// Killed when dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Another namespace, with a cable to this thread's.
pub struct Machine {
    number: u8,
    holder: Running,
}

impl Machine {
    pub fn new(number: u8) -> Self {
        let mut holder = Command::new("unshare");
        let holder = holder.args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
        let id = holder.id();
        let name = || std::fs::read_to_string(format!("/proc/{id}/comm")).unwrap();
        eventually("its namespace exists", || name() == "cat\n");
        let machine = Self { number, holder: Running(holder) };
        ip(&[], &format!("link add cable{number} type veth peer name eth0 netns {id}"));
        ip(&[], &format!("address add {}/24 dev cable{number}", machine.gateway()));
        ip(&[], &format!("link set cable{number} up"));
        ip(&machine.launcher(), &format!("address add 10.0.{number}.2/24 dev eth0"));
        ip(&machine.launcher(), "link set eth0 up");
        machine
    }

    /// The address by which it reaches this thread's namespace.
    pub fn gateway(&self) -> String {
        format!("10.0.{}.1", self.number)
    }

    /// What comes before a command that is to run there.
    pub fn launcher(&self) -> [String; 2] {
        ["nsenter".into(), format!("--net=/proc/{}/ns/net", self.holder.0.id())]
    }

    pub fn set_cable(&self, state: &str) {
        ip(&[], &format!("link set cable{} {state}", self.number));
    }
}
