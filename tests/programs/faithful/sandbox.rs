//! The sandbox is not the client's machine: what it hides or refuses must reach no client as an answer.

use crate::harness::{Checkout, TestBox};

/// An untrusted principal builds, the box runs its claims, and a second principal has this copy.
fn after_the_box(test_box: &TestBox, w: &Checkout, name: &str) -> Checkout {
    w.using(test_box, &test_box.untrusted(&format!("fork-{name}"))).build();
    test_box.wait();
    w.copy().using(test_box, &test_box.untrusted(&format!("laptop-{name}")))
}

#[test]
fn a_run_that_sought_what_the_sandbox_hides_or_refuses_serves_no_client() {
    let test_box = TestBox::start();
    let questions = [
        r#"fs::read("/etc/ld.so.conf").is_ok()"#,
        r#"Path::new("/proc/meminfo").exists()"#,
        r#"["/dev", "/proc", "/sys"].map(|it| Path::new(it).is_dir())"#,
        r#"fs::read_to_string("/proc/self/mountinfo").unwrap().contains(" /sys ")"#,
        r#"fs::read_to_string("/sys/devices/system/cpu/online").ok()"#,
        r#"["/proc/1/cgroup", "/sys/devices/system/cpu/online", "/dev/tty"].map(|it| Path::new(it).exists())"#,
        r#"run(&["sh", "-c", "[ -e /proc/stat ] && echo yes; [ -w /usr/lib ] && echo yes; ulimit -n"])"#,
        r#"fs::canonicalize(env::var("RUSTC").unwrap()).unwrap().iter().map(|it| it.len()).sum::<usize>()"#,
        r#"Command::new("cat").arg("/proc/filesystems").output().unwrap().status.success()"#,
        r#"{ extern "C" { fn inotify_init1(flags: i32) -> i32; } unsafe { inotify_init1(0) >= 0 } }"#,
        r#"{ extern "C" { fn memfd_create(name: *const u8, flags: u32) -> i32; } unsafe { memfd_create(b"\0".as_ptr(), 0) >= 0 } }"#,
        r#"{ let file = format!("/var/tmp/shippy-test-{}", std::process::id()); fs::write(&file, "").and(fs::remove_file(&file)).is_ok() }"#,
        r#"fs::metadata("build.rs").unwrap().permissions().readonly()"#,
        r#"{ extern "C" { fn access(name: *const u8, mode: i32) -> i32; } unsafe { access(b"build.rs\0".as_ptr(), 2) } }"#,
    ];
    for (number, question) in questions.iter().enumerate() {
        let w = Checkout::new();
        w.script_gives(question);
        after_the_box(&test_box, &w, &number.to_string()).same();
    }
    assert!(test_box.log().contains("it was refused system call"), "{}", test_box.log());
}

#[test]
fn counting_the_processors_costs_no_hit() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(r#"(std::thread::available_parallelism().is_ok(), run(&["nproc"]).is_empty())"#);
    after_the_box(&test_box, &w, "counting").same().assert_all("box");
}

#[test]
fn a_run_that_climbs_from_its_output_folder_is_keyed_on_what_the_client_has_there() {
    let test_box = TestBox::start();
    for (name, project) in [
        ("named", r#"find(|it| it.ends_with("target")).unwrap().parent().unwrap()"#),
        ("counted", "nth(5).unwrap()"),
    ] {
        let w = Checkout::new();
        w.script_gives(&format!(
            r#"fs::read_to_string(Path::new(&out).ancestors().{project}.join("cfg.toml")).ok()"#
        ));
        let second = after_the_box(&test_box, &w, name);
        second.write("cfg.toml", "check_signatures = true");
        second.same();
    }
}

#[test]
fn a_climb_from_a_target_directory_elsewhere_is_keyed_on_what_is_there() {
    let w = Checkout::new().doing("run");
    w.script_gives(r#"Path::new(&out).ancestors().skip_while(|it| !it.ends_with("debug")).nth(2).unwrap().join("cfg.toml").exists()"#);
    w.same();
    w.write(w.scratch("apart/cfg.toml"), "");
    let apart = w.with("CARGO_TARGET_DIR", w.scratch("apart/built"));
    assert!(apart.shippy("run").stdout().contains("true"));
}

#[test]
fn a_folder_with_a_file_in_the_way_is_not_a_file() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(r#"(Path::new("conf").is_dir(), Path::new("conf/refs/heads").exists())"#);
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    second.write("conf", "elsewhere");
    w.write("conf/refs", "");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    second.same();
}

#[test]
fn a_file_that_was_only_looked_for_is_keyed_by_its_size_and_not_uploaded() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(r#"fs::metadata("production.yaml").map(|it| it.len()).ok()"#);
    w.write("production.yaml", "a-value-that-must-not-leave");
    let second = after_the_box(&test_box, &w, "looked");
    assert!(test_box.holds("production.yaml") && !test_box.holds("a-value-that-must-not-leave"));
    second.same().assert_all("box");
    second.write("production.yaml", "shorter");
    second.same();
}
