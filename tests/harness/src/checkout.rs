//! A small workspace, built by the real `shippy` and by plain cargo.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use crate::TestBox;
use crate::build::{Behaviour, Build};

/// Turns on nightly cargo's new layout. `tests/new-layout` sets it for every test.
pub const NEW_LAYOUT: &str = "CARGO_UNSTABLE_BUILD_DIR_NEW_LAYOUT";

/// One copy of a workspace, with the variables that its builds get. Copies share a local store.
#[derive(Clone)]
pub struct Checkout {
    scratch: Arc<TempDir>,
    pub root: PathBuf,
    variables: Vec<(String, OsString)>,
    /// Cargo's arguments for `same` and `hits`.
    verb: String,
    /// That of its commands, if it is not the tests' own.
    umask: Option<u32>,
}

/// Tells apart the folders and reports of one test.
fn fresh_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Checkout {
    /// A workspace whose root is the package `app`.
    #[allow(clippy::new_without_default, reason = "it makes folders")]
    pub fn new() -> Self {
        let scratch = Arc::new(tempfile::Builder::new().prefix("shippy-test-").tempdir().unwrap());
        let checkout = Self {
            root: scratch.path().join("first"),
            scratch,
            variables: Vec::new(),
            verb: "build".into(),
            umask: None,
        };
        checkout.package("app", &[], "");
        checkout
            .with("SHIPPY_DIR", checkout.scratch("store"))
            .with("SHIPPY_PRIME", "off")
            .with("XDG_CONFIG_HOME", checkout.scratch("config"))
    }

    /// A path outside every checkout.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn with(&self, name: &str, value: impl Into<OsString>) -> Self {
        let mut changed = self.clone();
        changed.variables.push((name.into(), value.into()));
        changed
    }

    pub fn with_path_first(&self, folder: &Path) -> Self {
        self.with("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))
    }

    /// Builds with a copy of the toolchain that has something in place of `rust-src`.
    pub fn with_rust_src(&self) -> Self {
        let copy = self.scratch("toolchain");
        self.write(copy.join(shippy_unit::rust_src::MARKER), "");
        self.with("COPY", &copy).sh(r#"cd "$(rustc --print sysroot)"; cp -al bin lib "$COPY" 2>/dev/null || cp -an bin lib "$COPY""#);
        self.with_path_first(&copy.join("bin"))
    }

    pub fn with_umask(&self, umask: u32) -> Self {
        Self { umask: Some(umask), ..self.clone() }
    }

    pub fn doing(&self, verb: &str) -> Self {
        Self { verb: verb.into(), ..self.clone() }
    }

    /// The same checkout, as a user of the box who has an empty local store.
    pub fn using(&self, test_box: &TestBox, token: &str) -> Self {
        let store = self.scratch(&format!("store-{}", fresh_number()));
        self.with("SHIPPY_SERVER", test_box.url())
            .with("SHIPPY_TOKEN", token)
            .with("SHIPPY_DIR", store)
    }

    /// A copy without the target directory, at a new and deeper path.
    pub fn copy(&self) -> Self {
        self.copy_to(&format!("another/place/{}", fresh_number()))
    }

    pub fn copy_to(&self, name: &str) -> Self {
        let root = self.scratch(name);
        fs::create_dir_all(&root).unwrap();
        let entries = self
            .root
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| !path.ends_with("target"));
        assert!(Command::new("cp").arg("-a").args(entries).arg(&root).status().unwrap().success());
        Self { root, ..self.clone() }
    }

    pub fn write(&self, path: impl AsRef<Path>, text: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    pub fn write_program(&self, path: impl AsRef<Path>, text: &str) -> PathBuf {
        let path = self.write(path, text);
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        path
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        let _ = fs::remove_file(self.root.join(path));
        std::os::unix::fs::symlink(target, self.root.join(path)).unwrap();
    }

    /// Writes a package's manifest. `more` follows its `[package]` keys.
    pub fn package(&self, name: &str, dependencies: &[&str], more: &str) {
        let (folder, up, workspace) =
            if name == "app" { (".", "", "[workspace]\n") } else { (name, "../", "") };
        let lines: String = dependencies
            .iter()
            .map(|it| format!("[dependencies.{it}]\npath = '{up}{it}'\n"))
            .collect();
        let head = format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'");
        self.write(format!("{folder}/Cargo.toml"), format!("{head}\n{more}\n{lines}{workspace}"));
    }

    /// Makes `app` depend on a library `dep` with this source.
    pub fn library(&self, source: &str) {
        self.package("app", &["dep"], "");
        self.package("dep", &[], "");
        self.write("dep/src/lib.rs", source);
    }

    pub fn prints(&self, expression: &str) {
        self.prints_with("", expression);
    }

    pub fn prints_with(&self, items: &str, expression: &str) {
        self.write(
            "src/main.rs",
            format!("{items}\nfn main() {{ println!(\"{{:?}}\", {expression}); }}\n"),
        );
    }

    /// Makes `app` print what the expression gives in a macro, with `package` and `run` at hand.
    pub fn macro_gives(&self, expression: &str) {
        self.package("app", &["mac"], "");
        self.package("mac", &[], "[lib]\nproc-macro = true");
        let body = format!("let text = format!(\"{{:?}}\", {{ {expression} }});");
        let function = format!(
            "#[proc_macro]\npub fn text(_: proc_macro::TokenStream) -> proc_macro::TokenStream {{\n{PACKAGE}\n{body}\n\
             proc_macro::TokenTree::from(proc_macro::Literal::string(&text)).into() }}"
        );
        self.write("mac/src/lib.rs", format!("{PRELUDE}\n{function}"));
        self.prints("mac::text!()");
    }

    /// Writes a build script in a package's folder, with `package`, `out` and `run` at hand.
    pub fn script_in(&self, folder: &str, body: &str) {
        let main = format!(
            "fn main() {{ {PACKAGE} let out = env::var(\"OUT_DIR\").unwrap();\n{body} }}\n"
        );
        self.write(format!("{folder}/build.rs"), format!("{PRELUDE}\n{main}"));
    }

    pub fn script(&self, body: &str) {
        self.script_in(".", body);
    }

    /// Makes `app` print what the expression gives in its build script.
    pub fn script_gives(&self, expression: &str) {
        self.script(&format!("println!(\"cargo:rustc-env=GOT={{:?}}\", {{ {expression} }});"));
        self.prints("env!(\"GOT\")");
    }

    pub fn clean(&self) {
        let _ = fs::remove_dir_all(self.root.join("target"));
    }

    /// A command in the checkout, free of what the cargo that runs these tests has set.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = match self.umask {
            Some(umask) => {
                let mut shell = Command::new("sh");
                shell.arg("-c").arg(format!("umask {umask:o} && exec \"$0\" \"$@\"")).arg(program);
                shell
            }
            None => Command::new(program),
        };
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            let is_inherited =
                ["CARGO", "RUSTC", "RUSTFLAGS", "SHIPPY", "NEXTEST", "OUT_DIR", "LD_", "GITHUB_"]
                    .iter()
                    .any(|it| text.starts_with(it));
            if (is_inherited || text == "CI") && text != "CARGO_HOME" && text != NEW_LAYOUT {
                command.env_remove(name);
            }
        }
        command.current_dir(&self.root).envs(self.variables.iter().cloned()).stdin(Stdio::null());
        command
    }

    /// Runs a shell script, in which `commit` commits all that the checkout has.
    #[track_caller]
    pub fn sh(&self, script: &str) {
        let commit = "commit() { git add . && git -c user.name=test -c user.email=test@invalid commit -qm next; }";
        let done =
            self.command("sh").arg("-ec").arg(format!("{commit}\n{script}")).output().unwrap();
        assert!(done.status.success(), "{done:?}");
    }

    /// The same checkout, with commands starting in one of its folders.
    pub fn within(&self, folder: &str) -> Self {
        Self { root: self.root.join(folder), ..self.clone() }
    }

    pub fn cargo(&self, arguments: &str) -> Output {
        self.command("cargo").args(arguments.split_whitespace()).output().unwrap()
    }

    /// Runs shippy, with or without success.
    pub fn attempt(&self, arguments: &str) -> Build {
        self.attempt_by(self.command(crate::program("shippy")), arguments)
    }

    /// `command` ends in shippy's path.
    pub fn attempt_by(&self, mut command: Command, arguments: &str) -> Build {
        let report = self.scratch(&format!("report-{}.json", fresh_number()));
        let output = command
            .args(arguments.split_whitespace())
            .env("SHIPPY_REPORT", &report)
            .output()
            .unwrap();
        Build::new(output, &report)
    }

    pub fn shippy(&self, arguments: &str) -> Build {
        let build = self.attempt(arguments);
        assert!(build.output.status.success(), "{}", build.stderr());
        build
    }

    /// What one of shippy's own verbs prints with `--json`, with or without success.
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        let answer = self.attempt(&format!("{arguments} --json"));
        serde_json::from_str(&answer.stdout()).unwrap_or_else(|_| panic!("{}", answer.stderr()))
    }

    /// Builds from an empty target directory.
    pub fn build(&self) -> Build {
        self.clean();
        self.shippy(&self.verb)
    }

    /// What the built `app` prints.
    pub fn app_prints(&self) -> String {
        String::from_utf8(self.command(self.root.join("target/debug/app")).output().unwrap().stdout)
            .unwrap()
    }

    pub fn behaviour(&self, output: &Output) -> Behaviour {
        Behaviour::new(
            output,
            (self.verb == "build" && output.status.success()).then(|| self.app_prints()),
        )
    }

    fn compare(&self, succeeds: bool) -> Build {
        self.clean();
        let expected = self.cargo(&self.verb);
        assert_eq!(
            expected.status.success(),
            succeeds,
            "the case is wrong: {}",
            String::from_utf8_lossy(&expected.stderr)
        );
        let expected = self.behaviour(&expected);
        self.clean();
        let build = self.attempt(&self.verb);
        assert_eq!(
            self.behaviour(&build.output),
            expected,
            "shippy (left) differs from cargo: {}",
            build.stderr()
        );
        build
    }

    /// From an empty target directory, shippy does what plain cargo does.
    pub fn same(&self) -> Build {
        self.compare(true)
    }

    pub fn fails_alike(&self) -> Build {
        self.compare(false)
    }

    /// The same, and nothing runs.
    pub fn hits(&self) {
        self.same().assert_all("local");
    }

    /// The next build finds nothing to do.
    pub fn settles(&self) {
        let again = self.shippy(&self.verb);
        assert!(
            again.units.is_empty() && !again.stderr().contains("Compiling"),
            "{}",
            again.stderr()
        );
    }
}

