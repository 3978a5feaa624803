//! One confined compilation, which gives way to every build.

use std::ffi::OsStr;
use std::os::unix::{ffi::OsStrExt, process::CommandExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use shippy_confine::{Files, Filter, Use, basics};
use shippy_inputs::BuildContext;
use shippy_record::{ArgumentFile, compiler};
use shippy_unit::rustc::Arguments;
use shippy_unit::{Read, Readings, Root, Value};

use crate::local::{PrimeJob, Store};
use crate::{logging::OrLog, process};

#[path = "../../diversion/agreed.rs"]
mod agreed;

const DIVERSION: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/diversion.so"));
/// How soon the compiler stops once a build has begun to compile.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct ConfinedCompilation<'a> {
    pub job: &'a PrimeJob,
    pub here: BuildContext<'a>,
    pub readings: &'a Readings,
    /// The one folder in which the compiler can write.
    pub scratch: &'a Path,
}

impl ConfinedCompilation<'_> {
    /// Returns the folder with the incremental state.
    pub fn run(&self, store: &Store, is_wanted: impl Fn() -> bool) -> Result<PathBuf> {
        ensure!(is_wanted(), "it has been compiled or cleaned away");
        let [state, outputs] = ["state", "outputs"].map(|name| self.scratch.join(name));
        [&state, &outputs].into_iter().try_for_each(fs::create_dir_all)?;
        let (library, _) = process::memory_file(DIVERSION)?;
        let mut command = self.command(&state, &outputs)?;
        let _arguments = ArgumentFile::if_needed(&mut command, self.job.driver)?;
        // Landlock hides this process's descriptors from the compiler, so it inherits the library.
        command.stdin(library).env("LD_PRELOAD", "/proc/self/fd/0");
        let (files, (tell, started)) = (self.files(), mpsc::channel());
        let starter = thread::spawn(move || {
            files.restrict()?;
            // With capabilities, root could read any process's variables, Landlock or not.
            shippy_confine::drop_capabilities()?;
            Filter::without_sockets()?.apply()?;
            process::kill_with_this_thread(&mut command);
            let mut compiler = command.process_group(0).spawn()?;
            tell.send(Pid::from_child(&compiler))?;
            anyhow::Ok(compiler.wait()?)
        });
        if let Ok(group) = started.recv() {
            let mut last = Signal::CONT;
            while started.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let signal = match is_wanted() {
                    true if store.is_busy() => Signal::STOP,
                    true => Signal::CONT,
                    false => Signal::KILL,
                };
                if std::mem::replace(&mut last, signal) != signal {
                    kill_process_group(group, signal).or_log("cannot signal the priming compiler");
                }
            }
        }
        // rustc completes its state before it links, and uses none that is incomplete.
        starter.join().map_err(|_| anyhow!("the compiler's thread failed"))??;
        Ok(state)
    }

    /// Cargo's command with another folder for the state and no linker. rustc reuses state despite both.
    fn command(&self, state: &Path, outputs: &Path) -> Result<Command> {
        let given = Arguments::parse(&self.job.arguments)?;
        let mut command = compiler(&self.job.rustc, self.job.driver);
        command.args(given.without(|item| item.setting("-C", "incremental").is_some()));
        command.arg(format!("-Cincremental={}", state.to_str().context("not UTF-8")?));
        command.arg("-Clinker=false").current_dir(&self.job.directory);
        command.env_clear().envs(self.here.environment).env("TMPDIR", outputs);
        let (from, stem) = (given.only("--out-dir")?, given.stem()?);
        let diverted =
            [(agreed::FROM, from.as_ref()), (agreed::TO, outputs), (agreed::STEM, stem.as_ref())];
        command.envs(diverted.map(|(name, value)| (OsStr::from_bytes(name.to_bytes()), value)));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }

    /// Of the build's files and the user's, the compiler can open only those that the unit is keyed on.
    fn files(&self) -> Files {
        let layout = self.here.layout;
        let read = self.readings.0.iter().filter_map(|reading| match reading {
            (Read::Path(place), Value::File(_)) => layout.path(place),
            _ => None,
        });
        Files::default()
            .allow(Use::List, ["/"])
            .allow(Use::Execute, read)
            .allow(Use::Execute, basics::SYSTEM_FOLDERS.into_iter().chain(["/nix/store"]))
            .allow(Use::Execute, layout.real(Root::Toolchain))
            .allow(Use::Open, ["/proc", "/sys", "/etc/ld.so.cache", "/dev/urandom"])
            .allow(Use::Device, ["/dev/null"])
            .allow(Use::Work, [self.scratch])
    }
}
