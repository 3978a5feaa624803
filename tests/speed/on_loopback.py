"""The scenarios in which processors and disks set the pace."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import boxes
import peers
from bench import NEEDED, Builder, Variables
from link import Link
from processes import client_memory
from project import Project

ROUNDS = 5
# A warm build is not repeated once its rounds have taken this many seconds.
ENOUGH = 25


def cold(project: Project) -> None:
    """cold builds, and the box verifying one"""
    add = project.samples.add
    for _ in range(project.cold_rounds):
        # The box makes its costly second runs afterwards, since a team's box has cores of its own.
        project.uploaded_to = project.new_box()
        with boxes.started(project.uploaded_to, boxes.NO_RUNS) as box:
            add("box idle MiB", box.memory("VmRSS"))
            project.time_cargo()
            add("shippy cold", project.shippy.fresh(empty_store=True).build(box.principal("main", "--trusted")))
            add("box taking uploads, processor s", box.processor_seconds())
        add("shippy cold, no box", project.stranger.fresh(empty_store=True).build())
        project.warm_box()
        # The claims are all there before the box may run one.
        with boxes.started(verifier := project.new_box(), boxes.NO_RUNS) as box, client_memory() as peak:
            project.shippy.fresh().build(box.principal("fork"))
        add("claiming, client MiB", peak.mib)
        with boxes.started(verifier) as box:
            start = time.perf_counter()
            box.ctl("wait")
            add("box verifying", time.perf_counter() - start)
            add("box peak MiB", box.memory("VmHWM"))


def warm(project: Project) -> None:
    """new checkouts with a warm cache, beside the peers"""
    shippy, stranger, add = project.warm_shippy, project.stranger, project.samples.add

    def new_checkout(builder: Builder, variables: Variables = {}) -> Callable[[], float]:
        return lambda: builder.fresh(empty_store=builder is stranger).build(variables)

    with ExitStack() as stack:
        box = stack.enter_context(boxes.started(project.settled_box))
        near, link = box.principal("laptop"), stack.enter_context(Link(box.url, round_trip=0.030))
        builds = {
            "shippy warm": new_checkout(shippy),
            "shippy warm, needed": new_checkout(shippy, NEEDED),
            "shippy from the box": new_checkout(stranger, near),
            "shippy 30 ms away": new_checkout(stranger, near | {"SHIPPY_SERVER": link.url}),
        }
        for name in project.peers:
            peer = stack.enter_context(peers.peer(name, project.folder / name, project.source))
            peer.fresh().build()
            builds[f"{name} warm"] = new_checkout(peer)
        for _ in range(ROUNDS):
            for name, build in builds.items():
                if sum(project.samples.values[name]) < ENOUGH:
                    add(name, build())
        for name in ("shippy warm, needed", "shippy from the box"):
            with client_memory() as peak:
                builds[name]()
            add(f"{name}, client MiB", peak.mib)
        add("box peak MiB", box.memory("VmHWM"))


def edit(project: Project) -> None:
    """builds after no change, and after an edit"""
    project.cargo_cold()
    cargo, shippy, add = project.cargo, project.warm_shippy, project.samples.add
    shippy.fresh().build()
    with boxes.started(project.settled_box) as box:
        near = box.principal("editor")

        def take_turns(name: str, rounds: int, prepare: Callable[[Builder], Builder]) -> None:
            times = [(prepare(cargo).build(), prepare(shippy).build(near)) for _ in range(rounds)]
            for tool, seconds in zip(("cargo", "shippy"), zip(*times)):
                add(f"{tool} {name}", *seconds)

        take_turns("unchanged", 5 * ROUNDS, lambda builder: builder)
        take_turns("early edit", 2, Builder.edit)
        take_turns("edit", 2 * ROUNDS, Builder.edit)
        for _ in range(3):
            shippy.fresh().build({"SHIPPY_PRIME": "on"})
            while any((shippy.store / "v1/orders").iterdir()):
                time.sleep(0.1)
            add("shippy first edit", shippy.edit().build(near))
        add("box peak MiB", box.memory("VmHWM"))
