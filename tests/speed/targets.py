"""What shippy aims for. Each target compares figures from one run."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from figures import Figures
from peers import PEERS

Formula = Callable[[Figures], float]


def ratio(name: str, other: str) -> Formula:
    return lambda got: got[name] / got[other]


def difference(name: str, other: str, scale: float = 1) -> Formula:
    return lambda got: scale * (got[name] - got[other])


def against_fastest_peer(name: str) -> Formula:
    def formula(got: Figures) -> float:
        if not (times := [got[f"{peer} warm"] for peer in PEERS if f"{peer} warm" in got]):
            raise KeyError("no peer was timed")
        return got[name] / min(times)

    return formula


def slow_link_allowance(cargo_cold: float) -> float:
    """The most seconds that a build over a slow link should take."""
    return 1.1 * cargo_cold + 3


def against_allowance(name: str) -> Formula:
    return lambda got: got[name] / slow_link_allowance(got["cargo cold"])


def client_memory(got: Figures) -> float:
    if not (peaks := [figure for name, figure in got.items() if name.endswith("client MiB")]):
        raise KeyError("no client was watched")
    return max(peaks)


# Each with the most that its figure may be.
TARGETS: list[tuple[str, Formula, float]] = [
    ("warm / fastest peer", against_fastest_peer("shippy warm"), 0.5),
    ("warm, needed / mbx", ratio("shippy warm, needed", "mbx warm"), 0.4),
    ("from the box / fastest peer", against_fastest_peer("shippy from the box"), 1),
    ("30 ms away, seconds more", difference("shippy 30 ms away", "shippy from the box"), 1),
    ("100 Mbit/s, bytes / tarball", ratio("shippy 100 Mbit/s, MiB down", "tarball 100 Mbit/s, MiB down"), 1.25),
    ("100 Mbit/s, time / tarball", ratio("shippy 100 Mbit/s", "tarball 100 Mbit/s"), 1.2),
    ("needed, bytes / tarball", ratio("needed 100 Mbit/s, MiB down", "tarball 100 Mbit/s, MiB down"), 0.35),
    ("needed, time / tarball", ratio("needed 100 Mbit/s", "tarball 100 Mbit/s"), 0.5),
    ("trusted uploads / tarball", ratio("trusted cold, MiB up", "tarball 100 Mbit/s, MiB down"), 1.5),
    ("untrusted uploads / tarball", ratio("untrusted cold, MiB up", "tarball 100 Mbit/s, MiB down"), 1.5),
    ("10 Mbit/s / (1.1 cargo + 3 s)", against_allowance("shippy 10 Mbit/s"), 1),
    ("100 KB/s / (1.1 cargo + 3 s)", against_allowance("shippy 100 KB/s"), 1),
    ("bumped, 30 ms away, seconds more", difference("bumped 30 ms away", "bumped nearby"), 1),
    ("box's disk / raw bytes", ratio("box disk MiB", "box raw MiB"), 0.35),
    ("cold / cargo", ratio("shippy cold", "cargo cold"), 1.08),
    ("cold, no box / cargo", ratio("shippy cold, no box", "cargo cold"), 1.08),
    ("box verifying / cargo", ratio("box verifying", "cargo cold"), 1.5),
    ("units run after a trusted build", lambda got: got["units run after a trusted build"], 0),
    ("unchanged, ms more than cargo", difference("shippy unchanged", "cargo unchanged", 1000), 15),
    ("edit / cargo", ratio("shippy edit", "cargo edit"), 1.03),
    ("first edit / later edit", ratio("shippy first edit", "shippy edit"), 1.25),
    ("box idle, MiB", lambda got: got["box idle MiB"], 40),
    ("box at its peak, MiB", lambda got: got["box peak MiB"], 300),
    ("client, MiB", client_memory, 60),
]


def verdicts(got: Figures) -> Iterator[str]:
    """A line for each target whose figures are known."""
    for name, formula, most in TARGETS:
        with suppress(KeyError):
            figure = formula(got)
            yield f"  {name:34}{figure:8.2f}  at most {most:<5} {'' if figure <= most else 'MISSED'}".rstrip()
