//! The manual names what exists, and nothing else.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use shippy_daemon::config::{Config, Ldap, Pool};

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, has_tool};

fn top() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(top().join(path)).unwrap()
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let entries = entries.filter(|path| !path.ends_with("target"));
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

#[test]
fn the_threat_model_names_only_files_and_tests_that_exist() {
    let folders = ["clients", "common", "daemons", "tests"].map(|name| top().join(name));
    let sources = folders.iter().flat_map(|folder| files_below(folder));
    let sources: String =
        sources.filter(|path| path.extension().is_some_and(|it| it == "rs")).map(read).collect();
    let tests = sources.split("test]\n").skip(1);
    let tests: Vec<_> =
        tests.filter_map(|rest| rest.split_once("fn ")?.1.split('(').next()).collect();

    let page = read("SECURITY.md");
    let quoted = |text: &str| -> Vec<String> {
        text.split('`').skip(1).step_by(2).map(String::from).collect()
    };
    // A promise is a paragraph that starts with its number in bold. A list of its code and tests follows.
    let promises = Vec::from_iter(page.split("\n\n**").skip(1));
    assert!(promises.len() > 25);
    assert_eq!(promises.len(), page.matches("\n- Code:").count(), "a list has no promise");
    for promise in promises {
        let number = promise.split('*').next().unwrap();
        let list = promise.split("\n\n").nth(1).and_then(|list| list.strip_prefix("- Code:"));
        let Some((code, named_tests)) = list.and_then(|list| list.split_once("\n- Tests:")) else {
            panic!("{number} lacks its code or its tests");
        };
        assert!(!quoted(code).is_empty() && !quoted(named_tests).is_empty(), "{number}");
        for name in quoted(code).iter().chain(&quoted(named_tests)) {
            assert!(top().join(name).is_file() || tests.contains(&&**name), "{number}: {name}");
        }
    }
    for name in page.lines().flat_map(quoted) {
        let is_a_sentence = name.matches('_').count() >= 3 && !name.contains(['.', '/', ' ']);
        assert!(!is_a_sentence || tests.contains(&&*name), "there is no test {name}");
        assert!(!name.ends_with(".rs") || top().join(&name).is_file(), "there is no file {name}");
    }
}

#[test]
fn the_threat_model_has_no_line_too_long_for_a_terminal() {
    for line in read("SECURITY.md").lines() {
        assert!(line.chars().count() < 200, "{line}");
    }
}

/// Every flag and command in a program's help, and in that of its commands.
fn words_in_help(program: &Path, commands: &[&str]) -> Vec<String> {
    let help = Command::new(program).args(commands).arg("--help").output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
    let flags = options.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
    let mut words = Vec::from_iter(flags.filter(|flag| *flag != "--help").map(String::from));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for command in
        listed.map_while(|line| line.split_whitespace().next()).filter(|it| *it != "help")
    {
        let commands = [commands, &[command]].concat();
        words.push(format!("`{}", commands.join(" ")));
        words.extend(words_in_help(program, &commands));
    }
    words
}

fn verbs(shippy: &Path) -> Vec<String> {
    let help = Checkout::new().command(shippy).arg("--help").output().unwrap().stderr;
    let help = String::from_utf8(help).unwrap();
    let listed = help.split_once(" adds ").unwrap().1.split_once(", each").unwrap().0;
    listed.split(", ").map(String::from).collect()
}

#[test]
fn every_program_has_a_page_with_all_its_flags() {
    let shippy = Path::new(SHIPPY);
    let daemons =
        ["broker", "directory", "frontend", "overflow", "sandbox", "signin", "store", "worker"]
            .map(|name| format!("shippy-{name}.8"));
    for page in
        daemons.iter().map(String::as_str).chain(["shippy.1", "shippyctl.1", "shippy-box.8"])
    {
        let (name, text) = (&page[..page.len() - 2], read(format!("man/{page}.md")));
        let words = match name {
            // `shippy --help` is cargo's help, plus one line that lists shippy's verbs.
            "shippy" => Vec::from_iter(verbs(shippy).iter().flat_map(|verb| {
                words_in_help(shippy, &[verb]).into_iter().chain([format!("`shippy {verb}`")])
            })),
            _ => words_in_help(&shippy.with_file_name(name), &[]),
        };
        assert!(words.len() > 2, "{name}");
        for word in words {
            assert!(text.contains(&word), "{page} lacks {word}");
        }
    }
}

/// The fields of a struct, as a source file declares them.
fn fields(file: &str, name: &str) -> Vec<String> {
    let source = read(file);
    let body =
        source.split_once(&format!("struct {name} {{")).unwrap().1.split_once("\n}").unwrap().0;
    let lines = body.lines().map(str::trim).filter(|line| !line.starts_with(['/', '#']));
    let names = lines.filter_map(|line| line.trim_start_matches("pub ").split_once(": "));
    let names = Vec::from_iter(names.map(|(name, _)| name.into()));
    assert!(!names.is_empty(), "{name} has no fields");
    names
}

