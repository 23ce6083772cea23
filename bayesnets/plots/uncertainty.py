"""Plots of uncertainty over the inputs."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.tri import Triangulation

from bayesnets.analysis.decomposition import decompose
from bayesnets.analysis.inputs import as_predictive, for_numbers
from bayesnets.options import check_choice
from bayesnets.plots.canvas import add_legend, axes_or_new
from bayesnets.predictive.arrays import to_finite, to_numpy
from bayesnets.predictive.families import Samples
from bayesnets.predictive.predictive import Predictive


def predictive_bands(
    pred: Any,
    x: Any,
    *,
    level: float = 0.9,
    data: tuple[Any, Any] | None = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regression along one input: its mean, the doubt about it, and the noise on top.

    The inner band is the interval for the mean (epistemic). The outer one is the interval for a
    new observation, which adds the noise (aleatoric). Without draws there is only the outer one.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        Predictions at `x`.
    x
        One number or date per row, in any order.
    level
        Of both intervals.
    data
        Observed `(x, y)` to show as dots.
    output
        Which output to draw, if there are several.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_gaussian([[0.0, 1.0], [0.0, 3.0]], 0.5)
    >>> predictive_bands(pred, [0, 1]).lines[0].get_ydata()
    array([0., 2.])
    """
    pred = for_numbers(pred, "predictive_bands")
    pick, positions = _output_of(pred, output), _inputs(x, len(pred), 1)[:, 0]
    order = np.argsort(positions)
    bands = {f"{100 * level:g}% for a new observation": (pred.interval(level), 0.18)}
    if pred.draws > 1 and not isinstance(pred.family, Samples):
        bands = {f"{name} (plus aleatoric)": band for name, band in bands.items()}
        bands[f"{100 * level:g}% for the mean (epistemic)"] = pred.mean_interval(level), 0.4

    ax = axes_or_new(ax)
    (line,) = ax.plot(positions[order], pred.mean[order][pick], label="mean")
    for label, ((lower, upper), alpha) in bands.items():
        edges = lower[order][pick], upper[order][pick]
        style: dict[str, Any] = {"color": line.get_color(), "alpha": alpha, "linewidth": 0}
        ax.fill_between(positions[order], *edges, label=label, **style)
    if data is not None:
        observed = to_numpy(data[1])
        observed = observed[pick] if observed.shape[1:] == pred.shape[1:] else observed
        ax.scatter(_inputs(data[0], len(observed), 1), observed, s=6, color="0.15", label="data")
    ax.set_xlabel(_names(x, ["x"])[0], parse_math=False)
    ax.set_ylabel("y" if output is None else f"Output {output}")
    add_legend(ax)
    return ax


def uncertainty_map(
    pred: Any,
    x: Any,
    *,
    part: Literal["epistemic", "aleatoric", "total"] = "epistemic",
    data: tuple[Any, Any] | None = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour a plane of two inputs by one part of `decompose`.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        Predictions at `x`.
    x
        Points `(obs, 2)`, on a grid or scattered.
    part
        Which uncertainty to show.
    data
        Observed `(x, y)` to show as dots, marked by class for a classification.
    output
        Which output to draw, if there are several.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_gaussian([[0.0, 0.0, 0.0], [0.0, 1.0, 2.0]], 1.0)
    >>> uncertainty_map(pred, [[0, 0], [0, 1], [1, 0]]).collections[0].colorbar.ax.get_ylabel()
    'Epistemic variance'
    """
    check_choice(part, "part", ("epistemic", "aleatoric", "total"))
    pred = as_predictive(pred)
    pick, points, parts = _output_of(pred, output), _inputs(x, len(pred), 2), decompose(pred)
    values = to_finite(parts[part].values[pick], f"The {part} uncertainty")
    centred = points - points.mean(0)
    if not centred.any(0).all() or np.linalg.matrix_rank(centred / centred.std(0)) < 2:
        raise ValueError("The points x lie on one line, so they span no map.")
    # Triangles are chosen on standardised inputs, so that the inputs' units do not matter.
    triangles = Triangulation(*(centred / centred.std(0)).T).triangles
    mesh = Triangulation(points[:, 0], points[:, 1], triangles)

    ax = axes_or_new(ax)
    image = ax.tripcolor(mesh, values, shading="gouraud", cmap="Blues", vmin=0)
    ax.figure.colorbar(image, ax=ax, label=f"{part.capitalize()} {parts.attrs['measure']}")
    if data is not None:
        _draw_points(ax, data, by_class=pred.is_classification and len(pred.shape) == 1)
    across, up = _names(x, ["x₁", "x₂"])
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.margins(0)
    return ax


def _draw_points(ax: Axes, data: tuple[Any, Any], by_class: bool) -> None:
    y = to_numpy(data[1])
    points = _inputs(data[0], len(y), 2)
    groups = {str(c): y.ravel() == c for c in np.unique(y)} if by_class else {"data": slice(None)}
    for index, (label, rows) in enumerate(groups.items()):
        across, up = points[rows].T
        colour = f"C{1 + index % 9}"  # C0 is as blue as the map
        ax.scatter(across, up, s=16, c=colour, edgecolor="white", linewidth=0.5, label=label)
    add_legend(ax, "upper right")


def _inputs(x: Any, rows: int, columns: int) -> np.ndarray:
    values = to_numpy(x)
    values = values if values.dtype.kind == "M" and columns == 1 else to_finite(values, "x")
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != (rows, columns):
        raise ValueError(f"x must have shape {(rows, columns)}, but has shape {values.shape}.")
    return values


def _names(x: Any, default: list[str]) -> list[str]:
    name = getattr(x, "name", None)
    return [str(column) for column in getattr(x, "columns", [name] if name else default)]


def _output_of(pred: Predictive, output: int | None) -> Any:
    """Give the index that picks one output out of a summary."""
    if len(pred.shape) == 1 and output in (None, 0):
        return slice(None)
    if len(pred.shape) != 2 or output not in range(pred.shape[1]):
        raise ValueError(
            f"The targets have shape {pred.shape}; choose one column with output=, not {output}."
        )
    return slice(None), output
