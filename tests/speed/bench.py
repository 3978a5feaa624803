"""What the timed commands share: installed programs, checkouts, a box, and memory readings."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
PROGRAMS = TOP / "target/release"
MIB = 1 << 20


def finished(*command, **options) -> subprocess.CompletedProcess:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done


def run(*command, **options) -> str:
    return finished(*command, **options).stdout.strip()


@contextmanager
def scratch():
    """A temporary folder that the box's accounts can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def build_shippy() -> None:
    run("cargo", "build", "--release", "--locked", "--target-dir", TOP / "target", cwd=TOP)


def unpack(crate: str, folder: Path) -> Path:
    """A published crate as a checkout, with its dependencies downloaded."""
    run("cargo", "info", crate, cwd="/")
    cache = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")) / "registry/cache"
    folder.mkdir(parents=True)
    archive = next(cache.glob(f"*/{crate.replace('@', '-')}.crate"))
    run("tar", "-xf", archive, "--strip-components=1", "--touch", cwd=folder)
    run("cargo", "fetch", "--locked", "--target", run("rustc", "--print", "host-tuple"), cwd=folder)
    return folder


class Builder:
    """One tool with its own store, and the checkout that it is working in."""

    def __init__(self, home: Path, source: Path, program, **variables) -> None:
        self.home, self.source, self.program = home, source, program
        self.store, self.checkout, self.count = home / "store", home / "none", 0
        stores = ("SHIPPY_DIR", "MBX_CACHE_DIR", "KACHE_CACHE_DIR", "SCCACHE_DIR")
        self.variables = {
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

    def build(self, warnings: int | None = None, **variables) -> float:
        """In seconds. `warnings` is how many shippy must give."""
        os.sync()
        start = time.perf_counter()
        done = finished(self.program, "build", "--locked", "--offline", cwd=self.checkout, env=self.variables | variables)
        seconds = time.perf_counter() - start
        assert warnings in (None, done.stderr.count("shippy: warning:")), done.stderr
        return seconds

    def outcomes(self, **variables) -> list[str]:
        self.build(SHIPPY_REPORT=self.home / "report.json", **variables)
        return [unit["outcome"] for unit in json.loads((self.home / "report.json").read_text())["units"]]


def memory(process, field: str) -> float:
    """In MiB. Nothing for a process that has ended."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def descendants(process: int) -> list[tuple[int, str]]:
    """Each with its name."""
    try:
        listed = [file.read_text() for file in Path(f"/proc/{process}/task").glob("*/children")]
        children = [(int(it), Path(f"/proc/{it}/comm").read_text().strip()) for it in " ".join(listed).split()]
    except OSError:
        return []
    return children + [further for child, _ in children for further in descendants(child)]


def peak_of_client(work) -> float:
    """The most MiB that any one shippy process had while `work` ran. Looking takes time."""
    peak, running = 0.0, ThreadPoolExecutor().submit(work)
    while not running.done():
        ours = (process for process, name in descendants(os.getpid()) if name == "shippy")
        peak = max([peak, *(memory(process, "VmHWM") for process in ours)])
        time.sleep(0.005)
    running.result()
    return peak


class Box:
    def __init__(self, folder: Path, process: subprocess.Popen) -> None:
        self.folder, self.process = folder, process
        self.url = process.stdout.readline().removeprefix("ready ").strip() or sys.exit("the box did not start")

    def ctl(self, *arguments) -> str:
        return run(PROGRAMS / "shippyctl", "--socket", self.folder / "control.sock", *arguments)

    def principal(self, name: str, *options) -> dict[str, str]:
        self.ctl("principal", "add", name, *options)
        return {"SHIPPY_SERVER": self.url, "SHIPPY_TOKEN": self.ctl("token", "new", name)}

    def memory(self, field: str) -> float:
        """Of the supervisor and all daemons, while nothing runs."""
        return sum(memory(it, field) for it, _ in [(self.process.pid, ""), *descendants(self.process.pid)])


@contextmanager
def box(folder: Path, configuration: str = ""):
    file = folder.with_suffix(".toml")
    file.write_text(configuration)
    command = [PROGRAMS / "shippy-box", folder, "--listen", "127.0.0.1:0", "--config", file]
    with open(folder.with_suffix(".log"), "a") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield Box(folder, process)
            finally:
                process.terminate()