#[test]
fn every_setting_of_the_box_is_in_its_page_and_in_the_example() {
    const SOURCE: &str = "common/daemon/src/config/mod.rs";
    let (page, example) = (read("man/shippy-box.toml.5.md"), read("systemd/shippy-box.toml"));
    let tables = fields(SOURCE, "Config").into_iter().map(|table| match &*table {
        "pools" => (SOURCE, "pools.NAME".into(), "Pool".into()),
        "ldap" => ("common/daemon/src/config/ldap.rs", table, "Ldap".into()),
        _ => (SOURCE, table.clone(), table[..1].to_uppercase() + &table[1..]),
    });
    let rules = ("common/daemon/src/config/oidc.rs", "access.oidc".into(), "OidcRule".into());
    for (source, table, name) in tables.chain([rules]) {
        for key in fields(source, &name).into_iter().filter(|it| it != "oidc") {
            assert!(page.contains(&format!("`{table}.{key}`")), "the page lacks {key}");
            assert!(example.contains(&format!("\n#{key} = ")), "the example lacks {key}");
        }
    }
    let lines = example
        .lines()
        .map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line));
    // `exec.image` is refused unless `exec.local` is false, which is not the default.
    let lines = lines.filter(|line| !line.starts_with("image = "));
    let mut shown = Config::parse(&Vec::from_iter(lines).join("\n"), "example".as_ref()).unwrap();
    let defaults = Config::default();
    (shown.access.user_group, shown.access.urls, shown.tls) = Default::default();
    let ldap = shown.ldap.take().unwrap();
    let (url, base, bind_dn, password_file, ca_file) = Default::default();
    let ldap = Ldap { url, base, bind_dn, password_file, ca_file, ..ldap };
    assert_eq!(format!("{ldap:?}"), format!("{:?}", Ldap::default()));
    assert!(shown.access.oidc.pop().unwrap().trusted);
    let example = shown.pools.remove(Pool::DEFAULT).unwrap();
    assert_eq!(Pool { sees: None, ..example }, Pool::default());
    (shown.overflow, shown.worker.url, shown.worker.token_file, shown.worker.ca_file) =
        Default::default();
    shown.exec.slots = defaults.exec.slots;
    assert_eq!(format!("{shown:?}"), format!("{defaults:?}"));
}

#[test]
fn every_setting_of_the_client_is_in_its_page() {
    const SOURCE: &str = "clients/shippy/src/settings.rs";
    let (source, own) = (read(SOURCE), read("man/shippy-config.toml.5.md"));
    let variables =
        source.split('"').filter(|text| text.starts_with("SHIPPY_") && !text.contains(' '));
    assert!(variables.clone().any(|name| name == "SHIPPY_SERVER"), "the variables have moved");
    for name in fields(SOURCE, "UserFile").iter().map(String::as_str).chain(variables) {
        assert!(own.contains(&format!("`{name}`")), "{name}");
    }
    const REPOSITORY: &str = "clients/shippy/src/repository.rs";
    let keys = [fields(REPOSITORY, "Fields"), fields(REPOSITORY, "Package")].concat();
    for key in keys.iter().filter(|key| *key != "others") {
        assert!(read("man/shippy.toml.5.md").contains(key), "{key}");
    }
}

#[test]
fn the_manual_renders_as_roff_that_mandoc_finds_clean() {
    if !has_tool("lowdown") || !has_tool("mandoc") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new(top().join("man/render")).arg(folder.path()).status().unwrap().success());
    let lint = Command::new("mandoc")
        .args(["-T", "lint"])
        .args(files_below(folder.path()))
        .output()
        .unwrap();
    assert!(lint.status.success(), "{}", String::from_utf8_lossy(&lint.stdout));
}

#[test]
fn each_service_is_as_hardened_as_the_manual_says() {
    if !has_tool("systemd-analyze") {
        return;
    }
    for (name, tenths) in [
        ("frontend", 12),
        ("broker", 10),
        ("store", 10),
        ("sandbox", 20),
        ("worker", 15),
        ("worker-sandbox", 20),
        ("overflow", 15),
        ("signin", 15),
        ("directory", 15),
    ] {
        let mut analyze = Command::new("systemd-analyze");
        analyze.args(["security", "--offline=true", &format!("--threshold={tenths}")]);
        let found =
            analyze.arg(top().join(format!("systemd/shippy-{name}.service"))).output().unwrap();
        assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stdout));
    }
}
