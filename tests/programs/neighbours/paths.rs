//! A path that anything uses leads to the real file.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Checkout, TestBox};

/// Makes `app` depend on a library `far` in a folder beside the checkout, with `table` as its table's name.
fn with_a_neighbour(w: &Checkout, table: &str, source: &str) -> PathBuf {
    let folder = w.scratch("far");
    w.write(
        folder.join("Cargo.toml"),
        "[package]\nname = 'far'\nversion = '0.1.0'\nedition = '2021'",
    );
    w.write(folder.join("src/lib.rs"), source);
    w.package("app", &[], &format!("[{table}]\nfar.path = {folder:?}"));
    folder
}

/// The same with a git dependency, in a cargo home of its own.
fn with_a_git_dependency(source: &str) -> Checkout {
    let w = Checkout::new();
    let w = w.with("CARGO_HOME", w.scratch("cargo"));
    w.package("app", &[], &format!("[dependencies]\nfar.git = '{}'", w.git_package("far", source)));
    w
}

fn shell(w: &Checkout, line: &str) -> String {
    let done = w.command("sh").args(["-c", line]).output().unwrap();
    assert!(done.status.success(), "{done:?}");
    String::from_utf8(done.stdout).unwrap()
}

const WANTS_COPY: &str = "pub fn wants_copy<T: Copy>(_: T) {}\n";

#[test]
fn an_error_quotes_a_dependency_wherever_the_target_directory_is() {
    let (beside, from_git) = (Checkout::new(), with_a_git_dependency(WANTS_COPY));
    with_a_neighbour(&beside, "dependencies", WANTS_COPY);
    for w in [beside, from_git] {
        let w = w.with("CARGO_TARGET_DIR", w.scratch("built")).doing("check -q");
        let errors = |output: std::process::Output| String::from_utf8(output.stderr).unwrap();
        w.prints("far::wants_copy(String::new())");
        let expected = errors(w.with("CARGO_TARGET_DIR", w.scratch("plain")).cargo("check -q"));
        assert!(expected.contains("pub fn wants_copy"), "{expected}");
        // The second time it is an edit.
        for _ in 0..2 {
            assert_eq!(errors(w.attempt("check -q").output), expected);
        }
    }
}

