"""The plot of accuracy by length."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: A plot's name ends in {', '.join(_SUFFIXES)}.")


def plot_lengths(report: Mapping[str, Any], *, title: str) -> "Figure":
    """Draw a report of `evaluate_lengths`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter, StrMethodFormatter

    figure = Figure(figsize=(6.4, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    lengths = [row["length"] for row in report["by_length"]]
    for field, style, label in (
        ("accuracy", "o-", "labels that are right"),
        (
            "sequence_accuracy",
            ".--",
            f"sequences with no error yet (of {report['num_sequences']:,})",
        ),
    ):
        axes.plot(lengths, [row[field] for row in report["by_length"]], style, label=label)
    if (first := report["first_failing_length"]) is not None:
        axes.axvline(first, color="0.4", linestyle=":", label=f"first error, at {first:,}")
    axes.set(xscale="log", xlabel="Length", ylabel="Accuracy", ylim=(-0.04, 1.04))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.tick_params(which="minor", labelbottom=False)
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure
