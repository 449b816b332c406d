"""Draw the README's chart from the tables in docs/benchmarks: `make chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FOLDER = Path(__file__).resolve().parents[1] / "docs/benchmarks"
CHART = FOLDER / "gains.svg"
PANELS = {
    "H200, float32\nagainst torch.compile": ("gpu.md", "float32"),
    "H200, fp16\nagainst torch.compile": ("gpu.md", '`precision="fp16"`'),
    "2 CPU cores\nagainst the fastest peer": ("cpu.md", "Batch 1"),
}
"""A title, then the page and the section whose tables it shows."""
WIN, LOSS = "#2a6fb0", "#d9822b"


def gains(page: str, heading: str) -> dict[str, float]:
    """The first `gain` of each model in the section's tables."""
    section = (FOLDER / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    found = {}
    for table in re.findall(r"^(?:\|.*\n)+", section, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            cells = dict(reversed(list(zip(header, row, strict=True))))
            if gain := re.fullmatch(r"([\d.]+)x", cells.get("gain", "")):  # a mean is in bold
                batch = f", batch {cells['batch']}" if "batch" in cells else ""
                found[cells["model"].partition(",")[0] + batch] = float(gain[1])
    return found


def draw(path: Path) -> None:
    figure = Figure((11, 4.2), layout="constrained")
    for axes, (title, source) in zip(
        figure.subplots(1, len(PANELS), sharex=True), PANELS.items(), strict=True
    ):
        names, values = zip(*sorted(gains(*source).items(), key=lambda item: item[1]), strict=True)
        bars = axes.barh(names, values, 0.7, color=[WIN if value >= 1 else LOSS for value in values])
        axes.bar_label(bars, fmt="{:.2f}", padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="0.3", linewidth=0.8, zorder=1)
        axes.set(title=title, xmargin=0.15, ymargin=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("the peer's time over clinfer's: above 1, clinfer is quicker", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "clinfer"}):  # small and repeatable
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    matplotlib.rcParams.update({"font.size": 9})
    draw(CHART)
