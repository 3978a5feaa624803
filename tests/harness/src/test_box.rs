//! A real `shippy-box` on a free loopback port, in a directory of its own.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::eventually;

/// Stopped when dropped. If the test has failed, the box's log is printed then.
pub struct TestBox {
    folder: TempDir,
    /// Port 0 until the first start.
    address: String,
    scheme: String,
    process: Option<Child>,
}

impl TestBox {
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// `config` is the text of the box's TOML configuration.
    pub fn start_with(config: &str) -> Self {
        let mut test_box = Self::stopped();
        test_box.configure(config);
        test_box.restart();
        test_box
    }

    /// For a test that runs no recipe: an ordinary account would have to copy the whole toolchain.
    pub fn without_toolchain(config: &str) -> Self {
        let mut test_box = Self::stopped();
        test_box.configure(config);
        let mut command = test_box.command();
        command.env("PATH", "/nonexistent");
        test_box.start_by(command);
        test_box
    }

    /// A worker for the box at `url`. `launcher` is what starts it, if anything does.
    pub fn worker(url: &str, token: &str, config: &str, launcher: &[String]) -> Self {
        let mut worker = Self::stopped();
        worker.configure(config);
        let mut command = Command::new("env");
        command.args(launcher).arg(crate::program("shippy-box")).arg(worker.dir());
        command.args(["--worker-of", url, "--config"]).arg(worker.scratch("config.toml"));
        command.env("SHIPPY_TOKEN", token);
        worker.start_by(command);
        worker
    }

    /// Only for a test that has a network of its own.
    pub fn on_every_address(config: &str) -> Self {
        let mut test_box = Self::stopped();
        test_box.address = "0.0.0.0:0".into();
        test_box.configure(config);
        test_box.restart();
        test_box
    }

    /// A box that has never been started.
    pub fn stopped() -> Self {
        let folder = tempfile::Builder::new().prefix("shippy-box-").tempdir().unwrap();
        // Some tests reach the control socket as other accounts.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let (address, scheme) = ("127.0.0.1:0".into(), "http".into());
        let test_box = Self { folder, address, scheme, process: None };
        test_box.configure("");
        test_box
    }

    /// Replaces the configuration, for the next start.
    pub fn configure(&self, config: &str) {
        fs::write(self.scratch("config.toml"), config).unwrap();
    }

    /// Stops the box if it runs, and starts it on the same directory and port.
    pub fn restart(&mut self) {
        self.stop();
        self.start_by(self.command());
    }

    /// The command that starts this box.
    pub fn command(&self) -> Command {
        let mut command = Command::new(crate::program("shippy-box"));
        command.arg(self.dir()).args(["--listen", &self.address]);
        command.arg("--config").arg(self.scratch("config.toml"));
        command
    }

    /// The same command, in a mount namespace of its own where root has first run `script`.
    pub fn command_after(&self, script: &str) -> Command {
        let (plain, mut command) = (self.command(), Command::new("unshare"));
        command.args(["--mount", "sh", "-ec", &format!("{script}\nexec \"$@\""), "sh"]);
        command.arg(plain.get_program()).args(plain.get_args());
        command
    }

