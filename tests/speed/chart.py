"""Draws the README's chart: how long a new checkout takes with each tool, on one machine and over a link."""

from figures import Figures

# Side by side, each with its heading, and the label of each figure that it shows.
PANELS = {
    "Cache on the same machine": {
        "shippy warm": "shippy",
        "shippy from the box": "shippy, from the box",
        "mbx warm": "mbx",
        "kache warm": "kache",
        "sccache warm": "sccache",
        "cargo cold": "cargo, no cache",
    },
    "Cache across a 100 Mbit/s link": {
        "shippy 100 Mbit/s": "shippy",
        "needed 100 Mbit/s": "shippy, fetch = needed",
        "tarball 100 Mbit/s": "tarball of target/",
    },
}
# In pixels: where each panel's bars start, and the length of its longest.
LEFTS, LENGTHS = (155, 615), (230, 160)
WIDTH, ROW = 900, 20


def bars(figures: Figures, labels: dict[str, str], left: int, longest: int, y: int) -> list[str]:
    """A row for each figure that is known, scaled to the longest."""
    rows, known = [], {name: figures[name] for name in labels if name in figures}
    for name, seconds in known.items():
        y += ROW
        length = longest * seconds / max(known.values())
        colour = "#1a7f37" if labels[name].startswith("shippy") else "#8c959f"
        size = f", {mib:,.0f} MiB" if (mib := figures.get(f"{name}, MiB down")) else ""
        rows.append(
            f'<text x="{left - 8}" y="{y}" text-anchor="end">{labels[name]}</text>'
            f'<rect x="{left}" y="{y - 12}" width="{length:.1f}" height="14" fill="{colour}"/>'
            f'<text x="{left + length + 6:.1f}" y="{y}">{seconds:.3g} s{size}</text>'
        )
    return rows


def svg(projects: dict[str, Figures]) -> str:
    """Each panel of each project has its own scale."""
    y = ROW
    parts = [f'<text x="{left}" y="{y}" font-weight="bold">{heading}</text>' for left, heading in zip(LEFTS, PANELS)]
    for project, figures in projects.items():
        y += ROW + 8
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{project.replace("@", " ")}</text>')
        panels = [bars(figures, *panel, y) for panel in zip(PANELS.values(), LEFTS, LENGTHS)]
        parts += [row for panel in panels for row in panel]
        y += ROW * max(map(len, panels))
    size = f'width="{WIDTH}" height="{y + 16}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
