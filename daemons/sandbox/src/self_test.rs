//! Finding out at start-up whether this machine can confine a run, by carrying one out.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use rustix::net::{AddressFamily, SocketType};
use shippy_daemon::layout;
use shippy_unit::{Action, Blob, BlobId, Place, RecipeFields, Root, Rooted, ToolchainId};

use crate::file_tree::{MOUNT_POINTS, SYSTEM};
use crate::protocol::RunSpec;
use crate::run::Runner;

const SCRIPT: &str = "#!/bin/sh\necho passed > \"$OUT_DIR/self-test\"\n";

/// Anything that would make runs unsafe although they work. Call it before the helper confines itself.
pub fn unsafe_setting() -> Option<&'static str> {
    // Root's runs would own the machine's files, and be exempt from the limit on processes.
    if nix::unistd::geteuid().is_root() {
        return Some("the helper was started as root (give it an account of its own)");
    }
    // Another filter's refusal comes before the observer, so a fallback would be published.
    rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).is_err().then_some(
        "a run's try at the network would fail unseen (add AF_INET to RestrictAddressFamilies)",
    )
}

/// Carries out a small run. The error says what is wrong and, where that is known, what to do.
pub async fn pass(runner: &Runner) -> anyhow::Result<()> {
    let state = std::env::current_dir()?;
    if let Some(shared) = SYSTEM.iter().find(|shared| state.starts_with(shared)) {
        anyhow::bail!("runs see {shared}, and the state directory is in it (move it elsewhere)");
    }
    let spec = stage().with_context(|| format!("cannot write in {}/", layout::SANDBOX))?;
    let outcome = runner.run(&spec, std::future::pending::<()>()).await;
    let outputs = outcome.map_err(|failure| anyhow!("{}", failure.reason()))?;
    ensure!(outputs.files.len() == 1, "a trial run's output was lost");
    Ok(())
}

fn stage() -> anyhow::Result<RunSpec> {
    let stage = Path::new(layout::SANDBOX).join("self-test");
    let roots = Root::BUILD.map(|root| stage.join(root.name()));
    for folder in MOUNT_POINTS.map(PathBuf::from).iter().chain(&roots) {
        fs::create_dir_all(folder)?;
    }
    fs::create_dir_all(stage.join("target/out"))?;
    let program: Place = "target/script".parse()?;
    let mut options = fs::File::options();
    let options = options.write(true).create(true).truncate(true).mode(0o700);
    options.open(stage.join(program.to_string()))?.write_all(SCRIPT.as_bytes())?;

    let script = Blob { digest: BlobId::of_bytes(SCRIPT.as_bytes()), executable: true };
    let recipe = RecipeFields {
        toolchain: ToolchainId::of_bytes(&[]),
        action: Action::Script { program: program.clone() },
        directory: Root::Source.into(),
        source_name: None,
        workspace: Default::default(),
        variables: [("OUT_DIR".into(), Rooted(Rooted::mark(Root::Target) + "/out"))].into(),
        inputs: [(program, script)].into(),
    };
    let toolchain = stage.join(Root::Toolchain.name());
    let (variables, locations, hides_rust_src) = Default::default();
    Ok(RunSpec {
        recipe: recipe.try_into()?,
        variables,
        stage,
        toolchain,
        locations,
        hides_rust_src,
    })
}
