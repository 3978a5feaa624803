"""The team on shippy and one box. Units are counted from shippy's own record of each build."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import background
import boxes
from actors import CARGO_LAPTOP, CI, GUEST, LAPTOP, Actor, Job
from bench import SHIPPY, run
from ledger import Unit, Work

OUTCOMES = ["local", "box", "remote", "ran", "bypassed"]


class Shippy:
    def __init__(self, box: boxes.Box, actors: dict[str, Actor]) -> None:
        self.box = box
        actors[CI].variables |= box.principal(CI, "--trusted")
        actors[GUEST].variables["SHIPPY_SERVER"] = box.url
        actors[LAPTOP].variables |= box.principal(LAPTOP)
        plain = actors[CARGO_LAPTOP]
        share = ["--share", str(plain.projects)] if "--share" in run(SHIPPY, "setup", "--help") else []
        run(SHIPPY, "setup", *share, cwd=plain.home, env=plain.variables | box.principal(CARGO_LAPTOP))
        del plain.variables["SHIPPY_DIR"]

    def prepare(self, job: Job) -> None:
        # An upload may still be on its way, and become a claim.
        background.wait_until_idle(self.box.process)
        self.box.ctl("wait")
        if job.actor.name == GUEST:
            shutil.rmtree(job.actor.store, ignore_errors=True)
            self.verb(job, "auth", "--guest")

    def run(self, job: Job, command: str) -> tuple[subprocess.CompletedProcess[str], Work]:
        is_plain = job.actor.name == CARGO_LAPTOP
        done = job.run(command, "cargo" if is_plain else SHIPPY)
        for warning in re.findall("shippy: warning: .*", done.stderr):
            print(warning, file=sys.stderr)
        # When plain cargo finds everything fresh, the last build that shippy knows is an earlier one.
        if not (started := set(re.findall(r"^ +(?:Compiling|Checking) (\S+)", done.stderr, re.MULTILINE))):
            return done, Work(0, [])
        if is_plain:
            background.wait_until_idle(self.box.process)
        build = json.loads(self.verb(job, "explain", "--all", "--json"))
        ran = [
            Unit(unit["package"], unit["kind"], "; ".join(filter(None, [cause["cause"], unit["reason"]])))
            for cause in build["causes"]
            for unit in cause["units"]
        ]
        work = Work(sum(build["counts"][outcome] for outcome in OUTCOMES), ran)
        if build["folder"] != str(job.checkout) or work.asked < len(started) or {it.package for it in ran} - started:
            sys.exit(f"shippy explain does not describe this build:\n{done.stderr}\n{build}")
        return done, work

    def verb(self, job: Job, *arguments: str) -> str:
        return run(SHIPPY, *arguments, cwd=job.checkout, env=job.actor.variables)


@contextmanager
def started(folder: Path, actors: dict[str, Actor]) -> Iterator[Shippy]:
    with background.adopted(), boxes.started(folder / "box", "access.guests = true") as box:
        yield Shippy(box, actors)
