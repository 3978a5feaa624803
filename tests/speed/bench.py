"""What the timed commands share: shippy's programs, checkouts, and timed builds."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TOP = Path(__file__).resolve().parents[2]
# The variable PROGRAMS names a folder of programs that are already built. The builds under test must not inherit it.
PREBUILT = os.environ.pop("PROGRAMS", "")
PROGRAMS = Path(PREBUILT).resolve() if PREBUILT else TOP / "target/release"
SHIPPY = PROGRAMS / "shippy"
MIB = 1 << 20

Variables = dict[str, str | Path]
NEEDED: Variables = {"SHIPPY_FETCH": "needed"}


def finished(*command: str | Path, limit: float | None = None, **options: Any) -> subprocess.CompletedProcess[str]:
    """After `limit` seconds, kills the command and its children, and raises `TimeoutExpired`."""
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **streams, **options) as process:
        try:
            output, errors = process.communicate(timeout=limit)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode != 0:
        sys.exit(f"{command} failed:\n{errors[-3000:]}")
    return subprocess.CompletedProcess(command, 0, output, errors)


def run(*command: str | Path, **options: Any) -> str:
    return finished(*command, **options).stdout.strip()


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder that the box's accounts can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def build_shippy() -> None:
    if not PREBUILT:
        run("cargo", "build", "--release", "--locked", "--target-dir", TOP / "target", cwd=TOP)


def crate_archive(crate: str) -> Path:
    """Of a NAME@VERSION that cargo has downloaded."""
    cache = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")) / "registry/cache"
    return next(cache.glob(f"*/{crate.replace('@', '-')}.crate"))


def fetch(checkout: Path) -> None:
    run("cargo", "fetch", "--locked", "--target", run("rustc", "--print", "host-tuple"), cwd=checkout)


def unpack(crate: str, folder: Path) -> Path:
    """A published crate as a checkout, with its dependencies downloaded."""
    run("cargo", "info", crate, cwd="/")
    folder.mkdir(parents=True)
    run("tar", "-xf", crate_archive(crate), "--strip-components=1", "--touch", cwd=folder)
    fetch(folder)
    return folder


class Builder:
    """One tool with its own store, and the checkout that it is working in."""

    def __init__(self, home: Path, source: Path, program: str | Path, **variables: str | Path) -> None:
        self.home, self.source, self.program = home, source, program
        self.store, self.checkout, self.count = home / "store", home / "none", 0
        stores = ("SHIPPY_DIR", "MBX_CACHE_DIR", "KACHE_CACHE_DIR", "SCCACHE_DIR")
        self.variables: Variables = {
            **{name: value for name, value in os.environ.items() if name != "CI" and "SHIPPY" not in name},
            **dict.fromkeys(stores, self.store),
            **{f"XDG_{kind}_HOME": home / kind for kind in ("CACHE", "CONFIG", "DATA", "STATE")},
            "SCCACHE_SERVER_UDS": home / "socket",
            "SHIPPY_PRIME": "off",
            # As in CI. A script that runs git would read the user's own files, and so not be shared.
            **dict.fromkeys(("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"), os.devnull),
            **variables,
        }

    def fresh(self, empty_store: bool = False, keep_old: bool = False) -> "Builder":
        """Moves to a checkout at a path that no build has seen."""
        if not keep_old:
            for folder in ((self.checkout / "target").resolve(), self.checkout):
                shutil.rmtree(folder, ignore_errors=True)
        if empty_store:
            shutil.rmtree(self.store, ignore_errors=True)
        self.count += 1
        self.checkout = shutil.copytree(self.source, self.home / f"checkout-{self.count}", symlinks=True)
        return self

    def edit(self) -> "Builder":
        """Adds a function to the root file of the project's library, or else of its program."""
        described = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=self.checkout))
        targets = described["packages"][0]["targets"]
        root = next(it for kind in ("lib", "bin") for it in targets if kind in it["kind"])
        self.count += 1
        with open(root["src_path"], "a") as file:
            print(f"#[allow(dead_code)] fn added_{self.count}() {{}}", file=file)
        return self

    def build(self, variables: Variables = {}, warnings: int | None = None, limit: float | None = None) -> float:
        """In seconds. `warnings` is how many shippy must give, and `limit` is as for `finished`."""
        os.sync()
        start = time.perf_counter()
        command = self.program, "build", "--locked", "--offline"
        done = finished(*command, limit=limit, cwd=self.checkout, env=self.variables | variables)
        seconds = time.perf_counter() - start
        given = [line for line in done.stderr.splitlines() if "shippy: warning:" in line]
        assert warnings in (None, len(given)), done.stderr
        if given and warnings is None:
            print(*given, sep="\n", file=sys.stderr)
        return seconds

    def reported_build(self, variables: Variables, limit: float | None = None) -> tuple[float, list[str]]:
        """The seconds, and the outcome of each unit."""
        report = self.home / "report.json"
        report.unlink(missing_ok=True)
        seconds = self.build(variables | {"SHIPPY_REPORT": report}, limit=limit)
        return seconds, [unit["outcome"] for unit in json.loads(report.read_text())["units"]]

    def outcomes(self, variables: Variables) -> list[str]:
        return self.reported_build(variables)[1]