    /// Starts the box with a variant of [`command`](Self::command), and waits until it serves.
    pub fn start_by(&mut self, mut command: Command) {
        let log = File::options().create(true).append(true).open(self.scratch("log")).unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        let process = self.process.insert(command.spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line.trim_end().strip_prefix("ready ").and_then(|url| url.split_once("://"));
        let (scheme, address) = url.expect("the box did not start");
        (self.scheme, self.address) = (scheme.into(), address.into());
    }

    /// Stops the box with SIGTERM, if it runs, and checks that it exits cleanly.
    pub fn stop(&mut self) {
        if let Some(status) = self.end_with(Signal::SIGTERM) {
            assert!(status.success(), "the box ended with {status}");
        }
    }

    /// Ends the box and its daemons as a crash would.
    pub fn kill(&mut self) {
        let daemons = self.daemons();
        self.end_with(Signal::SIGKILL);
        eventually("the daemons are gone", || daemons.iter().all(|&(_, pid)| is_gone(pid)));
    }

    fn end_with(&mut self, signal: Signal) -> Option<ExitStatus> {
        let mut process = self.process.take()?;
        kill(Pid::from_raw(process.id().cast_signed()), signal).unwrap();
        Some(process.wait().unwrap())
    }

    /// `http://127.0.0.1:PORT`
    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// `127.0.0.1:PORT`
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The state directory.
    pub fn dir(&self) -> PathBuf {
        self.scratch("state")
    }

    pub fn socket(&self) -> PathBuf {
        self.dir().join("control.sock")
    }

    /// A path beside the state directory, which is removed with it.
    pub fn scratch(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What the box and its daemons have logged, over all starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch("log")).unwrap_or_default()).into_owned()
    }

    /// The name and process id of each running daemon.
    pub fn daemons(&self) -> Vec<(String, Pid)> {
        let id = self.process.as_ref().expect("the box is not running").id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        let named = |pid: &str| {
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
            Some((name.trim_end().to_owned(), Pid::from_raw(pid.parse().unwrap())))
        };
        children.split_whitespace().filter_map(named).filter(|&(_, pid)| !is_gone(pid)).collect()
    }

    /// The process id of a daemon such as `shippy-store`, once it runs.
    pub fn daemon(&self, name: &str) -> Pid {
        let mut found = None;
        eventually(&format!("{name} runs"), || {
            found = self.daemons().into_iter().find(|(running, _)| running == name);
            found.is_some()
        });
        found.unwrap().1
    }

    /// Sends SIGKILL to a daemon and waits until it is gone. The box then starts another.
    pub fn kill_daemon(&self, name: &str) {
        let pid = self.daemon(name);
        kill(pid, Signal::SIGKILL).unwrap();
        eventually(&format!("{name} is gone"), || is_gone(pid));
    }

    /// Sends SIGSTOP to a daemon and waits until all its threads have stopped.
    pub fn freeze(&self, daemon: Pid) {
        kill(daemon, Signal::SIGSTOP).unwrap();
        eventually("the daemon has stopped", || {
            fs::read_dir(format!("/proc/{daemon}/task")).unwrap().all(|thread| {
                let status = fs::read_to_string(thread.unwrap().path().join("status"));
                status.is_ok_and(|status| status.contains("State:\tT"))
            })
        });
    }

    /// `shippyctl` for this box, with no terminal.
    pub fn ctl_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(crate::program("shippyctl"));
        command.arg("--socket").arg(self.socket()).args(arguments).stdin(Stdio::null());
        command
    }

    /// Runs `shippyctl`, which must succeed, and returns what it printed, trimmed.
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let output = self.ctl_command(arguments).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "shippyctl {arguments:?} failed: {complaint}");
        String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
    }

    pub fn ctl_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ctl(&[&["--json"], arguments].concat())).unwrap()
    }

    /// Adds an untrusted principal, and returns a token of its.
    pub fn untrusted(&self, name: &str) -> String {
        self.ctl(&["principal", "add", name]);
        self.ctl(&["token", "new", name])
    }

    /// Adds a trusted principal, and returns a token of its.
    pub fn trusted(&self, name: &str) -> String {
        self.ctl(&["principal", "add", name, "--trusted"]);
        self.ctl(&["token", "new", name])
    }

    /// Returns when no claim is pending.
    pub fn wait(&self) {
        self.ctl(&["wait"]);
    }

    /// The rows of a command that lists claims, results or shares.
    pub fn rows(&self, arguments: &[&str]) -> Vec<Value> {
        self.ctl_json(arguments)["rows"].as_array().unwrap().clone()
    }

    /// Whether any file of the store has this text in it, compressed or not.
    pub fn holds(&self, text: &str) -> bool {
        let (mut grep, store) = (Command::new("grep"), self.dir().join("store"));
        // Otherwise grep's failure to search would pass for the text's absence.
        assert!(store.read_dir().unwrap().next().is_some());
        let is_inside = |blob: std::io::Result<fs::DirEntry>| {
            let content = File::open(blob.unwrap().path()).and_then(zstd::decode_all);
            content.is_ok_and(|content| String::from_utf8_lossy(&content).contains(text))
        };
        grep.args(["-rqF", text]).arg(&store).status().unwrap().success()
            || store.join("blobs").read_dir().unwrap().any(is_inside)
    }

    /// What `shippyctl --json status` prints.
    pub fn status(&self) -> Value {
        self.ctl_json(&["status"])
    }
}

impl Drop for TestBox {
    fn drop(&mut self) {
        self.end_with(Signal::SIGTERM);
        if std::thread::panicking() {
            eprintln!("---- the box's log ----\n{}", self.log());
        }
    }
}

/// Runs a `shippy-box` that must refuse to start, and say `words`.
#[track_caller]
pub fn assert_does_not_start(mut command: Command, words: &str) {
    command.env("PATH", "/nonexistent").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    if BufReader::new(process.stdout.take().unwrap()).lines().next().is_some() {
        process.kill().unwrap();
    }
    let output = process.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "the box started: {said}");
    assert!(said.contains(words), "{said:?} does not say {words:?}");
}

/// Whether a process has let go of all that it held. Nobody may be left to reap it.
pub fn is_gone(pid: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.map_or(true, |status| status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
}
