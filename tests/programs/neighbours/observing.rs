//! Being observed changes nothing for a program.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, has_tool, skip};

const RUN: &str = "build-script-run";
const PRINTS_SEVEN: &str = "#include <stdio.h>\nint main(void) { puts(\"7\"); }";

/// Makes `app` print all that these commands print in its build script. They must succeed.
fn script_runs(w: &Checkout, commands: &str) {
    w.script_gives(&format!(r#"run(&["sh", "-ec", {:?}])"#, format!("exec 2>&1; {commands}")));
}

fn succeeds(w: &Checkout, commands: &str) -> bool {
    w.command("sh").args(["-ec", commands]).output().unwrap().status.success()
}

/// Compiles a file outside the checkout.
fn compile(w: &Checkout, name: &str, options: &str, source: &str) -> PathBuf {
    let (source, made) = (w.write(w.scratch("source.c"), source), w.scratch(name));
    fs::create_dir_all(made.parent().unwrap()).unwrap();
    assert!(succeeds(w, &format!("cc {source:?} {options} -o {made:?}")));
    made
}

/// Builds `main.c` outside the checkout in each of these ways. If one does not work here, the calling test
/// is skipped.
fn programs(w: &Checkout, compilers: &[&str]) -> Option<Vec<PathBuf>> {
    let build = |(number, compiler): (usize, &&str)| {
        let program = w.scratch(&format!("program-{number}"));
        let works = succeeds(w, &format!("{compiler} -w main.c -o {program:?}; {program:?}"));
        if !works {
            skip(&format!("it needs {compiler}"));
        }
        works.then_some(program)
    };
    compilers.iter().enumerate().map(build).collect()
}

/// Each program does under shippy what it does under cargo, and its unit is not stored, for this reason.
fn run_unstored(w: &Checkout, compilers: &[&str], why: &str) {
    let Some(programs) = programs(w, compilers) else { return };
    script_runs(w, &String::from_iter(programs.iter().map(|it| format!("{it:?}; "))));
    w.same().assert_reason("app", RUN, why);
}

#[test]
fn a_script_runs_programs_that_gcc_sanitized() {
    let w = Checkout::new();
    w.write("main.c", PRINTS_SEVEN);
    let compilers = ["address", "address -static-libasan", "thread", "leak", "undefined"];
    let compilers = compilers.map(|it| format!("gcc -fsanitize={it}"));
    run_unstored(&w, &compilers.each_ref().map(String::as_str), "as a sanitized program does");
}

#[test]
fn a_script_runs_programs_that_clang_sanitized() {
    let w = Checkout::new();
    w.write("main.c", PRINTS_SEVEN);
    let compilers = ["address", "thread", "leak", "undefined", "memory"];
    let compilers = compilers.map(|it| format!("clang -fsanitize={it}"));
    run_unstored(&w, &compilers.each_ref().map(String::as_str), "as a sanitized program does");
}

#[test]
fn a_sanitizer_with_options_of_its_own_still_finds_an_overflow() {
    let w = Checkout::new();
    w.write(
        "main.c",
        r#"#include <stdlib.h>
        #include <string.h>
        const char *__asan_default_options(void) { return "exitcode=9"; }
        int main(void) { return strlen(memset(malloc(4), 'x', 4)); }"#,
    );
    script_runs(
        &w,
        "gcc -w -fsanitize=address main.c -o $OUT_DIR/main; ($OUT_DIR/main 2>&1 || echo status $?) | grep -o 'ERROR.*overflow\\|status.*'",
    );
    w.same();
    assert!(w.app_prints().contains("overflow") && w.app_prints().contains("status 9"));
}

#[test]
fn a_sanitizer_can_be_preloaded() {
    let w = Checkout::new();
    script_runs(
        &w,
        "LD_PRELOAD=$LD_PRELOAD:$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 /bin/ls src",
    );
    w.same();
}

#[test]
fn a_script_can_itself_be_sanitized() {
    let w = Checkout::new();
    w.script_gives("7");
    let flags = "-Clink-arg=-fsanitize=address -Cdefault-linker-libraries";
    w.with("RUSTFLAGS", flags).same().assert_reason("app", RUN, "as a sanitized program does");
}

#[test]
fn a_script_runs_programs_that_are_linked_with_musl() {
    let w = Checkout::new();
    w.write("main.c", PRINTS_SEVEN);
    run_unstored(&w, &["musl-gcc"], "another C library");
    run_unstored(&w, &["musl-gcc -static"], "statically linked");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_script_runs_32_bit_programs() {
    let w = Checkout::new();
    w.write("main.c", "int puts(const char *), system(const char *);\nint main(void) { puts(\"7\"); return system(\"echo 8\"); }");
    run_unstored(&w, &["gcc -m32", "gcc -m32 -fsanitize=address"], "another architecture");
}

/// A copy of this system's glibc stands for an older one, once its newer versions have other names.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_script_runs_a_program_that_brings_its_own_glibc() {
    let w = Checkout::new();
    let loader = Path::new("/lib64/ld-linux-x86-64.so.2").canonicalize().unwrap();
    let own = w.scratch("glibc");
    let options = format!("-Wl,-rpath,{own:?},--dynamic-linker,{own:?}/ld-linux-x86-64.so.2");
    let program = compile(&w, "glibc/program", &options, PRINTS_SEVEN);
    let libraries = [loader.with_file_name("libc.so.6"), loader].map(|from| {
        let to = own.join(from.file_name().unwrap());
        fs::copy(from, &to).unwrap();
        to
    });
    script_runs(&w, &format!("{program:?}"));
    w.same();
    w.hits();

    let files = format!("{program:?} {:?} {:?}", libraries[0], libraries[1]);
    assert!(succeeds(
        &w,
        &format!(r"LC_ALL=C sed -i 's/GLIBC_2\.\([1-9][0-9]\)/OLDER_2.\1/g' {files}")
    ));
    w.same().assert_reason("app", RUN, "an older glibc");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_program_for_an_older_glibc_cannot_keep_the_date_of_a_new_file() {
    let w = Checkout::new();
    let program = compile(
        &w,
        "program",
        "",
        r#"#include <stdio.h>
        #include <sys/stat.h>
        int old_stat(int, const char *, struct stat *);
        __asm__(".symver old_stat, __xstat@GLIBC_2.2.5");
        int main(int count, char **given) {
            struct stat status;
            return old_stat(1, given[1], &status) || printf("%ld", status.st_mtime / 86400 / 365) < 0;
        }"#,
    );
    w.script_gives(&format!(r#"run(&[{program:?}, &out])"#));
    w.same().assert_reason("app", RUN, "a second run differed");
}

#[test]
fn a_process_that_outlives_its_unit_starts_programs_without_complaint() {
    let w = Checkout::new();
    let [release, said] = ["release", "said"].map(|name| w.scratch(name));
    w.write("server", format!("until [ -e {release:?} ]; do sleep 0.1; done; /bin/echo up > {said:?}.new 2>&1; mv {said:?}.new {said:?}"));
    script_runs(&w, "timeout 120 sh server > /dev/null 2>&1 &");
    w.build().assert_reason("app", RUN, "left a process running");
    w.write(&release, "");
    crate::harness::eventually("the process has started a program", || said.exists());
    assert_eq!(fs::read_to_string(said).unwrap(), "up\n");
}

#[test]
fn a_program_that_runs_as_another_user_does_not_complain() {
    if !crate::harness::is_root() {
        return;
    }
    let w = Checkout::new();
    script_runs(&w, "setpriv --reuid 65534 /bin/echo 7");
    w.same();
}

#[test]
fn an_old_compiler_works_and_hits_elsewhere() {
    if !has_tool("avr-gcc") {
        return;
    }
    let w = Checkout::new();
    w.write("value.c", "int value(void) { return 7; }");
    script_runs(&w, "avr-gcc -c value.c -o $OUT_DIR/value.o");
    w.same();
    w.copy().hits();
}

#[test]
fn clang_gets_the_prefix_maps() {
    if !has_tool("clang") {
        return;
    }
    let w = Checkout::new();
    w.write("value.c", "int value(void) { return 7; }");
    script_runs(
        &w,
        "clang -g -c value.c -o $OUT_DIR/value.o; readelf -wi $OUT_DIR/value.o | grep comp_dir",
    );
    w.build();
    assert!(
        w.app_prints().contains("comp_dir") && !w.app_prints().contains(w.root.to_str().unwrap())
    );
}

#[test]
fn a_program_that_only_has_a_compilers_name_gets_its_own_arguments() {
    let w = Checkout::new();
    let program = compile(
        &w,
        "bin/strict-gcc",
        "",
        r#"#include <stdio.h>
        #include <string.h>
        int main(int count, char **given) {
            while (*++given) if (!strncmp(*given, "-fdebug-prefix-map=", 19) || puts(*given) < 0) return 1;
        }"#,
    );
    script_runs(&w, &format!("{program:?} -c value.c"));
    w.same();
}

#[test]
fn a_signal_interrupts_only_the_calls_that_it_does_under_cargo() {
    let w = Checkout::new();
    w.write("main.c", include_str!("observing/signals.c"));
    script_runs(&w, "cc -w main.c -o $OUT_DIR/main; $OUT_DIR/main");
    w.same();
    assert!(w.app_prints().contains("syscall: 0 failures"), "{}", w.app_prints());
}

#[test]
fn a_script_with_a_timer_hits_through_the_box() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(
        r#"{ extern "C" { fn signal(number: i32, handler: extern "C" fn(i32)); fn siginterrupt(number: i32, does: i32); fn ualarm(first: u32, then: u32); }
        extern "C" fn tick(_: i32) {}
        unsafe { signal(14, tick); siginterrupt(14, 1); ualarm(1000, 1000) };
        (0..2000).filter(|_| Path::new("Cargo.toml").exists()).count() }"#,
    );
    w.using(&test_box, &test_box.untrusted("fork")).same();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

#[test]
fn a_link_under_mold_run_is_molds() {
    if !has_tool("mold") {
        return;
    }
    let w = Checkout::new();
    w.prints("1");
    let is_molds = || succeeds(&w, "readelf -p .comment target/debug/app | grep -q mold");
    let under_mold = || {
        let mut mold = w.command("mold");
        mold.args(["-run", SHIPPY]);
        w.clean();
        w.attempt_by(mold, "build")
    };
    w.build();
    assert!(!is_molds());
    for outcome in ["ran", "local"] {
        under_mold().assert_all(outcome);
        assert!(is_molds());
    }
    w.hits();
    assert!(!is_molds());
}

#[test]
fn the_users_preloaded_library_replaces_what_shippys_does_too() {
    let w = Checkout::new();
    let library = compile(
        &w,
        "own.so",
        "-shared -fPIC -ldl",
        r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        #define NEXT(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))
        char *getenv(const char *name) { return strcmp(name, "MADE_UP") ? NEXT(getenv)(name) : "by the library"; }
        long sysconf(int name) { return name == 7777 ? 7 : NEXT(sysconf)(name); }
        int waitpid(int id, int *status, int flags) { return id == 1 ? -7 : NEXT(waitpid)(id, status, flags); }
        char *realpath(const char *path, char *to) { return strcmp(path, "made up") ? NEXT(realpath)(path, to) : strdup("/7"); }"#,
    );
    w.script_gives(
        r#"{ extern "C" { fn sysconf(name: i32) -> i64; fn waitpid(id: i32, status: usize, flags: i32) -> i32; }
        (env::var("MADE_UP"), fs::canonicalize("made up"), unsafe { (sysconf(7777), waitpid(1, 0, 0)) }) }"#,
    );
    w.with("LD_PRELOAD", library).same();
    assert!(w.app_prints().contains("by the library"));
}

#[test]
fn the_content_of_a_preloaded_library_counts_and_so_do_the_variables_that_it_reads() {
    let w = Checkout::new();
    // It reads one variable that only steers a compiler, and one without `getenv`.
    let library = |base: u32| {
        let source = format!(
            r#"#include <stdlib.h>
            #include <string.h>
            extern char **environ;
            int getpagesize(void) {{
                int size = {base} + atoi(getenv("COLUMNS") ?: "0");
                for (char **it = environ; *it; it++) size += strncmp(*it, "EXTRA_SIZE=", 11) ? 0 : atoi(*it + 11);
                return size;
            }}"#
        );
        compile(&w, "own.so", "-shared -fPIC", &source)
    };
    w.macro_gives(r#"extern "C" { fn getpagesize() -> i32; } unsafe { getpagesize() }"#);
    let w = w.with("LD_PRELOAD", library(4096)).with("COLUMNS", "0");
    w.same();
    w.hits();
    w.with("COLUMNS", "4096").same();
    w.with("EXTRA_SIZE", "4096").same();
    library(8192);
    w.same();
}

#[test]
fn a_tool_counts_characters_by_the_locale() {
    let w = Checkout::new();
    w.write("word", "naïve");
    script_runs(&w, "wc -m < word");
    for (locale, count) in [("C.UTF-8", "5"), ("C", "6")] {
        w.with("LC_ALL", locale).same();
        assert!(w.app_prints().contains(count));
    }
}

#[test]
fn a_temporary_folder_may_lie_anywhere() {
    let w = Checkout::new();
    w.write("value.c", "int value(void) { return 7; }");
    script_runs(
        &w,
        r#"cc -c value.c -o $OUT_DIR/value.o; file=$(realpath $(mktemp -u)); echo 7 > $file; cat $file; rm $file"#,
    );
    w.link("within", ".tmp");
    let other = w.copy();
    other.same();
    let target = w.root.join("target/tmp");
    let (inside, link) = (w.root.join(".tmp"), w.scratch("link"));
    std::os::unix::fs::symlink(w.scratch("tmp"), &link).unwrap();
    let relative = [".tmp", "within", ".", "../tmp"].map(PathBuf::from);
    for (number, name) in
        [&inside, &target, &link, &w.root].into_iter().chain(&relative).enumerate()
    {
        let store = w.scratch(&format!("store-{number}"));
        w.clean();
        [&inside, &target, &w.scratch("tmp")].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        w.with("SHIPPY_DIR", &store).with("TMPDIR", name).shippy("build");
        assert_eq!(w.app_prints(), other.app_prints());
        let elsewhere = other.with("SHIPPY_DIR", store).with("TMPDIR", "/tmp").build();
        elsewhere.assert_all("local");
    }
}

#[test]
fn what_a_script_leaves_in_a_checkout_that_is_the_temporary_folder_is_not_litter() {
    let w = Checkout::new();
    w.script_gives(r#"(env::temp_dir().exists(), fs::write("generated", ""))"#);
    w.with("TMPDIR", &w.root).build().assert_reason("app", RUN, "behind, outside its outputs");
}

#[test]
fn a_link_to_the_temporary_folder_counts_where_it_leads_to_an_input() {
    let w = Checkout::new();
    w.write("one/other", "");
    w.write("two/setting", "");
    w.script_gives(r#"Path::new("current/setting").exists()"#);
    for folder in ["one", "two"] {
        w.link("current", folder);
        w.with("TMPDIR", w.root.join("current")).same();
    }
}

/// `setup(flags)` makes a ring.
const IO_URING: &str = r#"extern "C" { fn syscall(number: i64, ...) -> i64; }
    let setup = |flags: u32| { let mut given = [0; 30]; given[2] = flags; unsafe { syscall(425, 4, given.as_mut_ptr()) } };"#;

#[test]
fn a_script_that_uses_io_uring_gets_it_and_is_not_stored() {
    let w = Checkout::new();
    for used in ["unsafe { syscall(426, setup(0), 0, 0, 0, 0, 0) }", "setup(2) >= 0"] {
        w.script_gives(&format!("{IO_URING} {used}"));
        w.same().assert_reason("app", RUN, "io_uring");
    }
    w.script_gives(&format!("{IO_URING} setup(0) >= 0"));
    w.same();
    w.hits();
}

#[test]
fn each_repeated_run_in_a_scripts_own_place_starts_with_an_empty_folder() {
    let w = Checkout::new();
    // Walking the environment costs a further run, and the path that it writes keeps them in this place.
    w.script(
        r#"assert!(env::vars().count() > 0);
        fs::write(format!("{out}/{}", fs::read_dir(&out).unwrap().count()), &out).unwrap();"#,
    );
    w.prints("1");
    w.build();
    w.hits();
}

fn builds_with_cmake(w: &Checkout, more: &str) {
    w.calls_c("int value(void) { return 7; }");
    w.write(
        "CMakeLists.txt",
        format!("cmake_minimum_required(VERSION 3.10)\nproject(value C)\n{more}\nadd_library(value STATIC value.c)\ninstall(TARGETS value DESTINATION lib)"),
    );
    w.script(
        r#"let (cmake, tree) = (env::var("CMAKE").unwrap_or("cmake".into()), format!("{out}/build"));
        run(&[&cmake, "-S", ".", "-B", &tree, "-DCMAKE_BUILD_TYPE=Debug", &format!("-DCMAKE_INSTALL_PREFIX={out}")]);
        run(&[&cmake, "--build", &tree, "--target", "install"]);
        println!("cargo:rustc-link-search=native={out}/lib\ncargo:rustc-link-lib=static=value");"#,
    );
}

#[test]
fn a_cmake_project_hits_through_the_box() {
    if !has_tool("cmake") {
        return;
    }
    let (test_box, w) = (TestBox::start(), Checkout::new());
    builds_with_cmake(&w, "");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop")).same();
    assert_eq!(second.unit("app", RUN).outcome, "box", "{}", test_box.log());
}

#[test]
fn an_edited_cmake_rule_takes_effect_after_a_hit() {
    if !has_tool("cmake") {
        return;
    }
    let w = Checkout::new();
    let project = |number: u8| {
        let rule = format!("add_custom_command(OUTPUT made COMMAND echo {number} > made)");
        builds_with_cmake(&w, &format!("{rule}\nadd_custom_target(it ALL DEPENDS made)"));
        w.prints(r#"include!(concat!(env!("OUT_DIR"), "/build/made"))"#);
    };
    project(1);
    w.build();
    w.build();
    w.build().assert_all("local");
    project(2);
    assert_eq!(w.cargo("run").stdout, b"2\n");
}

#[test]
fn a_script_that_configures_cmake_only_once_can_be_edited_after_a_hit() {
    if !has_tool("cmake") {
        return;
    }
    let w = Checkout::new();
    builds_with_cmake(&w, "");
    let script = fs::read_to_string(w.root.join("build.rs")).unwrap();
    w.write(
        "build.rs",
        script.replacen("run(&[&cmake", "Path::new(&tree).exists() || \"\" != run(&[&cmake", 1),
    );
    w.build();
    w.build();
    w.build().assert_all("local");
    w.write("value.c", "int value(void) { return 8; }");
    assert_eq!(w.shippy("run").stdout(), "8\n");
}

#[test]
fn plain_cargo_goes_on_building_in_a_cmake_tree_that_came_from_the_box() {
    if !has_tool("cmake") {
        return;
    }
    let (test_box, w) = (TestBox::start(), Checkout::new());
    builds_with_cmake(&w, "");
    w.write("value.c", "#include \"value.h\"\nint value(void) { return VALUE; }");
    w.write("value.h", "#define VALUE 7");
    let script = fs::read_to_string(w.root.join("build.rs")).unwrap();
    let script =
        script.replacen("run(&[&cmake", "Path::new(&tree).exists() || \"\" != run(&[&cmake", 1);
    // Installing compares times to the second, so the library is taken from the tree.
    w.write("build.rs", script.replace("{out}/lib", "{out}/build"));
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    assert_eq!(second.build().unit("app", RUN).outcome, "box", "{}", test_box.log());
    second.write("value.h", "#define VALUE 8");
    assert_eq!(second.cargo("run").stdout, b"8\n");
}

#[test]
fn a_claim_holds_nothing_of_cmakes_cache() {
    if !has_tool("cmake") {
        return;
    }
    let (test_box, w) = (TestBox::start(), Checkout::new());
    // The pause makes the second run costly, so that the claim is sent without one.
    builds_with_cmake(
        &w,
        "set(SEARCH \"$ENV{PATH}\" CACHE STRING \"\")\nexecute_process(COMMAND sleep 3.5)",
    );
    let path = std::env::var("PATH").unwrap() + ":/a-private-folder";
    w.with("PATH", path).using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    assert!(!test_box.holds("a-private-folder"));
}

#[test]
fn a_later_unit_reads_cmakes_cache_after_a_hit() {
    if !has_tool("cmake") {
        return;
    }
    let w = Checkout::new();
    builds_with_cmake(&w, "");
    let cache = r#"include_str!(concat!(env!("OUT_DIR"), "/build/CMakeCache.txt"))"#;
    w.prints(&format!(r#"{cache}.lines().find(|it| it.starts_with("CMAKE_HOME_DIRECTORY"))"#));
    w.copy().build();
    w.copy().build();
    assert_eq!(w.same().unit("app", RUN).outcome, "local");
    w.with("CARGO_TARGET_DIR", w.scratch("a b")).shippy("run");
}

#[test]
fn cmake_keeps_a_source_that_a_rule_could_make() {
    if !has_tool("cmake") {
        return;
    }
    let w = Checkout::new();
    builds_with_cmake(&w, "add_custom_command(OUTPUT ${CMAKE_SOURCE_DIR}/value.c COMMAND false)");
    w.build();
    w.write("value.c", "int value(void) { return 8; }");
    assert_eq!(w.shippy("run").stdout(), "8\n");
}

#[test]
fn cmake_keeps_such_a_source_in_a_copy_that_it_builds_in() {
    if !has_tool("cmake") {
        return;
    }
    let w = Checkout::new();
    builds_with_cmake(&w, "add_custom_command(OUTPUT ${CMAKE_SOURCE_DIR}/value.c COMMAND false)");
    let script = fs::read_to_string(w.root.join("build.rs")).unwrap();
    let copy = r#"run(&["mkdir", "-p", &tree]); run(&["cp", "CMakeLists.txt", "value.c", &tree]); run(&[&cmake, "-S", &tree"#;
    w.write("build.rs", script.replace(r#"run(&[&cmake, "-S", ".""#, copy));
    w.build();
    w.write("value.c", "int value(void) { return 8; }");
    assert_eq!(w.shippy("run").stdout(), "8\n");
}

#[test]
fn a_project_on_cmake_4_hits_elsewhere_unless_it_asks_about_the_machine() {
    let Some(cmake) = std::env::var_os("SHIPPY_TEST_CMAKE4") else {
        return skip("it needs the path of CMake 4 in SHIPPY_TEST_CMAKE4");
    };
    let w = Checkout::new().with("CMAKE", cmake);
    builds_with_cmake(&w, "");
    // A costly second run is made once another build needs it.
    w.copy().build();
    w.copy().build();
    w.copy().with("PWD", w.scratch("store")).hits();
    builds_with_cmake(&w, "cmake_host_system_information(RESULT fast QUERY HAS_SSE2)");
    w.build().assert_reason("app", RUN, "/proc/cpuinfo");
}

#[test]
fn a_file_that_is_named_like_one_of_cmakes_comes_back_outside_a_build_tree() {
    let w = Checkout::new();
    w.script(r#"fs::create_dir(format!("{out}/CMakeFiles")).and(fs::write(format!("{out}/Makefile"), "all:")).unwrap();"#);
    w.prints(r#"std::fs::read_to_string(concat!(env!("OUT_DIR"), "/Makefile"))"#);
    w.same();
    w.hits();
}
