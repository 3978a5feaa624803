//! Cargo's two queries about the compiler, which come before any unit can start.
//!
//! Cargo remembers the answers in each target directory. This remembers them for new ones.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use shippy_unit::Digest;

use super::Toolchain;
use crate::{cargo::Call, local::Store, logging::OrLog, session::Session};

/// Whether the answer depends only on the arguments, the variables and the toolchain.
fn is_cacheable(arguments: &[&str]) -> bool {
    let leads_elsewhere = |it: &&str| {
        it.contains("native")
            || ["@", "-Z", "--target", "--sysroot"].iter().any(|start| it.starts_with(start))
    };
    arguments == ["-vV"]
        || arguments.starts_with(&["-", "--crate-name", "___", "--print=file-names"])
            && !arguments.iter().any(leads_elsewhere)
}

/// What the compiler prints on standard output, if it succeeds and prints nothing else.
pub fn answer(call: &Call, session: &Session) -> Option<String> {
    let arguments: Vec<_> =
        call.command[1..].iter().map(|it| it.to_str()).collect::<Option<_>>()?;
    is_cacheable(&arguments).then_some(())?;
    let store = Store::open(&session.store).or_log("cannot use a remembered answer")?;
    let Toolchain { rustc, root, .. } = Toolchain::of(&call.command[0], call, &store.memo)
        .or_log("cannot use a remembered answer")?;
    let libraries = root?.join("lib").read_dir().or_log("cannot list the toolchain")?;
    let libraries = libraries.flatten().map(|entry| entry.path());
    let stamp = |path: PathBuf| {
        let stamp =
            path.metadata().ok().map(|it| (it.dev(), it.ino(), it.ctime(), it.ctime_nsec()));
        (path.into_os_string(), stamp)
    };
    let files = Vec::from_iter(libraries.chain([rustc.clone()]).map(stamp));
    let variables = call.environment.iter().filter(|(name, _)| {
        [&b"RUST"[..], b"LD_"].iter().any(|start| name.as_encoded_bytes().starts_with(start))
    });
    let variables = Vec::from_iter(variables);
    let name = Digest::of_value("question 1", &(&arguments, files, &variables));
    store.answer(name).or_else(|| {
        let mut compiler = std::process::Command::new(rustc);
        compiler.args(arguments).env_clear().envs(variables);
        let output = compiler.output().or_log("cannot query the compiler")?;
        (output.status.success() && output.stderr.is_empty()).then_some(())?;
        String::from_utf8(output.stdout).ok().inspect(|answer| store.put_answer(name, answer))
    })
}
