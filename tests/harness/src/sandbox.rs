//! Starts `shippy-sandbox` alone, and plays the store to it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::unistd::Pid;
use shippy_ipc::sandbox::{Job, Reply, Request};
use shippy_unit::{
    Action, Blob, BlobId, Driver, Place, RecipeFields, Record, Root, Rooted, ToolchainId,
};
use shippy_wire::blocking::Channel;
use shippy_wire::{Address, document};
use tempfile::TempDir;

/// The helper's uid when root runs the tests. No account need have it.
const HELPER_UID: u32 = 61_234;
/// Only a broken helper takes this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The output folder of a script, as a place and as a run sees it.
const OUT_DIR: &str = "target/out";
pub const OUT: &str = "/shippy-run/target/out";

static PROBE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["-", "--edition=2024", "-Cstrip=symbols", "-o"]).arg(folder.path().join("probe"));
    let mut rustc = rustc.stdin(Stdio::piped()).spawn().unwrap();
    rustc.stdin.take().unwrap().write_all(include_bytes!("../probe.rs")).unwrap();
    assert!(rustc.wait().unwrap().success());
    fs::read(folder.path().join("probe")).unwrap()
});

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// How to start the helper.
pub struct Launch<'a> {
    pub config: &'a str,
    pub store_uid: u32,
    pub uid: Option<u32>,
}

impl Default for Launch<'_> {
    fn default() -> Self {
        let store_uid = nix::unistd::geteuid().as_raw();
        Self { config: "", store_uid, uid: is_root().then_some(HELPER_UID) }
    }
}

impl Launch<'_> {
    /// Under root, the helper can reach neither its state directory nor its program from `/`.
    pub fn start(self) -> Helper {
        let parent = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
        let parent = parent.unwrap();
        let state = parent.path().join("state");
        for folder in ["sandbox", "stage", &format!("toolchains/{}", no_toolchain())] {
            make_folder(&state, Path::new(folder));
        }
        std::os::unix::fs::chown(state.join("sandbox"), self.uid, self.uid).unwrap();
        write(&state, "config.toml", self.config.as_bytes(), 0o644);

        // A shell, because only the started process knows what `LISTEN_PID` must be.
        let script = r#"LISTEN_PID=$$ exec /proc/self/fd/4 "$@" 3<&0 4<&1 </dev/null >/dev/null"#;
        let folder = File::open(&state).unwrap();
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", script, "sh", "--foreground", "--config=config.toml"])
            .arg(format!("--uid=store={}", self.store_uid))
            .envs([("LISTEN_FDS", "1"), ("LISTEN_FDNAMES", "sandbox"), ("SHIPPY_TOKEN", "secret")])
            .current_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))
            .stdin(Address::from(parent.path().join("socket")).listen().unwrap())
            .stdout(File::open(crate::program("shippy-sandbox")).unwrap())
            .stderr(File::create(parent.path().join("log")).unwrap());
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        Helper { process: command.spawn().unwrap(), state, parent, stages: AtomicUsize::new(0) }
    }
}

pub struct Helper {
    pub process: Child,
    pub state: PathBuf,
    parent: TempDir,
    stages: AtomicUsize,
}

impl Helper {
    pub fn start() -> Self {
        Launch::default().start()
    }

    pub fn with(config: &str) -> Self {
        Launch { config, ..Launch::default() }.start()
    }

    pub fn connect(&self) -> Channel {
        let channel = Channel::connect(self.parent.path().join("socket")).unwrap();
        channel.set_timeout(Some(TIMEOUT)).unwrap();
        channel
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.parent.path().join("log")).unwrap_or_default()
    }

    /// Its slots, and what it lacks.
    pub fn status(&self) -> (usize, String) {
        match self.connect().call(&Request::Status {}, &[]).unwrap().0 {
            Reply::Status { slots, lacks } => (slots, lacks.join("\n")),
            other => panic!("{other:?}"),
        }
    }

    /// A run of `probe.rs` with these acts.
    pub fn script(&self, acts: &[impl AsRef<str>]) -> Run<'_> {
        let program: Place = "target/probe".parse().unwrap();
        let mut run = self.stage(no_toolchain(), Action::Script { program: program.clone() });
        write(&run.stage, "target/probe", &PROBE, 0o755);
        run.recipe
            .inputs
            .insert(program, Blob { digest: BlobId::of_bytes(&PROBE), executable: true });
        let acts = acts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join("\n");
        run.recipe.variables.insert("CARGO_PKG_DESCRIPTION".into(), Rooted(acts));
        run.recipe.variables.insert("OUT_DIR".into(), Rooted("<~target~>/out".into()));
        run
    }

    /// A compilation into the same folder that scripts use.
    pub fn compilation(&self, toolchain: ToolchainId, arguments: &str) -> Run<'_> {
        let common = "--edition=2024 --emit=dep-info,link --out-dir <~target~>/out";
        let arguments = arguments.split(' ').chain(common.split(' '));
        let arguments = arguments.map(|argument| Rooted(argument.into())).collect();
        self.stage(toolchain, Action::Compile { driver: Driver::Rustc, arguments })
    }

    /// A compilation of the crate `own`, whose compiler is `probe.rs` with these acts.
    pub fn compiler(&self, acts: &[impl AsRef<str>]) -> Run<'_> {
        let toolchain = self.state.join(format!("toolchains/{}", no_toolchain()));
        write(&toolchain, "bin/probe", &PROBE, 0o755);
        let acts = acts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join("\n");
        let rustc = format!("#!/bin/sh\nexec /shippy-run/toolchain/bin/probe '{acts}'\n");
        write(&toolchain, "bin/rustc", rustc.as_bytes(), 0o755);
        self.compilation(no_toolchain(), "--crate-name own lib.rs")
    }

    pub fn install_rustc(&self) -> ToolchainId {
        let sysroot = shippy_toolchain::Sysroot::on_path().unwrap();
        let installed = shippy_toolchain::install(&self.state.join("toolchains"), &sysroot);
        installed.unwrap().id.parse().unwrap()
    }

    fn stage(&self, toolchain: ToolchainId, action: Action) -> Run<'_> {
        let name = self.stages.fetch_add(1, Ordering::Relaxed).to_string();
        for folder in ["source", "registry", "git", OUT_DIR] {
            make_folder(&self.state.join("stage"), &Path::new(&name).join(folder));
        }
        let recipe = RecipeFields {
            toolchain,
            action,
            directory: Root::Source.into(),
            source_name: None,
            workspace: Default::default(),
            variables: BTreeMap::new(),
            inputs: BTreeMap::new(),
        };
        Run { helper: self, stage: self.state.join("stage").join(name), recipe }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub fn processes(&self, wanted: Depth) -> Vec<Pid> {
        let parent_of = |pid: &Pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
            parent.trim().parse().ok().map(Pid::from_raw)
        };
        let is_wanted = |pid: &Pid| {
            let depth =
                std::iter::successors(Some(*pid), parent_of).position(|up| up == self.pid());
            depth.is_some_and(|depth| depth.min(Depth::Run as usize) == wanted as usize)
        };
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| name.to_str()?.parse().ok().map(Pid::from_raw));
        pids.filter(is_wanted).collect()
    }
}

