"""Plots that compare stated confidence with what happened."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from bayesnets.analysis.inputs import by_name, for_classes, for_numbers
from bayesnets.analysis.reliability import Binning, Kind, ece, reliability_table
from bayesnets.analysis.uniformity import shares_below, weighted_pit
from bayesnets.decisions.abstention import tally
from bayesnets.options import check_count
from bayesnets.plots.canvas import CHANCE, GUIDE, add_legend, axes_or_new
from bayesnets.predictive.targets import targets_of
from bayesnets.predictive.terms import counted, effective_count, weight_of

LEGEND_CLASSES = 10


def reliability_diagram(
    pred: Any,
    y: Any,
    bins: int = 15,
    *,
    kind: Kind = "top",
    binning: Binning = "width",
    ax: Axes | None = None,
) -> Axes:
    """Plot observed frequency against confidence, in the very bins that `ece` uses.

    Whiskers are exact 95% intervals for each frequency, and grey bars count each bin's rows.
    Class-wise, there is one curve per class, and larger dots hold more rows.

    Parameters
    ----------
    pred, y, bins, kind, binning
        As in `bayesnets.analysis.ece`.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> reliability_diagram(Predictive.from_probs([0.92, 1.0]), [1, 0], bins=10).get_title()
    'ECE 0.460'
    """
    pred = for_classes(pred, "reliability_diagram")
    pred = pred._replace(terms=targets_of(pred, y).terms, rescoring=None)  # found once
    table = reliability_table(pred, y, bins, kind=kind, binning=binning)
    ax = axes_or_new(ax)
    ax.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
    if kind == "classwise":
        for code, label in enumerate(table["class"].values):
            _draw_class(ax, table.isel({"class": code}), label if code < LEGEND_CLASSES else "")
    else:
        _draw_bins(ax, table.isel(bin=table["count"].values > 0))
    ax.set(
        xlim=(-0.02, 1.02),
        ylim=(-0.02, 1.02),
        xlabel="Confidence" if kind == "top" else "Predicted probability",
        ylabel="Accuracy" if kind == "top" else "Observed frequency",
        title=f"ECE {ece(pred, y, bins, kind=kind, binning=binning):.3f}",
    )
    add_legend(ax, "upper left")
    return ax


def calibration_curve(preds: Any, y: Any, *, seed: int | None = 0, ax: Axes | None = None) -> Axes:
    """Plot the share of targets below each predicted quantile, for regression.

    A curve flatter than the diagonal in the middle is overconfident. At each level, a calibrated
    predictive stays inside the grey band 95% of the time.

    Parameters
    ----------
    preds
        A predictive, or a dict that names several. Each output gets its own curve.
    y, seed
        As in `bayesnets.analysis.pit`.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> calibration_curve(Predictive.from_gaussian([0.0, 0.0], 1.0), [-1.0, 1.0]).get_xlabel()
    'Level of the predicted quantile'
    """
    curves, sizes = {}, []
    for name, pred in by_name(preds).items():
        values, weight = weighted_pit(for_numbers(pred, "calibration_curve"), y, seed)
        levels, shares = shares_below(values, weight, 99)
        for output in np.flatnonzero(counted(weight).any(0)):
            curves[f"{name}, output {output}" if len(shares) > 1 else str(name)] = shares[output]
            sizes.append(effective_count(weight.reshape(len(weight), -1)[:, output]))
    ax = axes_or_new(ax)
    band = np.array(stats.binom.interval(0.95, min(sizes), levels)) / min(sizes)
    ax.fill_between(levels, band[0], band[1], label="95% by chance", **CHANCE)
    ax.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
    for label, share in curves.items():
        ax.plot(levels, share, label=label)
    ax.set(xlabel="Level of the predicted quantile", ylabel="Share of targets below it")
    add_legend(ax, "upper left")
    return ax


def pit_histogram(
    pred: Any, y: Any, bins: int = 20, *, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """Plot a histogram of PIT values: flat if calibrated, U-shaped if overconfident.

    Parameters
    ----------
    pred, y, seed
        As in `bayesnets.analysis.pit`. Several outputs are pooled.
    bins
        How many bars.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> ax = pit_histogram(Predictive.from_gaussian([0.0, 0.0], 1.0), [1.0, 2.0], bins=2)
    >>> ax.containers[0].datavalues
    array([0., 2.])
    """
    bins = check_count(bins, "bins")
    values, weight = weighted_pit(for_numbers(pred, "pit_histogram"), y, seed)
    counts = counted(weight)
    values, weight, size = values[counts], weight[counts], effective_count(weight)
    ax = axes_or_new(ax)
    band = np.array(stats.binom.interval(0.95, size, 1 / bins)) * bins / size
    ax.axhspan(band[0], band[1], label="95% by chance", **CHANCE)
    heights = ax.hist(
        values, bins, range=(0, 1), weights=weight, density=True, alpha=0.7, edgecolor="white"
    )[0]
    ax.axhline(1, label="calibrated", **GUIDE)
    ax.set(xlabel="Predictive cdf at the target (PIT)", ylabel="Density", xlim=(0, 1))
    ax.set_ylim(0, 1.2 * max(np.max(heights), band[1]))
    add_legend(ax, "upper center")
    return ax


def accuracy_vs_confidence(
    preds: Any, y: Any, *, unknown: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the accuracy among rows whose confidence reaches a threshold.

    Parameters
    ----------
    preds
        A classification predictive, or a dict that names several.
    y
        The true labels.
    unknown
        The same models' predictions for rows that belong to no class, and so are always wrong.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> ax = accuracy_vs_confidence(Predictive.from_probs([0.6, 0.9]), [0, 1])
    >>> ax.lines[0].get_ydata()[[0, -1]]
    array([0.5, 1. ])
    """
    named, strangers = by_name(preds), {} if unknown is None else by_name(unknown)
    if strangers and strangers.keys() != named.keys():
        raise ValueError(f"unknown must name the models {list(named)}; got {list(strangers)}.")
    curves = {}
    for name, pred in named.items():
        probs = for_classes(pred, "accuracy_vs_confidence").probs
        targets = targets_of(pred, y)
        counts = counted(targets.weight)
        confidence, weight = probs.max(-1)[counts], targets.weight[counts]
        right = weight * (probs.argmax(-1) == targets.values)[counts]
        if strangers:
            strange = weight_of(strangers[name].terms, strangers[name].shape)
            confidence = np.append(confidence, strangers[name].probs.max(-1)[strange != 0])
            weight = np.append(weight, strange[strange != 0])
            right = np.pad(right, (0, len(weight) - len(right)))
        thresholds = np.linspace(0, confidence.max(), 200)
        hits, kept = (tally(-confidence, amounts, -thresholds) for amounts in (right, weight))
        curves[str(name)] = thresholds, hits / kept
    ax = axes_or_new(ax)
    for label, curve in curves.items():
        ax.plot(*curve, label=label)
    ax.set(xlabel="Confidence threshold", ylabel="Accuracy of the rows that reach it", xlim=(0, 1))
    add_legend(ax)
    return ax


