//! Random edits to fixtures and variables: no spared test would have failed.
//!
//! `STEPS` sets the number of steps, and `SEED` the seed.

use std::collections::BTreeMap;

use super::testing;

/// Each passes unless what it looks at has the value 2.
const CHECKS: [(&str, &str); 6] = [
    ("file", r#"assert_ne!(fs::read_to_string("f/file").unwrap_or_default(), "2")"#),
    ("size", r#"assert_ne!(fs::metadata("f/size").map_or(0, |it| it.len()), 2)"#),
    (
        "folder",
        r#"assert!(fs::read_dir("f/folder").into_iter().flatten().flatten().all(|it| it.file_name() != "2"))"#,
    ),
    ("link", r#"assert_ne!(fs::read_to_string("f/link").unwrap_or_default(), "2")"#),
    ("variable", r#"assert_ne!(env::var("VARIABLE").unwrap_or_default(), "2")"#),
    (
        "shell",
        r#"assert!(Command::new("sh").args(["-c", "test \"$SHELLS\" != 2"]).status().unwrap().success())"#,
    ),
];

#[test]
fn no_spared_test_would_have_failed() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("SEED", 1));
    let tests = CHECKS.map(|(name, check)| format!("#[test] fn {name}() {{ {check} }}")).join("\n");
    let mut w = testing(&format!("}} {tests} fn unused() {{"));
    (0..3).for_each(|value| _ = w.write(format!("f/{value}"), value.to_string()));
    let (mut values, mut spared) = (BTreeMap::new(), 0);
    for step in 0..setting("STEPS", 40) {
        let ((name, _), value) = (random.choice(CHECKS).unwrap(), random.usize(0..3));
        values.insert(name, value);
        match name {
            "file" => _ = w.write("f/file", value.to_string()),
            "size" => _ = w.write("f/size", "x".repeat(value)),
            "folder" => w.sh(&format!("rm -rf f/folder; mkdir -p f/folder/{value}")),
            "link" => w.sh(&format!("ln -sfn {value} f/link")),
            "variable" => w = w.with("VARIABLE", value.to_string()),
            _ => w = w.with("SHELLS", value.to_string()),
        }
        let name = if random.bool() { name } else { random.choice(CHECKS).unwrap().0 };
        let build = w.attempt(&format!("test --test one -- --exact {name}"));
        assert_eq!(
            build.output.status.success(),
            values.get(name) != Some(&2),
            "step {step}: {name} with {values:?}"
        );
        spared += usize::from(build.unit("app", "test-run").outcome == "local");
    }
    assert!(spared > 0);
}
