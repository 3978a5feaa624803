//! What a build script and its children read and write.

use std::{fs, net::TcpListener};

use crate::harness::{Checkout, eventually};

#[test]
fn a_static_library_changes() {
    let w = Checkout::new();
    for value in [1, 2] {
        w.calls_c(&format!("int value(void) {{ return {value}; }}"));
        w.same();
    }
    w.copy().hits();
}

#[test]
fn a_header_outside_the_checkout_changes() {
    let w = Checkout::new();
    let header = w.scratch("system/value.h");
    w.calls_c(&format!("#include {header:?}\nint value(void) {{ return VALUE; }}"));
    for value in [1, 2] {
        w.write(&header, format!("#define VALUE {value}\n"));
        w.same().assert_reason("app", "build-script-run", "outside the checkout");
    }
    w.hits();
}

#[test]
fn a_header_appears_earlier_on_the_search_path() {
    let w = Checkout::new().with("CPATH", "early:late");
    w.calls_c("#include <value.h>\nint value(void) { return VALUE; }");
    for (folder, value) in [("late", 1), ("early", 2)] {
        w.write(format!("{folder}/value.h"), format!("#define VALUE {value}\n"));
        w.same();
    }
    w.with("CPATH", "late").same();
}

#[test]
fn a_script_exports_paths_to_a_dependent() {
    let w = Checkout::new();
    w.package("app", &["sys"], "");
    w.package("sys", &[], "links = 'sys'");
    w.write("sys/src/lib.rs", "");
    w.script_gives(
        r#"fs::read_to_string(Path::new(&env::var("DEP_SYS_INCLUDE").unwrap()).join("sys.h"))"#,
    );
    for value in [41, 42] {
        w.script_in("sys", &format!(r#"fs::write(format!("{{out}}/sys.h"), "{value}").unwrap(); println!("cargo:include={{out}}");"#));
        w.same();
    }
    let second = w.copy();
    w.clean();
    second.hits();
}

#[test]
fn a_script_names_no_inputs() {
    let w = Checkout::new();
    w.script_gives(r#"fs::read_to_string("data.txt")"#);
    for text in ["one", "two"] {
        w.write("data.txt", text);
        w.same();
    }
    w.hits();
}

#[test]
fn a_script_or_its_child_reads_a_variable_that_it_does_not_name() {
    for expression in [
        r#"env::var("RELEASE_NAME")"#,
        r#"run(&["sh", "-c", "echo ${RELEASE_NAME:-none}"])"#,
        r#"run(&["./name.sh"])"#,
        r#"run(&["printenv", "RELEASE_NAME"])"#,
        r#"run(&["awk", "BEGIN { print ENVIRON[\"RELEASE_NAME\"] }"])"#,
    ] {
        let w = Checkout::new();
        w.write_program("name.sh", "#!/usr/bin/env bash\necho \"$RELEASE_NAME\"\n");
        w.script_gives(expression);
        for name in ["one", "two"] {
            w.with("RELEASE_NAME", name).same();
        }
        w.with("RELEASE_NAME", "one").hits();
    }
}

#[test]
fn a_script_walks_the_environment_for_what_it_names_or_for_c_flags() {
    let w = Checkout::new();
    w.script_gives(
        r#"println!("cargo:rerun-if-env-changed=NAMED");
        env::vars_os().filter(|(name, _)| name == "TARGET_CFLAGS" || name == "NAMED").collect::<Vec<_>>()"#,
    );
    w.same();
    w.with("TARGET_CFLAGS", "-DFAST").same();
    w.with("NAMED", "1").same();
    w.hits();
}

#[test]
fn a_script_asks_a_tool_that_was_upgraded_or_shadowed() {
    let w = Checkout::new();
    w.script_gives(r#"run(&["libfoo-config"])"#);
    for version in ["1.0", "2.0"] {
        w.write_program(w.scratch("bin/libfoo-config"), &format!("#!/bin/sh\necho {version}\n"));
        w.with_path_first(&w.scratch("bin")).same();
    }
    let both = w.with(
        "PATH",
        format!(
            "{}:{}:{}",
            w.scratch("new").display(),
            w.scratch("bin").display(),
            std::env::var("PATH").unwrap()
        ),
    );
    both.hits();
    w.write_program(w.scratch("new/libfoo-config"), "#!/bin/sh\necho 3.0\n");
    both.same();
}

#[test]
fn a_tools_interpreter_changes() {
    let w = Checkout::new();
    w.write_program("tool", &format!("#!{}\n", w.scratch("interpreter").display()));
    w.script_gives(r#"run(&["./tool"])"#);
    for program in ["/bin/echo", "/bin/true"] {
        // `cp`, so that no thread of this process has the program open for writing.
        assert!(
            w.command("cp").arg(program).arg(w.scratch("interpreter")).status().unwrap().success()
        );
        w.same();
    }
}

#[test]
fn a_script_writes_outside_its_out_dir() {
    for write in [
        r#"fs::write(format!("{out}/../beside.rs"), "7").unwrap();"#,
        r#"fs::write(format!("{out}/a"), "7").unwrap(); fs::rename(format!("{out}/a"), format!("{out}/../beside.rs")).unwrap();"#,
        r#"run(&["sh", "-c", &format!("cd {out} && ln -s .. up && echo 7 > up/beside.rs && rm up")]);"#,
    ] {
        let w = Checkout::new();
        w.script(write);
        w.prints(r#"include!(concat!(env!("OUT_DIR"), "/../beside.rs"))"#);
        w.same().assert_reason("app", "build-script-run", "outside its outputs");
        w.same();
    }
}

#[test]
fn a_scripts_temporary_files_do_not_count_unless_its_result_names_them() {
    let w = Checkout::new();
    fs::create_dir(w.scratch("tmp")).unwrap();
    let w = w.with("TMPDIR", w.scratch("tmp"));
    let write = r#"let file = env::temp_dir().join(std::process::id().to_string()); fs::write(&file, "7").unwrap();"#;
    w.script_gives(&format!("{write} (fs::read(&file), fs::remove_file(&file))"));
    w.same();
    w.hits();
    w.script_gives(write);
    w.same();
    w.hits();
    w.script_gives(&format!("{write} file"));
    w.build().assert_reason("app", "build-script-run", "behind");
}

#[test]
fn a_scripts_folders_and_modes_come_back_and_its_old_files_stay_as_under_cargo() {
    let w = Checkout::new();
    w.script(
        r#"let name = fs::read_to_string("name").unwrap();
        run(&["sh", "-c", &format!("cd {out} && mkdir -p a/empty && echo : > a/{name} && chmod +x a/{name}")]);"#,
    );
    let list = r#"format!("cd {} && find . -printf '%p %y %m\n' | sort", env!("OUT_DIR"))"#;
    w.prints(&format!(r#"String::from_utf8(std::process::Command::new("sh").arg("-c").arg({list}).output().unwrap().stdout)"#));
    w.write("name", "one");
    w.same();
    w.hits();
    let plain = w.copy();
    assert!(plain.cargo("build").status.success());
    for name in ["two", "one"] {
        w.write("name", name);
        plain.write("name", name);
        assert_eq!(w.shippy("run").output.stdout, plain.cargo("run").stdout);
    }
}

#[test]
fn a_script_that_leaves_a_link_is_not_stored() {
    let w = Checkout::new();
    w.script(
        r#"std::os::unix::fs::symlink(package.join("data"), format!("{out}/data")).unwrap();"#,
    );
    w.write("data", "text");
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/data"))"#);
    w.same().assert_reason("app", "build-script-run", "not a regular file");
    w.same();
}

#[test]
fn a_script_that_uses_the_network_is_not_stored() {
    let (w, server) = (Checkout::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    w.script_gives(&format!(
        r#"std::net::TcpStream::connect("{}").is_ok()"#,
        server.local_addr().unwrap()
    ));
    w.same().assert_reason("app", "build-script-run", "network");
    drop(server);
    w.same();
}

#[test]
fn a_process_that_a_script_leaves_behind_goes_on_working() {
    let w = Checkout::new();
    let (go, done) = (w.scratch("go"), w.scratch("done"));
    let wait = format!(
        "for _ in $(seq 1200); do [ -e {go:?} ] && break; sleep 0.1; done; cat Cargo.toml > {done:?}"
    );
    w.script_gives(&format!("run(&[\"sh\", \"-c\", {:?}])", format!("({wait}) >/dev/null 2>&1 &")));
    w.build().assert_reason("app", "build-script-run", "left a process");
    w.write(go, "");
    eventually("it has read and written", || {
        fs::read_to_string(&done).is_ok_and(|text| text.contains("[package]"))
    });
}

#[test]
fn a_script_probes_the_compiler_through_the_wrapper() {
    let w = Checkout::new();
    w.write("good.rs", "pub fn f() {}");
    w.write("bad.rs", "pub fn f() { missing() }");
    w.script_gives(
        r#"let rustc = env::var("RUSTC").unwrap();
        let wrapper = env::var("RUSTC_WRAPPER").ok().filter(|it| !it.is_empty());
        ["good.rs", "bad.rs"].map(|file| {
            let mut probe = Command::new(wrapper.as_ref().unwrap_or(&rustc));
            probe.args(wrapper.as_ref().map(|_| &rustc));
            probe.args(["--crate-type=lib", "--emit=metadata", "--out-dir", &out, file]);
            probe.output().unwrap().status.success()
        })"#,
    );
    w.same();
    w.hits();
    // Here the script has no launcher, and so does see the wrapper.
    w.write("shippy.toml", "[packages.app]\ncache = false\n");
    w.same().assert_all("bypassed");
}

#[test]
fn a_script_that_fails_or_warns_reads_as_under_cargo() {
    let w = Checkout::new().with("RUST_BACKTRACE", "0");
    w.prints("1");
    w.script(r#"println!("cargo:warning=see {out}");"#);
    w.same();
    w.copy().hits();
    w.script(r#"print!("no line end"); eprintln!("why"); std::process::exit(3);"#);
    w.fails_alike();
}

#[test]
fn a_tools_shared_library_changes_or_is_shadowed() {
    let w = Checkout::new();
    let compile = |source: &str, arguments: &str| {
        w.write(w.scratch("tool.c"), source);
        assert!(
            w.command("sh")
                .args(["-c", &format!("cc tool.c {arguments}")])
                .current_dir(w.scratch(""))
                .status()
                .unwrap()
                .success()
        );
    };
    let library = |folder: &str, value: u8| {
        fs::create_dir_all(w.scratch(folder)).unwrap();
        compile(
            &format!("int value(void) {{ return {value}; }}"),
            &format!("-shared -fPIC -o {folder}/libvalue.so"),
        );
    };
    library("old", 1);
    compile(
        "#include <stdio.h>\nint value(void); int main(void) { printf(\"%d\", value()); }",
        "-Lold -lvalue -o tool",
    );
    w.script_gives(&format!("run(&[{:?}])", w.scratch("tool")));
    let w = w.with(
        "LD_LIBRARY_PATH",
        format!("{}:{}", w.scratch("new").display(), w.scratch("old").display()),
    );
    for (folder, value) in [("old", 1), ("old", 2), ("new", 3)] {
        library(folder, value);
        w.same();
    }
    w.hits();
}

#[test]
fn a_script_finds_a_file_through_the_users_working_directory() {
    let w = Checkout::new();
    w.script_gives(r#"fs::read_to_string(Path::new(&env::var("PWD").unwrap()).join("data"))"#);
    for name in ["one", "two"] {
        w.write(format!("{name}/data"), name);
        w.with("PWD", w.root.join(name)).same();
    }
}

#[test]
fn a_library_appears_in_a_folder_that_cargo_puts_on_the_loaders_path() {
    let w = Checkout::new();
    w.package("app", &[], "[build-dependencies]\ndep = { path = 'dep' }");
    w.package("dep", &[], "");
    w.write("dep/src/lib.rs", "");
    w.script_in(
        "dep",
        r#"println!("cargo:rustc-link-search=native={out}");
        if Path::new("wanted").exists() {
            run(&["cc", "-shared", "-xc", "/dev/null", "-o", &format!("{out}/libplug.so")]);
        }"#,
    );
    w.script_gives(
        r#"extern "C" { fn dlopen(name: *const u8, flags: i32) -> usize; }
        unsafe { dlopen(b"libplug.so\0".as_ptr(), 2) != 0 }"#,
    );
    w.same();
    w.write("dep/wanted", "");
    w.same();
    assert_eq!(w.app_prints(), "\"true\"\n");
}

#[test]
fn a_script_that_asks_for_the_kernels_limits_is_stored() {
    let w = Checkout::new();
    w.script_gives(r#"run(&["getconf", "NGROUPS_MAX"]).is_empty()"#);
    w.same();
    w.copy().hits();
}

#[test]
fn the_folder_that_the_user_came_from_is_no_input_of_a_shell() {
    // Without SHELL, bash looks the user up.
    let w = Checkout::new().with("SHELL", "/bin/sh");
    w.script_gives(r#"run(&["bash", "-c", "echo same"])"#);
    let came_from =
        |name: &str| w.write(w.scratch(name).join("file"), "").parent().unwrap().to_owned();
    let build = w.with("OLDPWD", came_from("one")).same();
    assert_eq!(build.unit("app", "build-script-run").reason, "it was not in the cache");
    w.copy().with("OLDPWD", came_from("two")).hits();
}