#[test]
fn a_build_dependency_finds_its_data_through_the_file_macro() {
    let read =
        r#"std::fs::read_to_string(std::path::Path::new(HERE).with_file_name("rows")).unwrap()"#;
    for here in ["const HERE: &str = file!();", "mod inner; const HERE: &str = here!();"] {
        let w = Checkout::new();
        let here = here.replace("mod inner;", "#[macro_use] mod inner;");
        let source = format!("{here} pub fn rows() -> String {{ {read} }}");
        let folder = with_a_neighbour(&w, "build-dependencies", &source);
        w.write(folder.join("src/rows"), "three");
        w.write(folder.join("src/inner.rs"), "macro_rules! here { () => { file!() } }");
        w.script_gives(r#"{ env::set_current_dir("/").unwrap(); far::rows() }"#);
        w.same().assert_reason("far", "library", "only at that path");
    }
}

#[test]
fn a_test_outside_the_workspaces_folder_knows_its_real_path() {
    let w = Checkout::new().doing("test -p far --lib -- --nocapture");
    with_a_neighbour(
        &w,
        "dependencies",
        r#"#[test] fn it() { println!("{}:{}", file!(), line!()); }"#,
    );
    w.prints("1");
    w.same();
}

#[test]
fn generated_code_knows_its_real_path() {
    let w = Checkout::new();
    w.script(r#"fs::write(format!("{out}/made.rs"), concat!("file", "!()")).unwrap();"#);
    w.prints(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"))"#);
    w.same();
    w.copy().same();
}

#[test]
fn a_dependency_that_only_logs_or_tests_with_its_path_is_shared() {
    let padding = "\n".repeat(300);
    let w = with_a_git_dependency(&format!(
        "pub fn place() -> (&'static str, u32) {{ (file!(), line!()) }}{padding}// file!()\n"
    ));
    let tested =
        with_a_git_dependency("pub fn place() {} #[test] fn t() { assert!(file!() != \"\"); }");
    for w in [w, tested] {
        w.prints("size_of_val(&far::place())");
        w.build();
        w.copy().with("CARGO_HOME", w.scratch("other cargo")).build().assert_all("local");
    }
}

#[test]
fn c_code_finds_a_file_through_its_own_name() {
    const SOURCE: &str =
        "#include <unistd.h>\nint value(void) { return chdir(\"/\") + access(__FILE__, R_OK); }";
    let own = Checkout::new();
    own.calls_c(SOURCE);
    let far = Checkout::new();
    let call = r#"extern "C" { fn value() -> i32; } pub fn get() -> i32 { unsafe { value() } }"#;
    let folder = with_a_neighbour(&far, "dependencies", call);
    far.write(folder.join("value.c"), SOURCE);
    far.write(folder.join("build.rs"), fs::read(own.root.join("build.rs")).unwrap());
    far.prints("far::get()");
    for w in [own, far] {
        w.same();
        assert_eq!(w.app_prints(), "0\n");
    }
}

#[test]
fn a_coverage_map_names_the_real_files() {
    let w = Checkout::new()
        .with("RUSTFLAGS", "-Cinstrument-coverage")
        .with("CARGO_PROFILE_DEV_DEBUG", "0");
    w.prints("1");
    for w in [w.clone(), w.copy()] {
        let map = || shell(&w, "readelf -x __llvm_covmap target/debug/app");
        assert!(w.cargo("build").status.success());
        let expected = map();
        w.build();
        assert!(expected.contains("0x") && map() == expected);
    }
}

#[test]
fn a_backtrace_finds_unpacked_debug_info_from_any_folder() {
    let w = Checkout::new();
    w.package("app", &[], "[profile.dev]\nsplit-debuginfo = 'unpacked'");
    w.prints_with(
        "#[inline(always)] fn inner() -> String { std::backtrace::Backtrace::force_capture().to_string() }",
        r#"(std::env::set_current_dir("/").unwrap(), inner().contains("app::inner"))"#,
    );
    for w in [w.clone(), w.copy()] {
        w.same();
        assert_eq!(w.app_prints(), "((), true)\n");
    }
}

#[test]
fn a_program_finds_the_shared_standard_library_by_its_rpath() {
    let w = Checkout::new().with("RUSTFLAGS", "-Cprefer-dynamic -Crpath");
    w.prints("1");
    for w in [w.clone(), w.copy()] {
        w.build();
        assert_eq!(shell(&w, "$(find target/debug/deps -name 'app-*' ! -name '*.*')"), "1\n");
    }
}

#[test]
fn the_users_remapping_gives_cargos_bytes_and_hits_elsewhere() {
    let (test_box, w) =
        (TestBox::start(), with_a_git_dependency("pub fn get(at: usize) -> u8 { [1][at] }"));
    w.script(r#"fs::write(format!("{out}/made.rs"), "fn made() -> usize { 0 }").unwrap();"#);
    w.prints_with(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#, "far::get(made())");
    let remapping = |w: Checkout, home: &str| {
        let home = w.scratch(home);
        let flags = format!(
            "--remap-path-prefix={}=/src --remap-path-prefix {}/=/cargo",
            w.root.display(),
            home.display()
        );
        w.with("RUSTFLAGS", flags).with("CARGO_HOME", home).with("CARGO_INCREMENTAL", "0")
    };
    let (first, second) = (remapping(w.clone(), "cargo"), remapping(w.copy(), "other/cargo"));
    let stranger = second.using(&test_box, &test_box.untrusted("laptop"));
    let first = first
        .with("SHIPPY_SERVER", test_box.url())
        .with("SHIPPY_TOKEN", test_box.untrusted("fork"));
    for (w, outcome) in [(first, "ran"), (second, "local"), (stranger, "box")] {
        let program = || shell(&w, "sha256sum target/debug/app");
        w.clean();
        assert!(w.cargo("build").status.success());
        let expected = program();
        w.build().assert_all(outcome);
        assert_eq!(program(), expected);
        test_box.wait();
    }
}

#[test]
fn what_the_users_remapping_leaves_real_stays_real() {
    let w = with_a_git_dependency("pub fn place() -> (&'static str, u32) { (file!(), line!()) }");
    let w = w.with("RUSTFLAGS", "--remap-path-prefix=/no/such/folder=/src");
    w.prints("far::place()");
    w.same();
    w.copy().with("CARGO_HOME", w.scratch("other cargo")).same();
}

#[test]
fn a_script_that_keeps_the_users_flags_gets_this_builds() {
    let w = Checkout::new();
    w.script_gives(r#"env::var("CARGO_ENCODED_RUSTFLAGS")"#);
    for folder in ["one", "two"] {
        w.with("RUSTFLAGS", format!("--remap-path-prefix=/{folder}=/src")).same();
    }
}

#[test]
fn a_checkout_that_is_named_through_a_link_hits_elsewhere() {
    let w = Checkout::new();
    w.script_gives("package.join(\"Cargo.toml\").exists()");
    for (w, name, outcome) in [(w.clone(), "one", "ran"), (w.copy(), "two", "local")] {
        std::os::unix::fs::symlink(&w.root, w.scratch(name)).unwrap();
        let verb = format!("run -q --manifest-path {}/Cargo.toml", w.scratch(name).display());
        w.doing(&verb).same().assert_all(outcome);
    }
}

#[test]
fn links_lead_only_to_what_the_build_used_and_make_no_loop() {
    let w = with_a_git_dependency("pub const N: u8 = 1;");
    let used = fs::read_to_string(w.root.join("Cargo.toml")).unwrap();
    w.package(
        "app",
        &[],
        &format!("[dependencies]\nunrelated.git = '{}'", w.git_package("unrelated", "")),
    );
    w.prints("1");
    assert!(w.cargo("fetch").status.success());
    w.write("Cargo.toml", used);
    // An earlier release linked the whole of each root.
    fs::create_dir_all(w.root.join("target/shippy")).unwrap();
    w.link("target/shippy/git", w.scratch("cargo/git/checkouts"));
    w.shippy("build");
    let found = shell(&w, "find -L target -name lib.rs");
    assert!(found.contains("/far-") && !found.contains("unrelated"), "{found}");
    assert_eq!(shell(&w, "find -L target -name .git"), "");

    // As for compile-fail tests, a project in the target directory depends on the checkout.
    let w = Checkout::new();
    w.write("src/lib.rs", "");
    w.write(".env", "private");
    let mut inner = w.clone();
    inner.root = w.root.join("target/tests/project");
    inner.write(
        "Cargo.toml",
        "[package]\nname = 'inner'\n[dependencies]\napp.path = '../../..'\n[workspace]",
    );
    inner.write("src/lib.rs", "");
    inner.shippy("build");
    let found = shell(&w, "find -L target -path '*/shippy/*' -type f");
    assert_eq!(found, "target/tests/project/target/shippy/app-0.1.0/src/lib.rs\n");
}

#[test]
fn a_file_knows_its_real_path_however_it_is_reached() {
    const HERE: &str = "pub const HERE: &str = file!();";
    let included = Checkout::new();
    included.write("parts/one.rs", HERE);
    included
        .prints_with(r#"include!(concat!(env!("CARGO_MANIFEST_DIR"), "/parts/one.rs"));"#, "HERE");
    included.same();
    for path in
        ["test/mod.rs", "../shared/one.rs", "../../beside.rs", "part.rs.in", "../../beside.in"]
    {
        let w = Checkout::new();
        let folder =
            with_a_neighbour(&w, "dependencies", &format!("#[path = {path:?}] pub mod part;"));
        w.write(folder.join("src").join(path), HERE);
        w.prints("far::part::HERE");
        w.same();
    }
}

/// `far` holds what this expression gives in a macro, and has the `more` source too.
fn with_a_neighbours_macro(w: &Checkout, expression: &str, more: &str) -> PathBuf {
    w.macro_gives(expression);
    fs::rename(w.root.join("mac"), w.scratch("mac")).unwrap();
    let folder = with_a_neighbour(
        w,
        "dependencies",
        &format!("pub const TEXT: &str = mac::text!(); {more}"),
    );
    let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
    w.write(folder.join("Cargo.toml"), manifest + "\n[dependencies]\nmac.path = '../mac'");
    w.prints("far::TEXT");
    folder
}

#[test]
fn a_macro_in_a_dependency_finds_a_file_beside_its_span() {
    let read = r#"fs::read_to_string(Path::new(&proc_macro::Span::call_site().file()).with_file_name("rows"))"#;
    for end in ["unwrap()", "ok()"] {
        let w = Checkout::new();
        w.write(
            with_a_neighbours_macro(&w, &format!("{read}.{end}"), "").join("src/rows"),
            "three",
        );
        w.same();
    }
}

#[test]
fn a_macro_in_a_dependency_that_asks_for_its_spans_file_gets_the_real_name() {
    let w = Checkout::new();
    let relative =
        "Path::new(&proc_macro::Span::call_site().file()).strip_prefix(&package).is_ok()";
    with_a_neighbours_macro(&w, relative, "");
    w.same();
    w.with("CARGO_PROFILE_DEV_STRIP", "true").same();

    let generating = Checkout::new();
    generating.macro_gives(relative);
    generating.script(r#"fs::write(format!("{out}/made.rs"), "mac::text!()").unwrap();"#);
    generating.prints(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"))"#);
    generating.same();
}

#[test]
fn a_stripped_macro_does_not_bind_a_dependency_that_logs_its_location() {
    let w = Checkout::new().with("CARGO_PROFILE_DEV_STRIP", "true");
    with_a_neighbours_macro(&w, "1", "pub static PLACE: (&str, u32) = (file!(), line!());");
    assert_eq!(w.same().unit("far", "library").reason, "it was not in the cache");
}

#[test]
fn the_second_run_of_a_crate_with_real_paths_has_them_too() {
    let w = Checkout::new();
    let stamp = "Path::new(&proc_macro::Span::call_site().file()).exists().then(std::time::SystemTime::now)";
    with_a_neighbours_macro(&w, stamp, "");
    w.build().assert_reason("far", "library", "a second run differed");
}

#[test]
fn a_compilation_that_starts_again_with_real_paths_warns_once() {
    let w = Checkout::new();
    let folder =
        with_a_neighbour(&w, "dependencies", "pub const TEXT: &str = \"a\\\n\n b\"; pub mod part;");
    w.write(folder.join("src/part.rs"), "pub const HERE: &str = file!();");
    w.prints("far::part::HERE");
    assert!(w.same().stderr().contains("generated 1 warning\n"));
}

#[test]
fn looking_for_a_use_of_the_path_gives_a_macro_no_second_effect() {
    let w = Checkout::new();
    let log = w.write(w.scratch("log"), "");
    let append =
        format!(r#"fs::write({log:?}, fs::read_to_string({log:?}).unwrap() + "x").is_ok()"#);
    with_a_neighbours_macro(&w, &append, "#[test] fn it() { file!(); }");
    w.build();
    assert_eq!(fs::read_to_string(log).unwrap(), "x");
}

#[test]
fn a_package_within_another_of_one_repository_leaves_both_linked() {
    let w = Checkout::new();
    let w = w.with("CARGO_HOME", w.scratch("cargo"));
    w.write(
        w.scratch("repositories/far/inner/Cargo.toml"),
        "[package]\nname = 'inner'\nedition = '2021'",
    );
    w.write(w.scratch("repositories/far/inner/src/lib.rs"), "");
    let url = w.git_package("far", "");
    w.package("app", &[], &format!("[dependencies]\nfar.git = '{url}'\ninner.git = '{url}'"));
    w.prints("1");
    w.build();
    assert_eq!(shell(&w, "find -L target/shippy/git -name lib.rs").lines().count(), 2);
}

#[test]
fn without_remapping_a_toolchain_with_its_source_binds_a_result() {
    let w = Checkout::new();
    let (real, copy) = (shell(&w, "rustc --print sysroot"), w.scratch("toolchain"));
    let copy = copy.display();
    let commands = [
        format!("cd {} && mkdir -p {copy}/bin {copy}/lib/rustlib/src", real.trim()),
        format!("cp bin/rustc bin/cargo {copy}/bin && cp lib/*.so* {copy}/lib"),
        format!("cp -r --parents lib/rustlib/*-linux-gnu/lib {copy}"),
    ];
    shell(&w, &commands.join(" && "));
    w.write("src/lib.rs", "");
    let flags = format!("--remap-path-prefix={}=/src", w.root.display());
    let w = w.with_path_first(&w.scratch("toolchain/bin")).with("RUSTFLAGS", flags);
    w.build().assert_reason("app", "library", "path of the toolchain folder");
}
