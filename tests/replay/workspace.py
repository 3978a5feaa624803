"""The team's workspace: four crates of the anstyle repository, as published, and a program that uses them."""

import shutil
from pathlib import Path

from bench import run, unpack

# Each crate's version, and its manifest's dependencies and features. The heavy dev-dependencies are left out.
LIBRARIES = {
    "anstyle": ("1.0.13", '[features]\ndefault = ["std"]\nstd = []'),
    "anstyle-git": ("1.1.3", 'anstyle.path = "../anstyle"'),
    "anstyle-lossy": ("1.1.4", 'anstyle.path = "../anstyle"'),
    "anstyle-parse": ("0.2.7", 'utf8parse = "0.2"\n[features]\ndefault = ["utf8"]\ncore = []\nutf8 = []'),
}
# A test that needs those dev-dependencies.
DROPPED_TEST = "crates/anstyle-parse/src/state/codegen.rs"
PROGRAM = "paint"
MEMBERS = [*LIBRARIES, PROGRAM]
# thiserror brings a macro and build scripts. A package comes before its dependencies, whose versions it limits.
LOCKED = ["thiserror@2.0.17", "syn@2.0.106", "quote@1.0.41", "proc-macro2@1.0.101", "unicode-ident@1.0.19"]
BUMPED, OLD_VERSION, NEW_VERSION = "utf8parse", "0.2.1", "0.2.2"

END_OF_EDITS = "        // A new edit goes above this line.\n"
# Clippy warns about the `return`, so the line number in its message shows the edits too.
EDITS = f"""
/// The steps that edited this crate.
pub fn edits() -> &'static [u32] {{
    let steps = &[
{END_OF_EDITS}    ];
    return steps;
}}

#[test]
fn shows_its_edits() {{
    println!("{{}} {{:?}}", env!("CARGO_PKG_NAME"), edits());
}}
"""
MAIN = """\
#[derive(Debug, thiserror::Error)]
#[error("no such style: {0}")]
struct Unknown(#[from] anstyle_git::Error);

struct Text(String);

impl anstyle_parse::Perform for Text {
    fn print(&mut self, character: char) {
        self.0.push(character);
    }
}

fn paint(style: &str, text: &str) -> Result<String, Unknown> {
    let style = anstyle_git::parse(style)?;
    let style = style.fg_color(style.get_fg_color().map(|it| anstyle_lossy::color_to_xterm(it).into()));
    Ok(format!("{style}{text}{style:#}"))
}

fn main() {
    let edits = [anstyle::edits(), anstyle_git::edits(), anstyle_lossy::edits(), anstyle_parse::edits(), edits()];
    let painted = paint("bold #ff8000", &format!("édits {edits:?}")).unwrap();
    let (mut parser, mut text) = (anstyle_parse::Parser::<anstyle_parse::Utf8Parser>::new(), Text(String::new()));
    painted.bytes().for_each(|byte| parser.advance(&mut text, byte));
    println!("{painted:?}\\n{}\\n{}", text.0, paint("plaid", "").unwrap_err());
}
"""


def manifest(name: str, version: str, rest: str) -> str:
    return f'[package]\nname = "{name}"\nversion = "{version}"\nedition = "2021"\n\n[dependencies]\n{rest}\n'


def root_file(checkout: Path, member: str) -> Path:
    return checkout / "crates" / member / "src" / ("main.rs" if member == PROGRAM else "lib.rs")


def edit(checkout: Path, member: str, step: int) -> None:
    file = root_file(checkout, member)
    file.write_text(file.read_text().replace(END_OF_EDITS, f"        {step},\n{END_OF_EDITS}"))


class Workspace:
    """The first commit's files, the lock file after the bump, and the registry's packages that both need."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files, self.registry = folder, folder / "files", folder / "cargo/registry"
        for name, (version, rest) in LIBRARIES.items():
            published = unpack(f"{name}@{version}", folder / "published" / name)
            shutil.copytree(published / "src", self.files / "crates" / name / "src")
            self.write(f"crates/{name}/Cargo.toml", manifest(name, version, f"{rest}\n[lib]\ndoctest = false"))
        self.write(DROPPED_TEST, "")
        uses = "".join(f'{name}.path = "../{name}"\n' for name in LIBRARIES) + 'thiserror = "2"'
        self.write(f"crates/{PROGRAM}/Cargo.toml", manifest(PROGRAM, "0.1.0", uses))
        self.write(f"crates/{PROGRAM}/src/main.rs", MAIN)
        for member in MEMBERS:
            file = root_file(self.files, member)
            file.write_text(file.read_text() + EDITS)
        self.write("Cargo.toml", '[workspace]\nresolver = "2"\nmembers = ["crates/*"]\n')
        self.write(".gitignore", "/target\n")
        # Two branches' edits of a crate then merge without a conflict.
        self.write(".gitattributes", "*.rs merge=union\n")
        self.bumped_lock_file = self.lock([*LOCKED, f"{BUMPED}@{NEW_VERSION}"])
        self.lock([f"{BUMPED}@{OLD_VERSION}"])

    def write(self, name: str, text: str) -> None:
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        (self.files / name).write_text(text)

    def cargo(self, *arguments: str) -> None:
        run("env", f"CARGO_HOME={self.registry.parent}", "cargo", *arguments, cwd=self.files)

    def lock(self, crates: list[str]) -> str:
        """Locks and downloads each NAME@VERSION, and returns the lock file."""
        self.cargo("update", "--workspace")
        for name, _, version in (crate.partition("@") for crate in crates):
            self.cargo("update", name, "--precise", version)
        self.cargo("fetch", "--locked")
        return (self.files / "Cargo.lock").read_text()
