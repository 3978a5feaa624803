//! A box on a machine with other accounts. They exist only in the box's own mount namespace, where
//! `/etc/passwd`, `/etc/group` and the syslog socket are the test's.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use rustix::process::{Gid, Uid};
use shippy_wire::blocking::Channel;

use super::caller::{Caller, connect};
use crate::harness::{TestBox, is_root};

pub const ALICE: u32 = 2001;
pub const BOB: u32 = 2002;
pub const ADMIN_GROUP: u32 = 3001;
pub const BUILDERS_GROUP: u32 = 3002;

const NAMESPACE: &str = r#"
set -e
folder=$1; shift
mount --bind "$folder/passwd" /etc/passwd
mount --bind "$folder/group" /etc/group
mount -t tmpfs none /run
ln -s "$folder/syslog" /run/syslog
if [ -e /dev/log ]; then mount --bind "$folder/syslog" /dev/log; fi
PATH=/nonexistent exec "$@"
"#;

pub struct Machine {
    test_box: TestBox,
    syslog: Mutex<Receiver<String>>,
}

impl Deref for Machine {
    type Target = TestBox;

    fn deref(&self) -> &TestBox {
        &self.test_box
    }
}

impl Machine {
    /// Has the accounts alice and bob; bob is in the admin group. `None` if the test is skipped.
    pub fn start(config: &str) -> Option<Self> {
        if !is_root() {
            return None;
        }
        let test_box = TestBox::stopped();
        test_box.configure(config);
        let groups = format!("shippy-admin:x:{ADMIN_GROUP}:bob\nbuilders:x:{BUILDERS_GROUP}:\n");
        fs::write(test_box.scratch("group"), format!("root:x:0:\n{groups}")).unwrap();

        let socket = UnixDatagram::bind(test_box.scratch("syslog")).unwrap();
        fs::set_permissions(test_box.scratch("syslog"), PermissionsExt::from_mode(0o666)).unwrap();
        let (lines, syslog) = mpsc::channel();
        std::thread::spawn(move || {
            let mut line = [0; 8192];
            while let Ok(length) = socket.recv(&mut line)
                && lines.send(String::from_utf8_lossy(&line[..length]).into_owned()).is_ok()
            {
            }
        });

        let mut machine = Self { test_box, syslog: Mutex::new(syslog) };
        machine.set_accounts(&[("alice", ALICE), ("bob", BOB)]);
        let (plain, mut command) = (machine.command(), Command::new("unshare"));
        command.args(["--mount", "sh", "-c", NAMESPACE, "sh"]).arg(machine.scratch(""));
        command.arg(plain.get_program()).args(plain.get_args());
        machine.test_box.start_by(command);
        Some(machine)
    }

    /// Replaces every account but root.
    pub fn set_accounts(&self, accounts: &[(&str, u32)]) {
        let line = |(name, uid): &(&str, u32)| format!("{name}:*:{uid}:{uid}::/:/bin/sh\n");
        let lines: String = [("root", 0)].iter().chain(accounts).map(line).collect();
        fs::write(self.scratch("passwd"), lines).unwrap();
    }

    /// Connects from a thread that has this uid, the gid of the same number, and these groups.
    pub fn connect_as(&self, uid: u32, groups: &[u32]) -> Channel {
        let socket = self.socket();
        let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
        let as_account = move || {
            rustix::thread::set_thread_groups(&groups).unwrap();
            rustix::thread::set_thread_gid(Gid::from_raw(uid)).unwrap();
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            connect(&socket)
        };
        std::thread::spawn(as_account).join().unwrap()
    }

    pub fn caller(&self, uid: u32, groups: &[u32]) -> Caller {
        Caller::greeted_on(self.connect_as(uid, groups))
    }

    /// `sudo -u ACCOUNT shippyctl`, as root would run it on this machine.
    pub fn sudo_ctl(&self, account: &str, arguments: &[&str]) -> Command {
        let program = self.scratch("shippyctl");
        if !program.exists() {
            // By a child process: a file that this one has open for writing cannot be executed.
            let built = env!("CARGO_BIN_EXE_shippyctl");
            assert!(Command::new("install").arg(built).arg(&program).status().unwrap().success());
        }
        let mut command = Command::new("nsenter");
        command.arg(format!("--mount=/proc/{}/ns/mnt", self.daemon("shippy-broker")));
        command.args(["sudo", "-u", account]).arg(program).arg("--socket").arg(self.socket());
        command.args(arguments);
        command
    }

    /// The next line in syslog that holds `words`.
    pub fn syslog_line(&self, words: &str) -> String {
        let syslog = self.syslog.lock().unwrap();
        let mut lines = std::iter::from_fn(|| syslog.recv_timeout(Duration::from_secs(60)).ok());
        lines.find(|line| line.contains(words)).unwrap_or_else(|| panic!("{words:?} is not logged"))
    }
}