const PRELUDE: &str = r#"#![allow(unused)]
use std::{env, fs, path::*, process::Command};
fn run(line: &[&str]) -> String {
    let done = Command::new(line[0]).args(&line[1..]).output().unwrap();
    assert!(done.status.success(), "{done:?}");
    String::from_utf8(done.stdout).unwrap().trim().into()
}"#;
const PACKAGE: &str = r#"let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR").unwrap());"#;

/// A script's body that makes `value.c` into a static library.
pub const BUILD_C: &str = r#"
    run(&["cc", "-g", "-fPIC", "-c", package.join("value.c").to_str().unwrap(), "-o", &format!("{out}/value.o")]);
    run(&["ar", "crsD", &format!("{out}/libvalue.a"), &format!("{out}/value.o")]);
    println!("cargo:rustc-link-search=native={out}");
    println!("cargo:rustc-link-lib=static=value");
    println!("cargo:rerun-if-changed=value.c");"#;

impl Checkout {
    /// Makes `app` print what `int value(void)` in this C source returns.
    pub fn calls_c(&self, source: &str) {
        self.script(BUILD_C);
        self.write("value.c", source);
        self.prints_with("extern \"C\" { fn value() -> i32; }", "unsafe { value() }");
    }
}

impl Checkout {
    /// Makes a git repository outside the checkout that holds one library, and returns its URL.
    pub fn git_package(&self, name: &str, source: &str) -> String {
        let outside = Self { root: self.scratch("repositories"), ..self.clone() };
        outside.package(name, &[], "");
        outside.write(format!("{name}/src/lib.rs"), source);
        let commit = "git init -q && git add . && git -c user.name=test -c user.email=test@invalid commit -qm first";
        let folder = outside.root.join(name);
        assert!(
            self.command("sh")
                .args(["-c", commit])
                .current_dir(&folder)
                .output()
                .unwrap()
                .status
                .success()
        );
        format!("file://{}", folder.display())
    }
}
