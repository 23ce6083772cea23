"""Plots of conformal intervals and sets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bayesnets.analysis.conformal.regions import as_region, sizes, targets_for
from bayesnets.analysis.conformal.report import coverage_band, covered_rows
from bayesnets.options import check_count
from bayesnets.plots.canvas import CHANCE, GUIDE, add_legend, axes_or_new


def rolling_coverage(
    region: Any,
    y: Any,
    level: float,
    *,
    window: int = 100,
    label: str | None = None,
    labels: Sequence[Any] | None = None,
    joint: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the share covered among the last ``window`` rows of a stream.

    The shaded band holds 95% of the windows of a predictor that covers each row independently at
    ``level``. Call again with the same axes to compare methods.

    Parameters
    ----------
    region, y, level, labels, joint
        As in `bayesnets.analysis.coverage_report`, with rows in order of time.
    window : int
        Rows in each average.
    label : str, optional
        The line's name in the legend.
    ax : Axes, optional
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> ax = rolling_coverage(([0] * 4, [1] * 4), [0.5, 0.5, 2, 2], level=0.9, window=2)
    >>> ax.lines[-1].get_ydata()
    array([1. , 0.5, 0. ])
    """
    region = as_region(region)
    covered = covered_rows(region, targets_for(region, y, labels), joint)
    if check_count(window, "window") > len(covered):
        raise ValueError(f"window={window} is longer than the {len(covered)} rows. Shorten it.")
    band = coverage_band(window, level, None, 0.95)
    running = np.cumsum(np.append(0, covered))

    ax = axes_or_new(ax)
    gid = f"coverage-band-{level}-{window}"  # lines that share a target share its band
    if not any(patch.get_gid() == gid for patch in ax.patches):
        ax.axhspan(*band, label="95% of windows by chance", gid=gid, **CHANCE)
        ax.axhline(level, label=f"target {100 * level:g}%", **GUIDE)
    ax.plot(
        np.arange(window, len(covered) + 1),
        (running[window:] - running[:-window]) / window,
        label="coverage" if label is None else label,
    )
    ax.set(xlabel="Row", ylabel=f"Coverage of the last {window} rows")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax)
    return ax


def set_sizes(
    sets: Any, y: Any = None, *, labels: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot how many prediction sets there are of each size.

    Parameters
    ----------
    sets : boolean array of shape (obs, class)
        What a conformal predictor gave.
    y : array of shape (obs,), optional
        The true classes. They split each bar into covered and missed rows.
    labels : sequence, optional
        The class of each column of the sets, such as ``pred.labels``. By default 0, 1, 2...
    ax : Axes, optional
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> ax = set_sizes([[True, False], [True, True], [False, True]])
    >>> [int(bar.get_height()) for bar in ax.patches]
    [0, 2, 1]
    """
    sets = as_region(sets)
    if isinstance(sets, tuple):
        raise TypeError("set_sizes draws sets of classes, but got the bounds of intervals.")
    if not len(sets):
        raise ValueError("There are no sets to draw.")
    size = sizes(sets)
    counts = np.bincount(size)
    positions = np.arange(len(counts))
    covered = None if y is None else covered_rows(sets, targets_for(sets, y, labels), False)

    ax = axes_or_new(ax)
    if covered is None:
        ax.bar(positions, counts)
    else:
        hits = np.bincount(size[covered], minlength=len(counts))
        ax.bar(positions, hits, label=f"covered ({covered.mean():.1%})")
        missed = ax.bar(positions, counts - hits, bottom=hits, label="missed")
        if len(counts) <= 12:  # more would overlap
            shares = [f"{hit / n:.0%}" if n else "" for hit, n in zip(hits, counts, strict=True)]
            ax.bar_label(missed, shares, padding=2, fontsize="small")
        add_legend(ax)
    ax.set(xlabel=f"Classes in the set (mean {size.mean():.2f})", ylabel="Rows")
    ax.set_ylim(0, 1.1 * counts.max())
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return ax
