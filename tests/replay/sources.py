"""Reads and digests a checkout's sources."""

import hashlib
import tomllib
from functools import cache

from actors import Job

# By path in the checkout.
Files = dict[str, bytes]


def read(job: Job) -> Files:
    return {name: (job.checkout / name).read_bytes() for name in job.actor.git(job.checkout, "ls-files").splitlines()}


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def digests(files: Files) -> dict[str, str]:
    """For each package, of its sources and those of all its dependencies. A registry's package has a checksum."""
    packages = {package["name"]: package for package in tomllib.loads(files["Cargo.lock"].decode())["package"]}

    @cache
    def of(name: str) -> str:
        own = [file for file in files.items() if file[0].startswith(f"crates/{name}/")]
        return digest(packages[name].get("checksum") or own, *map(of, packages[name].get("dependencies", [])))

    return {name: of(name) for name in packages}
