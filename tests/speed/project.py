"""One project's set-up. Each step is done when a scenario first needs it, and only once."""

from functools import cached_property
from pathlib import Path

import bench
import boxes
import tarball
from bench import SHIPPY, Builder
from figures import Samples
from link import MBIT

ORDINARY_RATE = 100 * MBIT


class Project:
    def __init__(self, crate: str, folder: Path, peers: list[str], cold_rounds: int) -> None:
        self.folder, self.peers, self.cold_rounds = folder, peers, cold_rounds
        self.source = bench.unpack(crate, folder / "source")
        self.samples = Samples()
        self.cargo = Builder(folder / "cargo", self.source, "cargo")
        # `shippy` keeps the local store of its cold build. `stranger` always starts with an empty one.
        self.shippy = Builder(folder / "shippy", self.source, SHIPPY)
        self.stranger = Builder(folder / "stranger", self.source, SHIPPY)
        # The folder of the box that has `shippy`'s cold build. A scenario that measures such a build sets it.
        self.uploaded_to: Path | None = None
        self.finished_boxes: set[Path] = set()
        self.box_count = 0

    def new_box(self) -> Path:
        self.box_count += 1
        return self.folder / f"box-{self.box_count}"

    def time_cargo(self) -> None:
        self.samples.add("cargo cold", self.cargo.fresh().build())

    def cargo_cold(self) -> float:
        """In seconds. Leaves `cargo` in a built checkout."""
        if "cargo cold" not in self.samples.values:
            self.time_cargo()
        return self.samples.figures()["cargo cold"]

    def measure_tarball(self) -> None:
        if (archive := self.folder / "target.tar.zst").exists():
            return
        self.cargo_cold()
        tarball.pack(self.cargo.checkout, archive)
        size, unpacking = archive.stat().st_size, [tarball.time_unpacking(archive) for _ in range(3)]
        self.samples.add("tarball 100 Mbit/s, MiB down", size / bench.MIB)
        self.samples.add("tarball 100 Mbit/s", *(size / ORDINARY_RATE + seconds for seconds in unpacking))

    def warm_box(self) -> Path:
        """The folder of a stopped box that has a trusted build, and has done the second runs that it left."""
        if not self.uploaded_to:
            self.uploaded_to = self.new_box()
            with boxes.started(self.uploaded_to, boxes.NO_RUNS) as box:
                self.shippy.fresh(empty_store=True).build(box.principal("main", "--trusted"))
        if self.uploaded_to not in self.finished_boxes:
            with boxes.started(self.uploaded_to) as box:
                box.ctl("wait")
                outcomes = self.stranger.fresh(empty_store=True).outcomes(box.principal("reader"))
                self.samples.add("units run after a trusted build", len(outcomes) - outcomes.count("box"))
            self.finished_boxes.add(self.uploaded_to)
        return self.uploaded_to

    @cached_property
    def settled_box(self) -> Path:
        """The warm box, after the work that it does when idle, which would otherwise compete with timed builds."""
        with boxes.started(folder := self.warm_box()) as box:
            box.ctl("wait")
            box.settle()
            self.samples.add("box raw MiB", box.raw_bytes() / bench.MIB)
            self.samples.add("box disk MiB", box.disk_bytes() / bench.MIB)
            self.samples.add("box peak MiB", box.memory("VmHWM"))
        return folder

    @cached_property
    def warm_shippy(self) -> Builder:
        """With everything in its local store."""
        self.warm_box()
        # This build makes the costly second runs, as idle time would have.
        self.shippy.fresh().build()
        return self.shippy
