"""The other caches that shippy is compared with."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import TOP, Builder, run

PEERS = {
    "mbx": ["mbx@1.29.1", "--locked"],
    "kache": ["kache@2.0.0"],
    "sccache": ["sccache@0.19.0", "--locked", "--no-default-features"],
}
STOP_DAEMON = {"kache": ["daemon", "stop"], "sccache": ["--stop-server"]}
ROOT = TOP / "target/peers"


def install(name: str) -> None:
    if not (ROOT / "bin" / name).exists():
        run("cargo", "install", "--root", ROOT, *PEERS[name])


@contextmanager
def peer(name: str, home: Path, source: Path) -> Iterator[Builder]:
    program = ROOT / "bin" / name
    builder = Builder(home, source, program) if name == "mbx" else Builder(home, source, "cargo", RUSTC_WRAPPER=program)
    try:
        yield builder
    finally:
        if name in STOP_DAEMON:
            subprocess.run([program, *STOP_DAEMON[name]], env=builder.variables, capture_output=True)
