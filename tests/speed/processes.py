"""Reads the memory and processor time of running processes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def memory(process: int, field: str) -> float:
    """In MiB. Nothing for a process that has ended."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def processor_seconds(process: int) -> float:
    """With those of its children that have ended. Nothing for a process that has ended."""
    try:
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    # utime, stime, cutime and cstime: see proc_pid_stat(5).
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def descendants(process: int) -> list[tuple[int, str]]:
    """Each with its name."""
    try:
        listed = [file.read_text() for file in Path(f"/proc/{process}/task").glob("*/children")]
        children = [(int(it), Path(f"/proc/{it}/comm").read_text().strip()) for it in " ".join(listed).split()]
    except OSError:
        return []
    return children + [further for child, _ in children for further in descendants(child)]


@dataclass
class Peak:
    mib: float = 0


@contextmanager
def client_memory(interval: float = 0.005) -> Iterator[Peak]:
    """The most that any one shippy process has during the block. Looking often slows a build."""
    peak, ended = Peak(), threading.Event()

    def watch() -> None:
        while not ended.wait(interval):
            clients = (process for process, name in descendants(os.getpid()) if name == "shippy")
            peak.mib = max([peak.mib, *(memory(process, "VmHWM") for process in clients)])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()
