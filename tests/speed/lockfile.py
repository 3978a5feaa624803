"""Bumps one dependency in a checkout's lock file."""

import re
import subprocess
import tomllib
from pathlib import Path

from bench import crate_archive, fetch, finished, run


def built(checkout: Path, *options: str) -> set[str]:
    """The packages in the graph of `cargo build`, as NAME@VERSION."""
    tree = run("cargo", "tree", "--locked", "--edges=normal,build", "--prefix=none", *options, cwd=checkout)
    return {f"{name}@{version}" for name, version in re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE)}


def locked(text: str) -> set[tuple[str, str]]:
    return {(package["name"], package["version"]) for package in tomllib.loads(text)["package"]}


def bump(checkout: Path) -> str | None:
    """Says what it changed. Nothing if no dependency can move alone to a newer version.

    Compile times vary, so it takes the dependency with the fewest dependents, and of those the smallest.
    """
    offered = finished("cargo", "update", "--dry-run", "--color=never", cwd=checkout).stderr
    newer = {f"{name}@{old}": new for name, old, new in re.findall(r"Updating (\S+) v(\S+) -> v(\S+)", offered)}

    def cost(package: str) -> tuple[int, int]:
        return len(built(checkout, "--invert", package)), crate_archive(package).stat().st_size

    file = checkout / "Cargo.lock"
    before = file.read_text()
    for package in sorted(newer.keys() & built(checkout), key=cost):
        # This fails, and changes nothing, if a dependent does not allow the version.
        subprocess.run(["cargo", "update", package, "--precise", newer[package]], cwd=checkout, capture_output=True)
        if len(locked(before) ^ locked(file.read_text())) == 2:
            fetch(checkout)
            return f"{package} to {newer[package]}"
        file.write_text(before)
    return None