/// How far below the helper a process is.
#[derive(Clone, Copy)]
pub enum Depth {
    Spawner = 1,
    FirstProcess,
    Run,
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        // Shown only for a test that fails.
        eprint!("{}", self.log());
    }
}

/// A staged run.
pub struct Run<'a> {
    helper: &'a Helper,
    pub stage: PathBuf,
    pub recipe: RecipeFields,
}

impl Run<'_> {
    /// Stages a file that anyone could write, were it not for the sandbox.
    pub fn input(self, place: &str, content: impl AsRef<[u8]>) -> Self {
        write(&self.stage, place, content.as_ref(), 0o666);
        self
    }

    pub fn link(self, place: &str, text: impl AsRef<Path>) -> Self {
        std::os::unix::fs::symlink(text, self.stage.join(place)).unwrap();
        self
    }

    pub fn begin(&self) -> Channel {
        let job = Job {
            recipe: self.recipe.clone().try_into().unwrap(),
            variables: BTreeMap::new(),
            locations: Default::default(),
            hides_rust_src: false,
            stage: self.stage.file_name().unwrap().to_str().unwrap().parse().unwrap(),
        };
        let channel = self.helper.connect();
        channel.send(&Request::Run {}, &[document::seal(&job).unwrap().as_fd()]).unwrap();
        channel
    }

    #[track_caller]
    pub fn finishes(&self) -> Made {
        Made::receive(&self.begin())
    }

    pub fn reply(&self) -> Reply {
        self.begin().recv().unwrap().expect("the helper answers").0
    }

    /// The reason.
    #[track_caller]
    pub fn fails(&self) -> String {
        match self.reply() {
            Reply::Failed { reason } => reason,
            other => panic!("expected a failure, got {other:?}"),
        }
    }

    /// What the probe printed before its act `fail`. That is the only way to hear from a run that
    /// did something which keeps it from being recorded.
    #[track_caller]
    pub fn complains(&self) -> Vec<String> {
        let reason = self.fails();
        let (_, quoted) = reason.split_once('"').unwrap_or_else(|| panic!("{reason}"));
        quoted.trim_end_matches('"').split_terminator("\\n").map(str::to_owned).collect()
    }
}

/// What a finished run gave the store.
pub struct Made {
    pub record: Record,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Made {
    #[track_caller]
    pub fn receive(channel: &Channel) -> Self {
        let (reply, documents) = channel.recv().unwrap().expect("the helper answers");
        assert!(matches!(reply, Reply::Finished {}), "{reply:?}");
        let record: Record = document::read(&documents[0], usize::MAX).unwrap();
        let mut descriptors: Vec<OwnedFd> = Vec::new();
        while let Some((reply, more)) = channel.recv().unwrap() {
            assert!(matches!(reply, Reply::Files {}), "{reply:?}");
            descriptors.extend(more);
        }
        assert_eq!(descriptors.len(), record.result.files.len());
        let mut files = BTreeMap::new();
        for ((path, blob), descriptor) in record.result.files.iter().zip(descriptors) {
            let mut content = Vec::new();
            io::copy(&mut File::from(descriptor), &mut content).unwrap();
            assert_eq!(BlobId::of_bytes(&content), blob.digest, "{path}");
            files.insert(path.to_string(), content);
        }
        Self { record, files }
    }
}

/// Names a toolchain without a compiler, which is all that a script needs.
fn no_toolchain() -> ToolchainId {
    ToolchainId::of_bytes(b"")
}

/// Open to all, whatever the umask, so that only the sandbox can keep a run out.
fn make_folder(top: &Path, path: &Path) {
    fs::create_dir_all(top.join(path)).unwrap();
    for folder in path.ancestors() {
        fs::set_permissions(top.join(folder), Permissions::from_mode(0o777)).unwrap();
    }
}

/// Through a child process: a program cannot start while another test's fork has it open to write.
pub fn write(top: &Path, path: &str, content: &[u8], mode: u32) {
    make_folder(top, Path::new(path).parent().unwrap());
    let mut tee = Command::new("tee");
    let mut tee =
        tee.arg(top.join(path)).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    tee.stdin.take().unwrap().write_all(content).unwrap();
    assert!(tee.wait().unwrap().success());
    fs::set_permissions(top.join(path), Permissions::from_mode(mode)).unwrap();
}
