//! The manual names only what exists.

use std::fs;
use std::path::{Path, PathBuf};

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
    let tests = sources.split("#[test]").skip(1);
    let tests: Vec<_> =
        tests.filter_map(|rest| rest.split_once("fn ")?.1.split('(').next()).collect();

    let page = read("SECURITY.md");
    let quoted = |text: &str| -> Vec<String> {
        text.split('`').skip(1).step_by(2).map(String::from).collect()
    };
    let is_a_promise = |line: &&str| line.get(2..3).is_some_and(|it| it.parse::<u8>().is_ok());
    let promises: Vec<_> =
        page.lines().filter(|line| line.starts_with('|')).filter(is_a_promise).collect();
    assert!(promises.len() > 25);
    for promise in promises {
        let [_, number, _, code, named_tests, _] = promise.split('|').collect::<Vec<_>>()[..]
        else {
            panic!("a promise has four cells: {promise}");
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
