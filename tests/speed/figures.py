"""Collects a project's measurements, and keeps them between runs."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

# By name. A figure is in seconds, unless its name has another unit.
Figures = dict[str, float]


class Samples:
    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, *values: float) -> None:
        self.values[name] += values
        print(f"  {name}:", *(f"{round(value, 3):g}" for value in values))

    def figures(self) -> Figures:
        """The largest of each size, and the median of everything else."""
        return {name: round(max(it) if "MiB" in name else statistics.median(it), 3) for name, it in self.values.items()}


class Results:
    """The figures of each project. A new figure replaces the one of the same name in `file`."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.projects: dict[str, Figures] = json.loads(file.read_text()) if file and file.exists() else {}

    def merge(self, project: str, figures: Figures) -> None:
        self.projects.setdefault(project, {}).update(figures)
        if self.file:
            self.file.write_text(json.dumps(self.projects, indent=2) + "\n")
