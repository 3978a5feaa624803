"""What teams use without a build cache: a compressed archive of the target directory."""

import os
import shutil
import time
from pathlib import Path

from bench import run


def pack(checkout: Path, archive: Path) -> None:
    pipeline = 'tar -cf - --exclude=target/debug/incremental target | zstd -3 --long=30 >"$0"'
    run("bash", "-o", "pipefail", "-c", pipeline, archive, cwd=checkout)


def time_unpacking(archive: Path) -> float:
    """In seconds."""
    (folder := archive.with_name("unpacked")).mkdir()
    os.sync()
    start = time.perf_counter()
    run("bash", "-o", "pipefail", "-c", 'zstd -d --long=30 <"$0" | tar -xf -', archive, cwd=folder)
    seconds = time.perf_counter() - start
    shutil.rmtree(folder)
    return seconds
