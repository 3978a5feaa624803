//! The rules for how a read counts, as a table from a run's calls to its manifest.

mod memory;

use std::collections::BTreeMap;
use std::path::PathBuf;

use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_observe::Access::{self, Connect, Execute, List, Load, MakeDir, Remove, Stat, Write};
use shippy_observe::Event;
use shippy_unit::{
    Action, Blob, BlobId, Driver, Read, Recipe, RecipeFields, Root, Rooted, ToolchainId, UnitKind,
    Value,
};

use super::Recorder;
use memory::{MemoryFiles, Node};

const OPEN: Access = Access::Read;
const SCRIPT_FILE: &str = "/no/app/target/build/app-1/shippy-script";

/// A thread id and its program.
type Process = (u32, &'static str);
const SCRIPT: Process = (9_000_001, SCRIPT_FILE);
const RUSTC: Process = (9_000_002, "/no/rust/bin/rustc");
const SED: Process = (9_000_003, "/usr/bin/sed");

enum Call {
    Path(Process, Access, &'static str),
    Getenv(Process, &'static str),
}
use Call::{Getenv, Path};

/// The readings, each with its kind of value; or a substring of the reason why the unit is not stored.
type Expected = Result<&'static [&'static str], &'static str>;

#[rustfmt::skip]
const SCRIPT_CASES: &[(&str, &[Call], Expected)] = &[
    ("a source counts by content", &[Path(SCRIPT, OPEN, "/no/app/data/a")], Ok(&["path:source/data/a file"])),
    ("a package's file counts from its root", &[Path(SCRIPT, OPEN, "/no/registry/dep/a")], Ok(&["path:registry/dep/a file"])),
    ("a file that is only passed to stat counts by size", &[Path(SCRIPT, Stat, "/no/app/data/a")], Ok(&["status:source/data/a unopened"])),
    ("opening a file outweighs a stat of it", &[Path(SCRIPT, Stat, "/no/app/data/a"), Path(SCRIPT, OPEN, "/no/app/data/a")], Ok(&["path:source/data/a file"])),
    ("a missing file counts", &[Path(SCRIPT, OPEN, "/no/app/none/b")], Ok(&["path:source/none/b absent"])),
    ("a file in the way counts", &[Path(SCRIPT, OPEN, "/no/app/data/a/b/c")], Ok(&["path:source/data/a/b behind a file"])),
    ("a listing counts", &[Path(SCRIPT, List, "/no/app/data")], Ok(&["listing:source/data listing"])),
    ("a folder on the way to a file is implied", &[Path(SCRIPT, Stat, "/no/app/data"), Path(SCRIPT, OPEN, "/no/app/data/a")], Ok(&["path:source/data/a file"])),
    ("a symlink counts with its target", &[Path(SCRIPT, OPEN, "/no/app/link/a")], Ok(&["path:source/data/a file", "path:source/link link"])),
    ("climbing out of a root binds to its path", &[Path(SCRIPT, OPEN, "/no/app/../app/data/a")], Ok(&["path:source/data/a file", "location:source opaque"])),
    ("a system file counts by content", &[Path(SED, OPEN, "/usr/include/stdio.h")], Ok(&["path:machine/usr/include/stdio.h file"])),
    ("the C runtime does not count for the loader", &[Path(SCRIPT, Load, "/usr/lib/libm.so.6")], Ok(&[])),
    ("but does for a linker", &[Path(RUSTC, OPEN, "/usr/lib/libm.so.6")], Ok(&["path:machine/usr/lib/libm.so.6 file"])),
    ("a file in the home counts under both names, and binds", &[Path(SCRIPT, OPEN, "/no/home/.config")],
        Ok(&["path:home/.config file", "path:machine/no/home/.config file", "location:source opaque", "location:target opaque"])),
    ("a search upwards must find nothing from any checkout", &[Path(SCRIPT, OPEN, "/no/.marker")], Ok(&["above:.marker absent"])),
    ("a search of PATH counts by what it finds", &[Path(SCRIPT, Stat, "/opt/bin/sed"), Path(SCRIPT, Stat, "/usr/bin/sed")], Ok(&["path:machine/usr/bin/sed file", "program:sed opaque"])),
    ("an interpreter's variables count", &[Path(SED, Execute, "/no/app/run.sh"), Path(SED, OPEN, "/no/app/run.sh")], Ok(&["path:source/run.sh file", "path:machine/usr/bin/sh file", "program:sh opaque", "variable:MODE absent"])),
    ("/dev/null does not count", &[Path(SCRIPT, Write, "/dev/null")], Ok(&[])),
    ("a compiler may size itself by the machine", &[Path(RUSTC, OPEN, "/proc/meminfo")], Ok(&[])),
    ("a script that does so is volatile", &[Path(SCRIPT, OPEN, "/proc/meminfo")], Ok(&["volatile:machine/proc/meminfo provided"])),
    ("its own outputs do not count", &[Path(SCRIPT, Write, "/no/app/target/out/x"), Path(SCRIPT, OPEN, "/no/app/target/out/x")], Ok(&[])),
    ("a new temporary file does not count", &[Path(SCRIPT, Stat, "/tmp/new"), Path(SCRIPT, Write, "/tmp/new"), Path(SCRIPT, OPEN, "/tmp/new")], Ok(&[])),
    ("an old one may not be written", &[Path(SCRIPT, Write, "/tmp/old")], Err("outside its outputs")),
    ("nor may a source", &[Path(SCRIPT, Write, "/no/app/data/a")], Err("outside its outputs")),
    ("nor may one be removed", &[Path(SCRIPT, Remove, "/no/app/data/a")], Err("outside its outputs")),
    ("a scratch file that is gone again needs a writable package", &[Path(SCRIPT, Write, "/no/app/new")], Ok(&["path:source/new absent", "writable:source absent"])),
    ("removing nothing is a stat", &[Path(SCRIPT, Remove, "/no/app/none")], Ok(&["path:source/none absent"])),
    ("making a folder that exists is a stat", &[Path(SCRIPT, MakeDir, "/no/app/data")], Ok(&["path:source/data folder"])),
    ("a server may not be used", &[Path(SCRIPT, Connect, "/tmp/old")], Err("talked to the server")),
    ("a variable counts, set or not", &[Getenv(SCRIPT, "LANG"), Getenv(SCRIPT, "MODE")], Ok(&["variable:LANG text", "variable:MODE absent"])),
    ("cargo's variables are in the recipe", &[Getenv(SCRIPT, "OUT_DIR"), Getenv(SCRIPT, "TARGET")], Ok(&[])),
    ("the machine's count by their effect", &[Getenv(SCRIPT, "PATH"), Getenv(SCRIPT, "HOME")], Ok(&[])),
    ("the locale counts for a tool", &[Getenv(SED, "LANG")], Ok(&["variable:LANG text"])),
    ("but not for a compiler", &[Getenv(RUSTC, "LANG")], Ok(&[])),
    ("observing changes LD_PRELOAD", &[Getenv(SCRIPT, "LD_PRELOAD")], Err("observing changes")),
];

#[rustfmt::skip]
const COMPILE_CASES: &[(&str, &[Call], Expected)] = &[
    ("rustc's search for crates does not count", &[Path(RUSTC, List, "/no/app/target/deps"), Path(RUSTC, OPEN, "/no/app/src/lib.rs"), Path(RUSTC, Stat, "/no/app/target/deps/libdep.rlib")],
        Ok(&["path:source/src/lib.rs file"])),
    ("a macro's listing of the same folder does", &[Path(RUSTC, OPEN, "/no/app/src/lib.rs"), Path(RUSTC, List, "/no/app/target/deps")],
        Ok(&["path:source/src/lib.rs file", "listing:target/deps listing"])),
    ("an opened library counts, with its other form", &[Path(RUSTC, OPEN, "/no/app/target/deps/libdep.rlib")],
        Ok(&["path:target/deps/libdep.rlib file", "path:target/deps/libdep.so absent"])),
    ("another unit's output may not be written", &[Path(RUSTC, Write, "/no/app/target/deps/libdep.rlib")], Err("outside its outputs")),
    ("a script's variables are the user's here", &[Getenv(SCRIPT, "TARGET")], Ok(&["variable:TARGET absent"])),
    ("PATH counts by value for a macro", &[Getenv(SCRIPT, "PATH")], Ok(&["variable:PATH text"])),
];

fn files() -> MemoryFiles {
    let mut files = MemoryFiles::default();
    #[rustfmt::skip]
    let plain = [
        "/dev/null", "/no/app/data/a", "/no/app/src/lib.rs", "/no/app/target/deps/libdep.rlib", "/no/home/.config",
        "/no/registry/dep/a", "/proc/meminfo", "/tmp/old", "/usr/include/stdio.h", "/usr/lib/libm.so.6",
    ];
    plain.iter().for_each(|path| files.add(path, Node::File("text")));
    files.add("/no/app/run.sh", Node::File("#!/usr/bin/sh\necho $MODE $PWD"));
    files.add("/usr/bin/sh", Node::Program);
    files.add("/no/app/link", Node::Link("data"));
    files.add("/no/app/target/out", Node::Folder);
    for (thread, program) in [SCRIPT, RUSTC, SED] {
        files.add(program, Node::Program);
        files.add(format!("/proc/{thread}/exe"), Node::Link(program));
    }
    files
}

fn recipe(kind: UnitKind, layout: &Layout) -> Recipe {
    let rooted = |text: &str| layout.rooted(text).unwrap();
    let program = layout.place(SCRIPT_FILE.as_ref()).unwrap();
    let arguments = "src/lib.rs --crate-name app --emit=dep-info,link --out-dir /no/app/target/deps -L dependency=/no/app/target/deps";
    let arguments: Vec<Rooted> = arguments.split(' ').map(rooted).collect();
    let fields = RecipeFields {
        toolchain: ToolchainId::of_bytes(b""),
        action: match kind {
            UnitKind::Compile => Action::Compile { driver: Driver::Rustc, arguments },
            UnitKind::Script => Action::Script { program: program.clone() },
            UnitKind::Doc | UnitKind::Site => unreachable!("no table has this kind"),
            UnitKind::Test => {
                Action::Test { runner: Vec::new(), program: program.clone(), arguments: Vec::new() }
            }
        },
        directory: Root::Source.into(),
        source_name: None,
        workspace: Default::default(),
        variables: BTreeMap::from([("OUT_DIR".into(), rooted("/no/app/target/out"))]),
        inputs: BTreeMap::from([(
            program,
            Blob { digest: BlobId::of_bytes(b""), executable: true },
        )]),
    };
    fields.try_into().unwrap()
}

fn form(value: &Value) -> &'static str {
    match value {
        Value::Absent => "absent",
        Value::BehindAFile => "behind a file",
        Value::Folder => "folder",
        Value::File(_) => "file",
        Value::Unopened(_) => "unopened",
        Value::Link(_) => "link",
        Value::Listing(_) => "listing",
        Value::Text(_) => "text",
        Value::Provided => "provided",
        Value::Opaque(_) => "opaque",
    }
}

fn readings_of(kind: UnitKind, calls: &[Call]) -> Result<Vec<String>, String> {
    #[rustfmt::skip]
    let roots = [
        (Root::Source, "/no/app"), (Root::Target, "/no/app/target"), (Root::Registry, "/no/registry"),
        (Root::Toolchain, "/no/rust"), (Root::Home, "/no/home"),
    ];
    let layout = &Layout::new(roots.map(|(root, path)| (root, PathBuf::from(path)))).unwrap();
    let variables = [("PATH", "/opt/bin:/usr/bin"), ("HOME", "/no/home"), ("LANG", "C")];
    let environment = &Environment::from(variables.map(|(name, it)| (name.into(), it.into())));
    let (recipe, files) = (recipe(kind, layout), &files());
    let context = BuildContext { layout, environment, files, base: Root::Source };
    let mut recorder = Recorder::new(&recipe, context, "/no/preload.so".as_ref());
    for call in calls {
        recorder.event(match *call {
            Path((thread, _), access, path) => {
                Event::Path { path: path.into(), access, follow: true, thread }
            }
            Getenv((thread, reader), name) => {
                Event::Variable { name: name.into(), reader: reader.into(), thread }
            }
        });
    }
    let mut readings = recorder.finish().map_err(|reason| reason.to_string())?.0;
    assert_eq!(readings.remove(&Read::Preloads), Some(Value::Absent));
    Ok(readings.iter().map(|(read, value)| format!("{read} {}", form(value))).collect())
}

#[test]
fn each_read_counts_as_the_table_says() {
    let mut wrong = Vec::new();
    for (kind, table) in [(UnitKind::Script, SCRIPT_CASES), (UnitKind::Compile, COMPILE_CASES)] {
        for (rule, calls, expected) in table {
            match (readings_of(kind, calls), expected) {
                (Ok(found), Ok(expected)) if found == *expected => {}
                (Err(reason), Err(part)) if reason.contains(part) => {}
                (found, _) => wrong.push(format!("{rule}: {found:?}")),
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
