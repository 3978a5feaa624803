"""The team on another cache. Units are counted from the programs that strace sees start.

All four actors use one local store, which is never emptied. It stands for a remote cache that everyone may write to.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from actors import Actor, Job
from bench import run
from ledger import Unit, Work

NAMES = ["sccache", "mbx"]
STRACE = ["strace", "-ff", "--seccomp-bpf", "--trace=execve", "--successful-only", "-qq", "-v", "-xx", "-s", "65536"]
# sccache's server starts the compilers, so it runs under strace too.
WITH_SERVER = '"$RUSTC_WRAPPER" --start-server >&2 && "$@"; status=$?; "$RUSTC_WRAPPER" --stop-server >&2; exit $status'


class Execution:
    """One call of `execve`."""

    def __init__(self, line: str) -> None:
        [program], self.arguments, variables = (
            [os.fsdecode(bytes.fromhex(it.replace("\\x", ""))) for it in re.findall('"([^"]*)"', part)]
            for part in line.split("[")[:3]
        )
        self.program = Path(program)
        self.variables = {name: value for name, _, value in (it.partition("=") for it in variables)}

    def values(self, option: str) -> list[str]:
        words = [word for argument in self.arguments for word in argument.split("=", 1)]
        return [part for name, value in zip(words, words[1:]) if name == option for part in value.split(",")]

    def kind(self) -> str | None:
        """As in shippy's report. Nothing for what is not a unit, such as a query or a build script's probe."""
        if re.match("build.script.build", self.program.name):
            return "build-script-run"
        crate, emitted = self.variables.get("CARGO_CRATE_NAME"), {it.split("=")[0] for it in self.values("--emit")}
        if self.values("--crate-name") != [crate] or self.values("--print") or not {"link", "metadata"} & emitted:
            return None
        if crate == "build_script_build":
            return "build-script"
        if "link" not in emitted:
            return "clippy" if any(it.endswith("clippy-driver") for it in self.arguments) else "check"
        if "--test" in self.arguments:
            return "test"
        return {"proc-macro": "macro", "bin": "binary"}.get(self.values("--crate-type")[0], "library")


class Peer:
    def __init__(self, program: Path, folder: Path, actors: dict[str, Actor]) -> None:
        self.traces = folder / "traces"
        self.compilers = Path(run("rustc", "--print", "sysroot", cwd=folder)).resolve() / "bin"
        is_wrapper = program.name == "sccache"
        self.cargo: list[str | Path] = ["sh", "-c", WITH_SERVER, "sh", "cargo"] if is_wrapper else [program]
        for actor in actors.values():
            actor.variables |= dict.fromkeys(("SCCACHE_DIR", "MBX_CACHE_DIR"), folder / "store")
            if is_wrapper:
                actor.variables["RUSTC_WRAPPER"] = program

    def prepare(self, job: Job) -> None:
        shutil.rmtree(self.traces, ignore_errors=True)

    def run(self, job: Job, command: str) -> tuple[subprocess.CompletedProcess[str], Work]:
        (traces := self.traces / command).mkdir(parents=True)
        done = job.run(command, *STRACE, "--output", traces / "process", *self.cargo)
        # A unit passes through several programs, and a cache may start its compiler more than once.
        asked: dict[tuple[Unit, bool], bool] = {}
        for execution in executions(traces):
            if kind := execution.kind():
                key = Unit(execution.variables["CARGO_PKG_NAME"], kind), "--test" in execution.arguments
                asked[key] = asked.get(key, False) or self.does_the_work(execution.program)
        return done, Work(len(asked), [unit for (unit, _), has_run in asked.items() if has_run])

    def does_the_work(self, program: Path) -> bool:
        """Whether it is a real compiler or build script. mbx renames a script, and puts a launcher in its place."""
        if program.name.startswith("build"):
            return program.suffix == ".mbx-real" or not any(program.parent.glob("*.mbx-real"))
        return program.parent.resolve() == self.compilers


def executions(traces: Path) -> Iterator[Execution]:
    for file in sorted(traces.iterdir()):
        yield from (Execution(line) for line in file.read_text().splitlines() if line.startswith("execve("))
