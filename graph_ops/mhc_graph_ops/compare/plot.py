"""Draws a comparison's errors along the model's depth."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from mhc_graph_ops.compare.report import Comparison
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike, atomic_output, refuse_overwriting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["check_can_plot", "draw", "save_plot"]

_FORMATS = (".png", ".svg", ".pdf")
_SERIES = {
    "y": ("streams after the site", {"marker": "o", "color": "#0072b2"}),
    "h_out": ("sublayer's output", {"marker": "s", "color": "#999999", "markersize": 4, "linewidth": 1}),
    "own": ("site alone, on equal inputs", {"marker": "D", "color": "#d55e00", "markersize": 5, "linestyle": "none"}),
}
_CAUSES = {"site": "the site itself", "sublayer": "its sublayer", "before": "something before it", "unknown": "unknown"}


def check_can_plot(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuses before the models are run, which can take long."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise MhcError(f"Cannot tell the picture format of '{path}'. End its name in one of {', '.join(_FORMATS)}.")
    refuse_overwriting([path], inputs)
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MhcError("Plotting needs matplotlib. Install it with: pip install 'mhc-onnx[plot]'") from error


def _lowest_decade(comparison: Comparison) -> float:
    errors = (getattr(site, field) for site in comparison.sites for field in _SERIES)
    smallest = min([1e-4, *filter(None, errors)])
    return 10.0 ** max(math.floor(math.log10(smallest)), -9)


def draw(comparison: Comparison) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for field, (label, style) in _SERIES.items():
        errors = [math.nan if (error := getattr(site, field)) is None else error for site in comparison.sites]
        axes.plot(errors, label=label, clip_on=False, **style)  # type: ignore[arg-type]
    if comparison.site_tolerance is not None:
        axes.axhline(comparison.site_tolerance, color="black", linestyle=":", linewidth=1, label="tolerance")
    title = "The runs agree at every site"
    if first := comparison.divergence:
        axes.axvspan(first.index - 0.4, first.index + 0.4, color="#d55e00", alpha=0.12, linewidth=0)
        title = f"The runs part at site {first.index}. Cause: {_CAUSES[first.cause]}"
    axes.set_yscale("symlog", linthresh=_lowest_decade(comparison), linscale=0.7)  # logarithmic, with room for zero
    axes.set_ylim(0, max(1.0, axes.get_ylim()[1]))
    axes.set(title=title, xlabel="mHC site", ylabel="largest error / largest value")
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def save_plot(comparison: Comparison, path: PathLike) -> None:
    check_can_plot(path)
    if not comparison.sites:
        raise MhcError("There is nothing to plot: that takes two models whose mHC sites correspond. Leave out `plot`.")
    with atomic_output(path) as staged:
        draw(comparison).savefig(staged)
