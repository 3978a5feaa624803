//! Random edits to a generated workspace, compared with a clean cargo build after each.
//!
//! `DIFFERENTIAL_STEPS` and `DIFFERENTIAL_SEED` choose a longer or another run.

use std::collections::BTreeMap;
use std::{env, fs};

use fastrand::Rng;

use crate::harness::Checkout;

const LIBRARIES: usize = 3;

/// Each knob has three settings, so that states come round again and the cache has answers to get wrong.
const KNOBS: &[&[&str]] = &[
    &["body0", "body1", "body2", "inline", "edges", "feature", "flags"],
    &["included", "crate variable"],
    UNDECLARED,
    &["path"],
];
/// Cargo does not notice these in a target directory that it has built in before.
const UNDECLARED: &[&str] = &[
    "macro variable",
    "macro file",
    "macro folder",
    "script variable",
    "script file",
    "header",
    "link",
];

struct World {
    checkout: Checkout,
    settings: BTreeMap<&'static str, usize>,
}

impl World {
    /// Leaves a file alone if it is right already, so that cargo sees only real edits.
    fn put(&self, path: &str, text: Option<String>) {
        let path = self.checkout.root.join(path);
        match text {
            Some(text) if fs::read_to_string(&path).ok().as_ref() != Some(&text) => {
                drop(self.checkout.write(path, text))
            }
            Some(_) => {}
            None => drop(fs::remove_file(path)),
        }
    }

    fn write_libraries(&self) {
        let knob = |name: &str| self.settings[name];
        for number in 0..LIBRARIES {
            let below: Vec<_> =
                (0..number).filter(|other| other + 1 == number || knob("edges") == 1).collect();
            let dependencies: String =
                below.iter().map(|it| format!("lib{it} = {{ path = '../lib{it}' }}\n")).collect();
            let manifest = format!(
                "[package]\nname = 'lib{number}'\nversion = '0.1.0'\nedition = '2021'\n[features]\nf0 = []\nf1 = []\nf2 = []\n[dependencies]\n{dependencies}"
            );
            self.put(&format!("lib{number}/Cargo.toml"), Some(manifest));
            let calls: String = below.iter().map(|it| format!("lib{it}::get(), ")).collect();
            let inline = ["", "#[inline]", "#[inline(never)]"][(knob("inline") + number) % 3];
            let extra = match number {
                0 => r#"option_env!("FOR_CRATE"), cfg!(debug_assertions)"#,
                1 => r#"include_str!("../../included.txt")"#,
                _ => [
                    r#"cfg!(feature = "f1")"#,
                    r#"cfg!(feature = "f2"), env!("CARGO_MANIFEST_DIR").len()"#,
                    r#"cfg!(feature = "f0")"#,
                ][knob("path")],
            };
            let body = knob(&format!("body{number}"));
            let source = format!(
                "{inline} pub fn get() -> String {{ format!(\"{{:?}}\", ({body}, {calls}{extra})) }}"
            );
            self.put(&format!("lib{number}/src/lib.rs"), Some(source));
        }
    }

