"""Draws the README's chart: how long a new checkout takes with each tool."""

BARS = {
    "shippy warm": "shippy",
    "shippy from the box": "shippy, from the box",
    "mbx warm": "mbx",
    "kache warm": "kache",
    "sccache warm": "sccache",
    "cargo cold": "cargo",
}
LEFT, WIDTH, ROW = 150, 480, 20


def svg(projects: dict[str, dict[str, float]]) -> str:
    """Each project has its own scale."""
    parts, y = [], 0
    for project, figures in projects.items():
        y += ROW + 8
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{project.replace("@", " ")}</text>')
        bars = {label: figures[name] for name, label in BARS.items() if name in figures}
        for label, seconds in bars.items():
            y += ROW
            length = WIDTH * seconds / max(bars.values())
            colour = "#1a7f37" if label.startswith("shippy") else "#8c959f"
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{LEFT}" y="{y - 12}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y}">{seconds:.3g} s</text>',
            ]
    size = f'width="{LEFT + WIDTH + 60}" height="{y + 16}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
