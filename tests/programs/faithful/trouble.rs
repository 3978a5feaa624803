//! Passing trouble must not stay in the cache, even if the script goes on and succeeds.

use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, eventually, is_root};

const RUN: &str = "build-script-run";

/// A shell command that ends by starting shippy.
fn build_after(w: &Checkout, before: &[&str], commands: &str) -> crate::harness::build::Build {
    w.clean();
    let line = format!("{commands} && exec \"$0\" \"$@\"");
    let mut command = w.command("env");
    command.args(before).args(["sh", "-c", &line, SHIPPY]);
    let build = w.attempt_by(command, "build");
    assert!(build.output.status.success(), "{}", build.stderr());
    build
}

/// The text of a script's output with this name, once it has any.
fn written(w: &Checkout, name: &str) -> Option<String> {
    let finding = ["target", "-name", name, "-exec", "cat", "{}", "+"];
    let text = w.command("find").args(finding).output().unwrap().stdout;
    String::from_utf8(text).ok().filter(|text| !text.is_empty())
}

fn start(w: &Checkout, program: &str) -> Child {
    w.command(program).arg("build").stderr(Stdio::null()).spawn().unwrap()
}

#[test]
fn a_probe_that_met_a_full_disk_is_not_kept() {
    if !is_root() {
        return;
    }
    let w = Checkout::new();
    w.write("probe.c", "int main(void) { return 0; }");
    w.script_gives(
        r#"Command::new("cc").args(["-c", "probe.c", "-o", &format!("{out}/probe.o")])
            .env("TMPDIR", package.with_file_name("small")).output().unwrap().status.success()"#,
    );
    let fill = "mkdir -p ../small && mount -t tmpfs -o size=4k small ../small && head -c 4096 /dev/zero > ../small/junk";
    build_after(&w, &["unshare", "--mount"], fill).assert_reason("app", RUN, "was full");
    w.same();
}

#[test]
fn a_probe_that_was_killed_is_not_kept() {
    let w = Checkout::new();
    w.script_gives(r#"Command::new("sh").args(["-c", "echo $$ > $OUT_DIR/id; exec sleep 4"]).status().unwrap().success()"#);
    let mut build = start(&w, SHIPPY);
    eventually("the probe has started", || written(&w, "id").is_some());
    kill(Pid::from_raw(written(&w, "id").unwrap().trim().parse().unwrap()), Signal::SIGKILL)
        .unwrap();
    assert!(build.wait().unwrap().success());
    assert!(w.shippy("explain").stdout().contains("ended by signal 9"));
}

#[test]
fn a_probe_that_caught_its_signal_and_failed_is_not_kept() {
    let w = Checkout::new();
    w.write("configure", "trap 'exit 1' TERM; echo $$ > $OUT_DIR/id; sleep 2 & wait");
    w.script_gives(
        r#"{ let passed = Command::new("sh").arg("configure").status().unwrap().success();
        fs::remove_file(format!("{out}/id")).unwrap(); std::thread::sleep(std::time::Duration::from_millis(2100 * !passed as u64)); passed }"#,
    );
    let mut build = start(&w, SHIPPY);
    eventually("the probe has started", || written(&w, "id").is_some());
    kill(Pid::from_raw(written(&w, "id").unwrap().trim().parse().unwrap()), Signal::SIGTERM)
        .unwrap();
    assert!(build.wait().unwrap().success());
    assert_eq!(w.app_prints(), "\"false\"\n");
    w.same();
}

#[test]
fn a_script_that_ran_short_of_descriptors_or_memory_is_not_kept() {
    for (limit, expression, why) in [
        (
            "-n 300",
            r#"(0..400).map(|_| fs::File::open("build.rs")).collect::<Result<Vec<_>, _>>().is_ok()"#,
            "Too many open files",
        ),
        ("-n 100", "1", "a low limit on descriptors"),
        (
            "-v 16000000",
            "Vec::<u8>::new().try_reserve(17 << 30).is_ok()",
            "more memory than it may have",
        ),
    ] {
        let w = Checkout::new();
        w.script_gives(expression);
        build_after(&w, &[], &format!("ulimit {limit}")).assert_reason("app", RUN, why);
        w.same();
    }
}

#[test]
fn a_script_that_outlived_a_killed_build_spoils_no_result() {
    for program in [SHIPPY, "cargo"] {
        let w = Checkout::new();
        let release = w.scratch("release");
        w.script(&format!(
            r#"fs::write(format!("{{out}}/started"), "yes").unwrap();
            for _ in 0..2400 {{ if Path::new({release:?}).exists() {{ break; }} std::thread::sleep(std::time::Duration::from_millis(50)); }}"#
        ));
        w.prints("1");
        let mut killed = start(&w, program);
        eventually("the script has started", || written(&w, "started").is_some());
        killed.kill().and_then(|()| killed.wait()).unwrap();
        // With an empty output folder, the next run is a clean one and no edit.
        let removed = w.command("find").args(["target", "-name", "started", "-delete"]).status();
        assert!(removed.unwrap().success());
        w.script("");
        let build = w.shippy("build");
        w.write(&release, "");
        build.assert_reason("app", RUN, "an earlier build was still writing");
    }
}
