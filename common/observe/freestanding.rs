//! For build scripts: compiles one `no_std` file that the crate then carries as bytes. `cargo install`
//! installs programs only, so a library or a helper has to travel inside one.

use std::{env, path::Path, process::Command};

/// Compiles `source` to `OUT_DIR/output`.
pub fn compile(source: &str, crate_type: &str, output: &str, flags: &[&str]) {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([source, "--edition=2024", "--crate-type", crate_type, "-Dwarnings"]);
    rustc.args(["-Cpanic=abort", "-Copt-level=s", "-Clto", "-Cstrip=symbols"]).args(flags);
    rustc.arg("--target").arg(variable("TARGET"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join(output)).status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {source}");
    let folder = Path::new(source).parent().expect("the source has a folder of its own");
    println!("cargo::rerun-if-changed={}", folder.display());
}
