"""Decides which units were needless, from what the team has built. It knows nothing of any tool's keys."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from actors import LAPTOPS, Job
from workspace import MEMBERS


@dataclass(frozen=True)
class Unit:
    """A compilation, or a run of a build script, that really ran."""

    package: str
    # As in shippy's report.
    kind: str
    # The tool's own.
    reason: str = ""


@dataclass(frozen=True)
class Work:
    """Of one cargo command."""

    # The units that cargo did not find fresh.
    asked: int
    ran: list[Unit]


@dataclass(frozen=True)
class Identity:
    """The kind stands for the target and for cargo's arguments, since a package has one target beside its script.

    Clippy checks a target both with and without its tests. Those two always run together, and have one identity.
    """

    package: str
    kind: str
    sources: str


@dataclass(frozen=True)
class Needless:
    job: Job
    command: str
    unit: Unit
    built_in: Job

    def __str__(self) -> str:
        what = f"step {self.job.step}, {self.job.actor.name}, {self.command}: {self.unit.package} ({self.unit.kind})"
        reason = f": {self.unit.reason}" if self.unit.reason else ""
        return f"{what}, which {self.built_in.actor.name} built in step {self.built_in.step}{reason}"


class Ledger:
    def __init__(self) -> None:
        self.asked, self.ran = 0, 0
        self.needless: list[Needless] = []
        self.shared: dict[Identity, Job] = {}
        self.private: dict[tuple[Path, Identity], Job] = {}
        # The digests that a package has had in a checkout.
        self.versions: dict[tuple[Path, str], set[str]] = defaultdict(set)

    def add(self, job: Job, command: str, digests: dict[str, str], work: Work) -> None:
        self.asked += work.asked
        self.ran += len(work.ran)
        for package, digest in digests.items():
            self.versions[job.checkout, package].add(digest)
        identities = [Identity(unit.package, unit.kind, digests[unit.package]) for unit in work.ran]
        for unit, identity in zip(work.ran, identities):
            if earlier := self.shared.get(identity) or self.private.get((job.checkout, identity)):
                self.needless.append(Needless(job, command, unit, earlier))
        for identity in identities:
            if self.is_incremental(job, identity.package):
                self.private.setdefault((job.checkout, identity), job)
            else:
                self.shared.setdefault(identity, job)

    def is_incremental(self, job: Job, package: str) -> bool:
        """A laptop compiles a workspace crate incrementally once it, or a dependency, has changed in that checkout."""
        return job.actor.name in LAPTOPS and package in MEMBERS and len(self.versions[job.checkout, package]) > 1

    def share(self) -> float:
        return len(self.needless) / self.asked
