"""Who builds, with which variables, and the commands that they run."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench import Builder, Variables, finished, run
from workspace import PROGRAM, Workspace

CI, GUEST, LAPTOP, CARGO_LAPTOP = "ci", "guest", "laptop", "cargo-laptop"
LAPTOPS = [LAPTOP, CARGO_LAPTOP]
NAMES = [CI, GUEST, *LAPTOPS]

# All select the same features and profile, which the ledger's `Identity` relies on.
COMMON = ["--workspace", "--frozen", "--message-format=short"]
COMMANDS = {
    "clippy": ["clippy", *COMMON, "--all-targets"],
    "test": ["test", *COMMON, "--", "--nocapture", "--test-threads=1"],
    "build": ["build", *COMMON],
}
LIMIT_SECONDS = 900


class Actor:
    """One machine's account, with its own home, cargo home and store."""

    def __init__(self, name: str, folder: Path, workspace: Workspace) -> None:
        self.name, self.home = name, folder / name
        builder = Builder(self.home, workspace.files, "cargo", HOME=self.home, CARGO_HOME=self.home / ".cargo")
        self.store, self.projects = builder.store, self.home / "src"
        inherited = re.compile("CARGO_(?!HOME)|RUSTC|RUSTFLAGS|GIT_(?!CONFIG_SYSTEM)|GITHUB_")
        self.variables: Variables = {key: it for key, it in builder.variables.items() if not inherited.match(key)}
        self.variables["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", Path.home() / ".rustup")
        shutil.copytree(workspace.registry, self.home / ".cargo/registry")
        self.projects.mkdir()
        if name in (CI, GUEST):
            self.variables |= {"CI": "true", "CARGO_INCREMENTAL": "0"}
        else:
            (self.home / ".gitconfig").write_text(f"[user]\nname = {name}\nemail = {name}@team.example\n")

    def git(self, folder: Path, *arguments: str | Path) -> str:
        return run("git", *arguments, cwd=folder, env=self.variables)


@dataclass(frozen=True)
class Job:
    """The commands that an actor runs in a checkout after a step."""

    step: int
    title: str
    actor: Actor
    checkout: Path
    commands: list[str]

    def run(self, command: str, *program: str | Path) -> subprocess.CompletedProcess[str]:
        """`program` is cargo, or what stands in its place."""
        return finished(*program, *COMMANDS[command], limit=LIMIT_SECONDS, cwd=self.checkout, env=self.actor.variables)

    def output(self, command: str, done: subprocess.CompletedProcess[str]) -> str:
        """What clippy, the tests or the built program printed."""
        if command == "clippy":
            return "\n".join(sorted({line for line in done.stderr.splitlines() if re.match(r"\S+:\d+:\d+: ", line)}))
        if command == "test":
            return re.sub(r"; finished in \S+", "", done.stdout)
        return run(self.checkout / "target/debug" / PROGRAM)