    /// Brings the files up to date, and returns the checkout with its variables.
    fn apply(&self) -> Checkout {
        let knob = |name: &str| self.settings[name];
        let optional = |name| (knob(name) > 0).then(|| knob(name).to_string());
        self.write_libraries();
        let top = format!(
            "lib{0} = {{ path = 'lib{0}', features = ['f{1}'] }}",
            LIBRARIES - 1,
            knob("feature")
        );
        let head = "[package]\nname = 'app'\nversion = '0.1.0'\nedition = '2021'\n[workspace]\n[profile.dev]\ndebug = false";
        self.put(
            "Cargo.toml",
            Some(format!("{head}\n[dependencies]\nmac = {{ path = 'mac' }}\n{top}\n")),
        );
        self.put("included.txt", Some(knob("included").to_string()));
        self.put("macro.txt", optional("macro file"));
        self.put("script.txt", optional("script file"));
        self.put("value.h", Some(format!("#define VALUE {}\n", knob("header"))));
        for number in 0..3 {
            self.put(
                &format!("folder/{number}"),
                (number <= knob("macro folder")).then(|| number.to_string()),
            );
        }
        if fs::read_link(self.checkout.root.join("link")).ok()
            != Some(format!("folder/{}", knob("link")).into())
        {
            self.checkout.link("link", format!("folder/{}", knob("link")));
        }
        let flags = ["", "-Cdebug-assertions=off", "-Cdebug-assertions=off -Cdebug-assertions=on"]
            [knob("flags")];
        let variables = [
            ("FOR_CRATE", "crate variable"),
            ("FOR_MACRO", "macro variable"),
            ("FOR_SCRIPT", "script variable"),
        ];
        let set = variables.into_iter().filter_map(|(name, knob)| Some((name, optional(knob)?)));
        set.fold(self.checkout.with("RUSTFLAGS", flags), |checkout, (name, value)| {
            checkout.with(name, value)
        })
    }
}

fn generate() -> World {
    let checkout = Checkout::new();
    checkout.macro_gives(
        r#"(env::var("FOR_MACRO").ok(), fs::read_to_string(package.join("macro.txt")).ok(),
            fs::read_dir("folder").unwrap().count(), fs::read_to_string("link").ok())"#,
    );
    checkout.script(
        r#"let got = (env::var("FOR_SCRIPT").ok(), fs::read_to_string("script.txt").ok(), run(&["cc", "-E", "-P", "value.c"]));
        fs::write(format!("{out}/made.rs"), format!("{:?}", format!("{got:?}"))).unwrap();
        println!("cargo:rerun-if-changed=build.rs");"#,
    );
    checkout.write("value.c", "#include \"value.h\"\nVALUE\n");
    checkout.prints(&format!(
        r#"(mac::text!(), include!(concat!(env!("OUT_DIR"), "/made.rs")), lib{}::get())"#,
        LIBRARIES - 1
    ));
    World { checkout, settings: KNOBS.concat().into_iter().map(|knob| (knob, 0)).collect() }
}

#[test]
fn random_edits_always_give_what_a_clean_cargo_build_gives() {
    let number = |name, usual| env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (steps, seed) = (number("DIFFERENTIAL_STEPS", 25), number("DIFFERENTIAL_SEED", 1));
    let (mut rng, mut world) = (Rng::with_seed(seed), generate());
    let mut outcomes = BTreeMap::<String, usize>::new();
    for step in 0..steps {
        let knob = rng.choice(KNOBS.concat()).unwrap();
        world
            .settings
            .entry(knob)
            .and_modify(|setting| *setting = (*setting + rng.usize(1..3)) % 3);
        if rng.u8(..8) == 0 {
            let old = world.checkout.clone();
            world.checkout = old.copy_to(&format!("moved/{step}/{}", "x".repeat(rng.usize(1..4))));
            fs::remove_dir_all(old.root).unwrap();
        } else if UNDECLARED.contains(&knob) || rng.bool() {
            world.checkout.clean();
        }
        let w = world.apply();
        let _ = fs::remove_dir_all(w.scratch("oracle"));
        let expected = w.with("CARGO_TARGET_DIR", w.scratch("oracle")).cargo("run --quiet");
        assert!(
            expected.status.success(),
            "the generator is wrong: {}",
            String::from_utf8_lossy(&expected.stderr)
        );
        let build = w.shippy("run --quiet");
        assert_eq!(
            build.output, expected,
            "seed {seed}, step {step}, after changing {knob}: {:?}",
            world.settings
        );
        build.units.into_iter().for_each(|unit| *outcomes.entry(unit.outcome).or_default() += 1);
    }
    println!("{steps} steps from seed {seed}: {outcomes:?}");
    assert!(outcomes.keys().eq(["local", "ran"]), "{outcomes:?}");
}
