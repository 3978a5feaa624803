"""Waits for the processes that outlive a build, such as the agent that uploads for plain cargo."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import processes

PR_SET_CHILD_SUBREAPER = 36
# In seconds.
CALM, LOOK_EVERY, LIMIT = 0.5, 0.05, 300


def descendants() -> list[int]:
    return [process for process, _ in processes.descendants(os.getpid())]


@contextmanager
def adopted() -> Iterator[None]:
    """Makes orphans children of this process, so that it can watch them, and ends those that are left."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) != 0:
        sys.exit("cannot become a subreaper")
    try:
        yield
    finally:
        for process in descendants():
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def is_working(process: int) -> bool:
    """On a loaded machine a thread can be runnable for long, and yet use no processor time."""
    try:
        threads = [file.read_text() for file in Path(f"/proc/{process}/task").glob("*/stat")]
    except OSError:
        return True
    return any(stat.rpartition(")")[2].split()[0] in "RD" for stat in threads)


def wait_until_idle(box: int) -> None:
    """Until neither the box nor any orphan has worked for a while. `box` is the one child that is not an orphan."""
    start = last_busy = time.monotonic()
    seconds = 0.0
    while time.monotonic() - last_busy < CALM:
        if time.monotonic() - start > LIMIT:
            sys.exit(f"the box or a background process is still busy after {LIMIT} seconds")
        time.sleep(LOOK_EVERY)
        watched = descendants()
        before, seconds = seconds, sum(map(processes.processor_seconds, watched))
        if seconds != before or any(map(is_working, watched)):
            last_busy = time.monotonic()
        for process in set(watched) - {box}:
            with suppress(ChildProcessError):
                os.waitpid(process, os.WNOHANG)