def _draw_bins(ax: Axes, table: Any) -> None:
    count, frequency = table["count"].values, table["frequency"].values
    bars = ax.bar(
        table["lower"].values,
        0.15 * count / count.max(),
        (table["upper"] - table["lower"]).values,
        align="edge",
        color="0.85",
        edgecolor="white",
        label="rows in the bin",
    )
    if float((table["upper"] - table["lower"]).min()) > 0.03:  # narrower ones would overlap
        ax.bar_label(bars, [f"{n:,}" for n in count], fontsize="x-small", rotation=90, padding=2)
    else:
        bars.set_label(f"rows in the bin (tallest: {count.max():,})")
    count = np.round(table.get("effective_count", table["count"]).values)
    hits = np.round(count * frequency)
    lower = np.nan_to_num(stats.beta.ppf(0.025, hits, count - hits + 1), nan=0)
    upper = np.nan_to_num(stats.beta.ppf(0.975, hits + 1, count - hits), nan=1)
    (curve,) = ax.plot(table["confidence"].values, frequency, marker="o", label="observed")
    ax.vlines(table["confidence"].values, lower, upper, color=curve.get_color(), alpha=0.4)


def _draw_class(ax: Axes, table: Any, label: Any) -> None:
    table = table.isel(bin=table["count"].values > 0)
    points, count = (table["confidence"].values, table["frequency"].values), table["count"].values
    (curve,) = ax.plot(*points, linewidth=1, label=str(label))
    ax.scatter(*points, s=5 + 150 * np.sqrt(count / count.sum()), color=curve.get_color())
