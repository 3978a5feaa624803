//! Variables that are read without `getenv`, or that look harmless; and calls that nobody listed.

use crate::harness::{Checkout, TestBox};

const RUN: &str = "build-script-run";
const SECRET: &str = "a-value-that-must-not-leave";

#[test]
fn a_variable_named_like_the_loaders_counts() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(r#"env::var("LD_SCRIPT_PATH")"#);
    w.using(&test_box, &test_box.untrusted("fork")).same();
    test_box.wait();
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    second.with("LD_SCRIPT_PATH", "/boards/one").same();
}

#[test]
fn a_preloaded_library_counts() {
    let w = Checkout::new();
    let (source, library) =
        (w.write(w.scratch("own.c"), "int getpagesize(void) { return 7; }"), w.scratch("own.so"));
    assert!(
        w.command("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    w.script_gives(r#"{ extern "C" { fn getpagesize() -> i32; } unsafe { getpagesize() } }"#);
    w.same();
    w.with("LD_PRELOAD", library).same();
    w.hits();
}

#[test]
fn the_locale_counts_for_a_tool_and_not_for_a_compiler() {
    let w = Checkout::new();
    w.write("title", "Größe");
    w.script_gives(r#"run(&["wc", "-m", "title"])"#);
    let other = Checkout::new();
    other.calls_c("int value(void) { return 1; }");
    for locale in ["C.UTF-8", "C"] {
        w.with("LC_ALL", locale).same();
        w.with("LC_ALL", "").with("LC_CTYPE", locale).same();
    }
    other.with("LC_ALL", "C.UTF-8").same();
    other.with("LC_ALL", "C").hits();
}

#[test]
fn a_terminals_variable_counts_for_a_tool() {
    let w = Checkout::new();
    ["a", "b"].iter().for_each(|name| _ = w.write(format!("data/{name}"), ""));
    w.script_gives(r#"run(&["ls", "-C", "data"])"#);
    w.with("COLUMNS", "80").same();
    w.with("COLUMNS", "1").same();
}

#[test]
fn a_variable_that_is_picked_from_the_whole_environment_by_its_name_counts() {
    let picked =
        r#"env::vars().collect::<std::collections::HashMap<_, _>>().get("board_name").cloned()"#;
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(picked);
    w.same();
    let chosen = w.with("board_name", "one");
    chosen.same();
    chosen.copy().with("JOB_NUMBER", "2").hits();
    chosen.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    chosen.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
    w.copy().using(&test_box, &test_box.untrusted("other")).same();
}

#[test]
fn a_macro_that_walks_the_environment_is_keyed_on_all_of_it() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.macro_gives(r#"env::vars().filter(|it| it.1.len() == 77).count()"#);
    w.same();
    w.copy().hits();
    w.using(&test_box, &test_box.trusted("main")).same();
    let other = w.with("ANYTHING", "x".repeat(77));
    other.same();
    test_box.wait();
    other.copy().using(&test_box, &test_box.untrusted("laptop")).same();
}

#[test]
fn a_macro_that_finds_path_by_walking_the_environment_is_keyed_on_it() {
    let w = Checkout::new();
    w.macro_gives(r#"env::vars().any(|it| it.0 == "PATH" && it.1.contains("/special"))"#);
    w.same();
    w.with("PATH", std::env::var("PATH").unwrap() + ":/special").same();
}

#[test]
fn a_variable_that_matches_a_scripts_text_by_chance_is_not_sent() {
    let (test_box, mut w) = (TestBox::start(), Checkout::new());
    w.script_gives(
        r#"(run(&["true"]), env::vars().filter(|it| it.0.starts_with("CARGO_FEATURE_")).count())"#,
    );
    for name in ["conn_str", "ANT_HOME", "ACTIONS_URL", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"] {
        w = w.with(name, SECRET);
    }
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    assert!(!test_box.holds(SECRET));
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

#[test]
fn a_costly_scripts_claim_holds_no_secret_and_no_guessed_variable() {
    // The pause makes the second run costly, so that a claim would go without one.
    let pause = "std::thread::sleep(std::time::Duration::from_millis(3100))";
    for (expression, name) in [
        (r#"env::vars().find(|it| it.0.to_lowercase() == "maps_api_key")"#, "MAPS_API_KEY"),
        (r#"run(&["sh", "-c", "env | grep ^DEPLOY_ || true"])"#, "DEPLOY_PASSWORD"),
        (r#"(env::var("CARGO_PKG_NAME"), env::vars().any(|it| it.0.is_empty()))"#, "APP_DB_URL"),
    ] {
        let (test_box, w) = (TestBox::start(), Checkout::new());
        w.script_gives(&format!("({pause}, {expression})"));
        let fork = w.using(&test_box, &test_box.untrusted("fork"));
        fork.build();
        test_box.wait();
        fork.with(name, SECRET).same();
        test_box.wait();
        assert!(!test_box.holds(SECRET), "{name}");
    }
}

#[test]
fn a_secret_in_the_outputs_does_not_hide_that_others_would_be_there_too() {
    let w = Checkout::new().with("MYAPP_PASSWORD", SECRET);
    w.script_gives(r#"run(&["sh", "-c", "env | grep -i ^myapp | sort"])"#);
    w.same();
    w.with("MYAPP_HOST", "near").same();
}

#[test]
fn a_secret_that_is_in_the_outputs_by_chance_costs_no_hit() {
    let (test_box, w) = (TestBox::start(), Checkout::new().with("DB_PASSWORD", "postgres"));
    w.script_gives(r#"run(&["sh", "-c", "echo backend=postgres"])"#);
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

#[test]
fn a_guessed_secret_that_was_empty_counts_once_it_is_not() {
    let w = Checkout::new();
    w.script_gives(
        r#"env::vars().any(|it| it.0.to_lowercase() == "maps_api_key" && !it.1.is_empty())"#,
    );
    w.with("MAPS_API_KEY", "").same();
    w.with("MAPS_API_KEY", SECRET).same();
}

#[test]
fn a_name_that_optimised_code_compares_in_pieces_counts() {
    for name in ["MAPS_API_URL", "MAPSURL"] {
        let w = Checkout::new().with("CARGO_PROFILE_DEV_BUILD_OVERRIDE_OPT_LEVEL", "3");
        w.script_gives(&format!("env::vars().find(|it| it.0 == {name:?})"));
        w.same();
        w.with(name, "near").same();
    }
}

#[test]
fn a_variable_that_a_script_picks_by_its_value_or_in_small_letters_counts() {
    for (test, name, value) in [
        (r#"it.0.starts_with("SETTING_") && it.1 == "strict""#, "SETTING_LEVEL", "strict"),
        (
            r#"["ALPHA_", "BRAVO_", "DELTA_"].iter().any(|p| it.0.starts_with(p)) && it.1 == "strict""#,
            "BRAVO_LEVEL",
            "strict",
        ),
        (r#"it.0.starts_with("QT_") && it.1 == "strict""#, "QT_LEVEL", "strict"),
        (r#"it.0.ends_with("_SWITCH") && it.1 == "true""#, "FAST_SWITCH", "true"),
        (r#"it.0.to_lowercase().starts_with(&"someweb_"[4..])"#, "WEB_PORT", "80"),
        (r#"it.0.ends_with("_mirror")"#, "zlib_mirror", "near"),
        (r#"it.0.to_lowercase().ends_with("_level")"#, "NOISE_LEVEL", "3"),
        (r#"it.1 == "enabled""#, "WHATEVER", "enabled"),
    ] {
        let w = Checkout::new();
        println!("{test}");
        w.script_gives(&format!("env::vars().filter(|it| {test}).count()"));
        w.same();
        w.with(name, value).same();
    }
}

#[test]
fn variables_that_are_picked_by_a_part_of_their_names_are_not_served_stale() {
    let name = "BOARD_MODE_URL";
    for test in [r#"starts_with("BOARD_")"#, r#"ends_with("_URL")"#, r#"contains("MODE")"#] {
        let w = Checkout::new();
        w.script_gives(&format!(
            r#"env::vars().filter(|it| it.0.{test} && it.1.len() == 1).count()"#
        ));
        w.same();
        w.with(name, "1").same();
    }
    let w = Checkout::new();
    w.write("gen.sh", "env | grep -c ^BOARD_ || true");
    w.script_gives(r#"run(&["sh", "gen.sh"])"#);
    w.same();
    w.with(name, "1").same();
}

#[test]
fn a_name_that_is_put_together_or_that_a_tool_reads_unasked_counts() {
    for (expression, name, value) in [
        (
            r#"env::vars().any(|it| it.0 == format!("{}_STATIC", "zlib".to_uppercase()))"#,
            "ZLIB_STATIC",
            "1",
        ),
        (r#"env::vars().any(|it| it.0.to_lowercase().starts_with("board_"))"#, "BOARD_KIND", "1"),
        (
            r#"env::vars().any(|it| it.0 == "LANG" && it.1.starts_with("de"))"#,
            "LANG",
            "de_DE.UTF-8",
        ),
        (r#"env::vars().any(|it| it.0 == "CI" && it.1 == "true")"#, "CI", "true"),
        (r#"env::vars().any(|it| it.0.eq_ignore_ascii_case("flavour"))"#, "FLAVOUR", "1"),
        (r#"env::var("RUSTDOC")"#, "RUSTDOC", "/opt/rustdoc"),
        (r#"run(&["make", "-s"])"#, "MAKEFLAGS", "MODE=fast"),
    ] {
        let w = Checkout::new().with("LANG", "C.UTF-8").with("CI", "false");
        w.write("Makefile", "MODE = slow\nall:\n\techo $(MODE)\n");
        w.script_gives(expression);
        w.same();
        w.with(name, value).same();
    }
}

#[test]
fn a_variable_that_a_crate_only_mentions_is_neither_keyed_nor_sent() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.macro_gives(r#"run(&["echo", "built"])"#);
    w.prints(r#"(mac::text!(), std::env::var("STRIPE_SK").is_ok())"#);
    w.with("STRIPE_SK", SECRET).using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    assert!(!test_box.holds(SECRET));
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

#[test]
fn a_script_that_walks_the_environment_for_its_features_hits_everywhere() {
    let w = Checkout::new();
    w.script_gives(r#"env::vars().filter(|it| it.0.starts_with("CARGO_FEATURE_")).count()"#);
    w.same();
    w.copy().with("JOB_NUMBER", "2").hits();
}

#[test]
fn no_other_principal_gets_a_variable_that_the_key_does_not_cover() {
    let all = r#"env::vars().map(|(name, value)| format!("{name}={value}\n")).collect::<String>()"#;
    let test_box = TestBox::start();
    let (main, laptop) = (test_box.trusted("main"), test_box.untrusted("laptop"));
    let logs = format!(r#"{{ eprint!("{{}}", {all}); 1 }}"#);
    let writes = format!(r#"fs::write(format!("{{out}}/all"), {all}).is_ok()"#);
    for (give, expression) in [
        (Checkout::script_gives as fn(&Checkout, &str), &logs),
        (Checkout::script_gives, &writes),
        (Checkout::macro_gives, &logs),
    ] {
        let w = Checkout::new();
        give(&w, expression);
        w.with("DEPLOY_TOKEN", SECRET)
            .with("plain", SECRET)
            .with("RUSTDOC", format!("/{SECRET}/rustdoc"))
            .using(&test_box, &main)
            .build();
        test_box.wait();
        let second = w.using(&test_box, &laptop);
        assert!(!second.build().stderr().contains(SECRET));
        assert_eq!(
            second.command("grep").args(["-rq", SECRET, "target"]).status().unwrap().code(),
            Some(1)
        );
    }
}

#[test]
fn a_file_that_is_reached_by_an_unusual_call_is_not_served_stale() {
    // `open_tree`, `inotify_add_watch`, `name_to_handle_at`, `listxattrat` and `file_getattr`.
    let (watch, handle) = if cfg!(target_arch = "x86_64") { (254, 303) } else { (27, 264) };
    for call in [
        "428, here, name, 0_i64".to_owned(),
        format!("{watch}, inotify_init1(0) as i64, name, 1_i64"),
        format!("{handle}, here, name, room.as_mut_ptr(), room[200..].as_mut_ptr(), 0_i64"),
        "465, here, name, 0_i64, room.as_mut_ptr(), 0_i64".to_owned(),
        "468, here, name, room.as_mut_ptr(), 24_i64, 0_i64".to_owned(),
    ] {
        let w = Checkout::new();
        w.script_gives(&format!(
            r#"unsafe {{ extern "C" {{ fn syscall(number: i64, ...) -> i64; fn inotify_init1(flags: i32) -> i32; }}
            let (here, name, mut room) = (-100_i64, b"optional\0".as_ptr(), [128_u32; 256]);
            syscall({call}) < 0 && std::io::Error::last_os_error().kind() == std::io::ErrorKind::NotFound }}"#
        ));
        let first = w.same();
        w.write("optional", "");
        assert_eq!(w.same().unit("app", RUN).outcome, "ran", "{call}: {:?}", first.units);
    }
}

#[test]
fn copying_the_environment_for_a_compiler_makes_no_variable_count() {
    let start =
        r#"Command::new("cc").arg("--version").env("LC_ALL", "C").output().unwrap().status"#;
    let w = Checkout::new();
    w.script_gives(&format!(r#"({start}, "FLAVOUR_OF_IT")"#));
    w.same();
    w.with("FLAVOUR_OF_IT", "sour").hits();

    // The same call of the standard library, made by the script itself.
    w.script_gives(&format!(r#"({start}, env::vars_os().find(|it| it.0 == "FLAVOUR_OF_IT"))"#));
    w.same();
    w.with("FLAVOUR_OF_IT", "sour").same();
}

/// Fails if the value is on the box, or reaches another principal's store or target directory.
fn assert_stays_home(w: &Checkout, name: &str, value: &str, may_reach_box: bool) {
    let test_box = TestBox::start();
    w.with(name, value).using(&test_box, &test_box.trusted("main")).build();
    test_box.wait();
    assert!(may_reach_box || !test_box.holds(SECRET));
    let other = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    other.with("SHIPPY_DIR", other.root.join("store")).build();
    assert_eq!(other.command("grep").args(["-rq", SECRET, "."]).status().unwrap().code(), Some(1));
}

fn shell_script_in(w: &Checkout, folder: &str, text: &str) {
    w.write(format!("{folder}/generate.sh"), text);
    w.script_in(folder, r#"run(&["sh", "generate.sh"]);"#);
}

#[test]
fn a_plan_leads_nobody_to_what_is_built_on_a_run_without_its_second() {
    let w = Checkout::new();
    w.library(r#"pub static TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/out"));"#);
    w.prints("dep::TEXT");
    shell_script_in(&w, "dep", r#"sleep 3.2; env | grep ^MYAPP_ > "$OUT_DIR/out"; true"#);
    assert_stays_home(&w, "MYAPP_URL", SECRET, true);
}

#[test]
fn a_secret_stays_home_when_it_is_quoted_or_used_as_a_path_or_in_a_probe() {
    let probe = r#""$RUSTC" --crate-name p --crate-type lib --emit=llvm-ir --out-dir "$OUT_DIR" -"#;
    let quoted = format!("-----BEGIN-----\n{SECRET}\n-----END-----");
    for (script, value) in [
        (r#"sleep 3.2; env -0 | grep -z ^MYAPP_ | tr '\n' / >&2"#.into(), &*quoted),
        (
            r#"for it in $(env | grep ^MYAPP_ | cut -d= -f2); do test -f "$it"; done; true"#.into(),
            SECRET,
        ),
        (
            r#"for it in $(env | grep ^MYAPP_ | cut -d= -f2); do test -f "/etc/$it"; done; true"#
                .into(),
            SECRET,
        ),
        (
            format!(
                r#"echo "pub static S: &str = \"$(env | grep ^MYAPP_DB | grep -v DECOY)\";" | {probe}"#
            ),
            SECRET,
        ),
    ] {
        let w = Checkout::new();
        w.prints("1");
        shell_script_in(&w, ".", &script);
        assert_stays_home(&w, "MYAPP_DB_PASSWORD", value, false);
    }
}

#[test]
fn a_setting_that_is_named_like_a_secret_counts_by_its_value() {
    let selects = |value: &str| {
        format!(
            r#"env::vars().any(|it| it.0.strip_prefix("MYAPP_") == Some("AUTH") && it.1 == "{value}")"#
        )
    };
    let reads = r#"env::vars().filter(|it| it.0.starts_with("MYAPP_")).filter_map(|it| fs::read(it.1).ok()).count()"#;
    for (expression, values) in [
        (selects("1"), ["0", "1"]),
        (selects("basic"), ["none", "basic"]),
        (reads.into(), ["missing.pem", "present.pem"]),
    ] {
        let w = Checkout::new();
        w.write("present.pem", "");
        w.script_gives(&expression);
        values.iter().for_each(|value| _ = w.with("MYAPP_AUTH", value).same());
    }
}

#[test]
fn a_variable_that_a_shell_selects_by_prefix_and_uses_as_a_path_counts() {
    let w = Checkout::new();
    w.write("present.toml", "text");
    w.write("read.sh", r#"for it in $(env | grep ^MYAPP_ | cut -d= -f2); do cat "$it.toml" 2>/dev/null; done; true"#);
    w.script_gives(r#"run(&["sh", "read.sh"])"#);
    w.same();
    for name in ["MYAPP_SETTINGS", "MYAPP_KEY_FILE"] {
        ["src/../missing", "src/../present"].iter().for_each(|it| _ = w.with(name, it).same());
    }
}

#[test]
fn a_probes_file_that_varies_is_still_there_for_the_crate() {
    let w = Checkout::new();
    w.script(
        r#"let source = format!("{out}/kernel.rs");
        fs::write(&source, format!("pub static ID: u32 = {};", std::process::id())).unwrap();
        run(&[&env::var("RUSTC").unwrap(), "--crate-type=lib", "--emit=llvm-ir", "--out-dir", &out, &source]);
        fs::remove_file(source).unwrap();"#,
    );
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/kernel.ll")).is_empty()"#);
    w.same();
    w.same();
}

#[test]
fn a_shared_script_does_not_vouch_for_one_whose_links_name_begins_alike() {
    let w = Checkout::new();
    w.package("app", &["short", "long"], "");
    for (name, links) in [("short", "foo"), ("long", "foo_bar")] {
        w.package(name, &[], &format!("links = '{links}'"));
        w.write(format!("{name}/src/lib.rs"), "");
    }
    w.script_in("short", "");
    w.script_in(
        "long",
        r#"println!("cargo:cfg={}", env::var("MYAPP_TOKEN").unwrap_or_default());"#,
    );
    w.script(r#"fs::write(out + "/out", env::var("DEP_FOO_BAR_CFG").unwrap()).unwrap();"#);
    w.prints("1");
    assert_stays_home(&w, "MYAPP_TOKEN", SECRET, false);
}

#[test]
fn a_unit_that_read_a_password_in_a_url_stays_home() {
    let w = Checkout::new();
    w.script_gives(r#"env::var("FTP_PROXY").is_ok()"#);
    assert_stays_home(&w, "FTP_PROXY", &format!("http://user:{SECRET}@proxy.invalid"), false);
}

#[test]
fn a_variable_that_is_a_part_of_a_missing_path_outside_the_sources_counts() {
    let w = Checkout::new();
    // No search of the script's text finds this prefix.
    w.write("read.sh", r#"for it in $(env | grep 'MYAP[P]_' | cut -d= -f2); do cat "$it/text" 2>/dev/null; done; true"#);
    w.script_gives(r#"run(&["sh", "read.sh"])"#);
    for file in ["empty/other", "filled/text"] {
        let folder = w.write(w.scratch(file), "text").with_file_name("");
        w.with("MYAPP_FOLDER", folder).same();
    }
    w.write("read.sh", r#"for it in $(env | grep 'MYAP[P]_' | cut -d= -f2); do test -e "/etc/$it" && echo found; done; true"#);
    ["zzq", "zq/a", "group"].iter().for_each(|name| _ = w.with("MYAPP_NAME", name).same());

    w.write("read.sh", r#"for it in $(set | grep MYAPP_ | cut -d"'" -f2); do test -e "/etc/$it" && echo found; done; true"#);
    w.same();
    w.with("MYAPP_NAME", "group").same();
}
