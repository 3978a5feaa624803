"""The scenarios in which the network sets the pace. Every build starts with an empty local store."""

import shutil
from subprocess import TimeoutExpired

import boxes
import lockfile
from bench import MIB, NEEDED, SHIPPY, Builder, Variables
from link import MBIT, Link
from processes import client_memory
from project import ORDINARY_RATE, Project
from targets import slow_link_allowance

ROUNDS = 3
# Seconds between looks at the memory of a build that is also timed.
SELDOM = 0.1


def measure(
    project: Project, name: str, builder: Builder, link: Link, variables: Variables, limit: float | None = None
) -> None:
    """One build. If it is stopped at `limit`, that counts as its time."""
    add = project.samples.add
    builder.fresh(empty_store=True)
    with link, client_memory(SELDOM) as peak:
        try:
            seconds, outcomes = builder.reported_build(variables | {"SHIPPY_SERVER": link.url}, limit)
        except TimeoutExpired as stopped:
            seconds, outcomes = stopped.timeout, None
    add(name, seconds)
    if limit:
        add(f"{name}, stopped", outcomes is None)
    if outcomes is not None:
        add(f"{name}, units compiled", len(outcomes) - outcomes.count("box") - outcomes.count("local"))
    add(f"{name}, MiB down", link.down.bytes / MIB)
    add(f"{name}, MiB up", link.up.bytes / MIB)
    add(f"{name}, client MiB", peak.mib)


def upload(project: Project) -> None:
    """what a trusted and an untrusted cold build send to an empty box"""
    project.measure_tarball()
    project.uploaded_to = project.new_box()
    with boxes.started(project.uploaded_to, boxes.NO_RUNS) as box:
        main = box.principal("main", "--trusted")
        measure(project, "trusted cold", project.shippy, Link(box.url, ORDINARY_RATE), main)
    with boxes.started(project.new_box(), boxes.NO_RUNS) as box:
        measure(project, "untrusted cold", project.stranger, Link(box.url, ORDINARY_RATE), box.principal("fork"))
    shutil.rmtree(box.folder)


def link(project: Project) -> None:
    """a warm box at 100 Mbit/s, beside the tarball; and the box's disk"""
    project.measure_tarball()
    fetches: dict[str, Variables] = {"shippy 100 Mbit/s": {}, "needed 100 Mbit/s": NEEDED}
    for _ in range(ROUNDS):
        for name, fetch in fetches.items():
            with boxes.copy_of(project.settled_box) as box:
                measure(project, name, project.stranger, Link(box.url, ORDINARY_RATE), box.principal("job") | fetch)
                project.samples.add("box peak MiB", box.memory("VmHWM"))


def slow(project: Project) -> None:
    """a warm box at 10 Mbit/s and at 100 KB/s, beside cold cargo"""
    limit = 2 * slow_link_allowance(project.cargo_cold())
    for _ in range(project.cold_rounds):
        for name, rate in {"shippy 10 Mbit/s": 10 * MBIT, "shippy 100 KB/s": 100e3}.items():
            with boxes.copy_of(project.settled_box) as box:
                measure(project, name, project.stranger, Link(box.url, rate), box.principal("job"), limit)


def bump(project: Project) -> None:
    """one dependency bumped in the lock file, with the box nearby and 30 ms away"""
    source = shutil.copytree(project.source, project.folder / "bumped-source", symlinks=True)
    if not (change := lockfile.bump(source)):
        return print("  skipped: no dependency can move alone to a newer version")
    print(f"  bumped {change}")
    builder = Builder(project.folder / "bumped", source, SHIPPY)
    for _ in range(ROUNDS):
        for name, round_trip in {"bumped nearby": 0, "bumped 30 ms away": 0.030}.items():
            with boxes.copy_of(project.settled_box) as box:
                measure(project, name, builder, Link(box.url, round_trip=round_trip), box.principal("job"))
