"""Draws the benchmarks' charts."""

from collections.abc import Mapping
from pathlib import Path

from forerun.errors import import_extra
from forerun.files import check_output, replacing

KINDS = ("png", "svg", "pdf")
MARK = "A chart of forerun bench"  # in its metadata. No other picture is replaced.


def check_target(path: Path) -> None:
    """Raises if no chart can be drawn to `path`, so that this shows before a long measurement."""
    if path.suffix[1:].lower() not in KINDS:
        raise ValueError(f"a chart's name must end in one of .{', .'.join(KINDS)}, got {path}")
    check_output(path, MARK.encode())
    import_extra("matplotlib.figure", "plot")


def draw_ratios(
    path: Path, title: str, label: str, bars: Mapping[str, tuple[float, float, float]]
) -> None:
    """Draws a bar chart of ratios to `path`. A bar is (its value, least, most)."""
    size = 7.5, 1.2 + 0.3 * len(bars)
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    values = [value for value, _, _ in bars.values()]
    whiskers = [
        [max(0, value - least) for value, least, _ in bars.values()],
        [max(0, most - value) for value, _, most in bars.values()],
    ]
    drawn = axes.barh(range(len(bars)), values, xerr=whiskers, color="#4a90c2", capsize=2)
    axes.bar_label(drawn, fmt="%.2f", padding=4)
    axes.set_yticks(range(len(bars)), list(bars), parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(label)
    figure.suptitle(title, fontsize=9, parse_math=False)
    check_output(path, MARK.encode())
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130, metadata={"Creator": MARK})
