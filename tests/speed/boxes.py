"""Starts a box, and measures it."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import processes
from bench import PROGRAMS, Variables, run

# A box with this configuration runs nothing, and so leaves the processors to the client.
NO_RUNS = "exec.local = false"
# In seconds. The box keeps its staging copies for a minute, so a shorter calm does not show that it has settled.
CALM, SETTLING_LIMIT, LOOK_EVERY = 75, 1800, 5
# An idle box uses less than this share of one processor.
IDLE_LOAD = 0.01


class Box:
    def __init__(self, folder: Path, process: int, url: str) -> None:
        self.folder, self.process, self.url = folder, process, url

    def ctl(self, *arguments: str) -> str:
        return run(PROGRAMS / "shippyctl", "--socket", self.folder / "control.sock", *arguments)

    def principal(self, name: str, *options: str) -> Variables:
        self.ctl("principal", "add", name, *options)
        return {"SHIPPY_SERVER": self.url, "SHIPPY_TOKEN": self.ctl("token", "new", name)}

    def daemons(self) -> list[int]:
        """With their supervisor."""
        return [self.process, *(process for process, _ in processes.descendants(self.process))]

    def memory(self, field: str) -> float:
        return sum(processes.memory(daemon, field) for daemon in self.daemons())

    def processor_seconds(self) -> float:
        return sum(map(processes.processor_seconds, self.daemons()))

    def raw_bytes(self) -> int:
        """Of all blobs, uncompressed."""
        return int(json.loads(self.ctl("--json", "status"))["bytes"])

    def disk_bytes(self) -> int:
        """The blocks of everything but the toolchains, so with the index and with anything left staged."""
        command = ["du", "--summarize", "--block-size=1", "--exclude=./toolchains"]
        # du fails if a file goes while it counts, but still gives the total.
        return int(subprocess.run(command, cwd=self.folder, capture_output=True).stdout.split()[0])

    def settle(self) -> None:
        """Waits for the work that a box does when idle: until its disk use is constant and it uses no processor."""
        start = last_busy = time.monotonic()
        disk, seconds = 0, 0.0
        while time.monotonic() - last_busy < CALM:
            if time.monotonic() - start > SETTLING_LIMIT:
                sys.exit(f"the box is still busy after {SETTLING_LIMIT} seconds")
            disk_before, seconds_before = disk, seconds
            disk, seconds = self.disk_bytes(), self.processor_seconds()
            if disk != disk_before or seconds - seconds_before > IDLE_LOAD * LOOK_EVERY:
                last_busy = time.monotonic()
            time.sleep(LOOK_EVERY)


@contextmanager
def started(folder: Path, configuration: str = "") -> Iterator[Box]:
    file = folder.with_suffix(".toml")
    file.write_text(configuration)
    command: list[str | Path] = [PROGRAMS / "shippy-box", folder, "--listen", "127.0.0.1:0", "--config", file]
    with open(log := folder.with_suffix(".log"), "a") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            try:
                assert process.stdout
                if not (url := process.stdout.readline().removeprefix("ready ").strip()):
                    sys.exit(f"the box did not start:\n{log.read_text()[-3000:]}")
                yield Box(folder, process.pid, url)
            finally:
                process.terminate()


@contextmanager
def copy_of(folder: Path) -> Iterator[Box]:
    """Starts a copy of a stopped box, so that what a build uploads does not reach later builds. It runs nothing."""
    copy = folder.with_name(f"{folder.name}-copy")
    run("cp", "--archive", folder, copy)
    try:
        with started(copy, NO_RUNS) as box:
            yield box
    finally:
        shutil.rmtree(copy)
