"""How a prediction depends on one input, on average over the others (Friedman, 2001)."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from pandas.api.types import is_bool_dtype, is_float_dtype, is_numeric_dtype

from bayesnets.options import check_count, check_level
from bayesnets.plots.calibration import LEGEND_CLASSES
from bayesnets.plots.canvas import add_legend, axes_or_new
from bayesnets.plots.columns import as_rows, column_of
from bayesnets.posterior.posterior import Posterior
from bayesnets.predictive.arrays import select_rows, to_numpy
from bayesnets.predictive.chunks import first_chunk
from bayesnets.predictive.credible import credible_interval
from bayesnets.predictive.predictive import Predictive

_FEW_VALUES = 10  # a column with no more is shown at those alone, since nothing lies between them


def partial_dependence(
    fitted: Any,
    x: Any,
    column: Any,
    *,
    grid: Any = 25,
    level: float = 0.9,
    output: Any = None,
    rows: int = 1000,
    draws: int = 400,
    observed: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the average prediction when one column is set to each value of a grid.

    Each draw is averaged over the rows, which gives one curve a draw. The band is the spread of
    those curves: it is epistemic, and holds no noise. A single draw has no band.

    The curve describes the model, and is not a causal effect. If the column is correlated with
    others, it averages over rows unlike any in the data.

    Parameters
    ----------
    fitted
        A `Posterior`, or a fitted `BayesianRegressor` or `BayesianClassifier`.
    x
        The rows to average over, in the form used at fitting: an array, a frame or a dict.
    column
        A name or a number. For a table inside a dict, a pair such as `("features", 0)`.
    grid
        The values, or how many to spread over the middle 95% of the column. Categories, and
        columns of up to 10 values, get a dot with whiskers for each of the commonest values.
    level
        Of the band.
    output
        The label of a class, or the number of an output. By default, the second of two classes,
        and otherwise all, if there are at most 10.
    rows, draws
        Use at most so many. The rows are a fixed random sample, whose error is not in the band.
    observed
        The site to predict, if the model observes several.
    ax
        Where to draw. By default, a new figure.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> model = bn.BNN(torch.nn.Linear(2, 1, bias=False), bn.nn.Gaussian(scale=1.0))
    >>> posterior = bn.Posterior.from_draws(model, {"weight": [[[1.0, 5.0]], [[3.0, 5.0]]]})
    >>> ax = partial_dependence(posterior, [[0.0, 1.0], [9.0, 3.0]], 0, grid=[0.0, 1.0, 2.0])
    >>> ax.lines[0].get_ydata()
    array([10., 12., 14.])
    """
    level, draws = check_level(level), check_count(draws, "draws")
    x, rows = as_rows(x), check_count(rows, "rows")
    name, values, _ = column_of(x, column)
    values = values.dropna().infer_objects()
    points, is_continuous = _grid(name, values, grid)
    count = len(next(iter(x.values())) if isinstance(x, Mapping) else x)
    if count > rows:
        x = select_rows(x, np.sort(np.random.default_rng(0).choice(count, rows, replace=False)))
    set_to, averages = column_of(x, column).set_to, []
    for point in points:
        pred = _predict(fitted, set_to(point), draws, observed)
        names, by_row = _chosen(pred, output)
        averages.append(by_row.mean(1))
    curves = np.stack(averages, 1)  # (draw, point, curve)
    if not np.isfinite(curves).all():
        raise ValueError(f"This predictive ({pred.family.name}) has no finite mean to average.")

    ax = axes_or_new(ax)
    positions = _lay_out(ax, name, values, points, is_continuous)
    least, most = pred.family.mean_range(first_chunk(pred))
    for index, (label, curve) in enumerate(zip(names, np.moveaxis(curves, 2, 0), strict=True)):
        (line,) = ax.plot(positions, curve.mean(0), "-" if is_continuous else "o", label=label)
        if len(curve) == 1:
            continue
        lower, upper = credible_interval(curve, level, (np.min(least), np.max(most)))
        band = "" if index else f"{100 * level:g}% for the mean (epistemic)"
        style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.4, "label": band}
        if is_continuous:
            ax.fill_between(positions, lower, upper, linewidth=0, **style)
        else:
            ax.vlines(positions, lower, upper, linewidth=4, **style)
    sample = f"\nover {rows:,} of {count:,} rows" if count > rows else ""
    ax.set_ylabel(f"Average {'probability' if pred.is_classification else 'prediction'}{sample}")
    add_legend(ax)
    return ax


def _are_numbers(values: pd.Series) -> bool:
    return is_numeric_dtype(values) and not is_bool_dtype(values)


def _grid(name: str, values: pd.Series, grid: Any) -> tuple[list[Any], bool]:
    """Return the values to try, and whether a line may join them."""
    is_ordered = _are_numbers(values) or values.dtype.kind in "mM"
    if not isinstance(grid, Integral):
        given = grid if isinstance(grid, list | tuple) else to_numpy(grid)
        if np.ndim(given) != 1 or not len(given) or pd.isna(given).any():
            raise ValueError(f"grid must be a count, or a list of values for {name!r}.")
        points = pd.Series(given).tolist()
        return (sorted(points) if is_ordered else points), is_ordered and len(points) > 1
    count = check_count(grid, "grid", least=2)
    if values.empty:
        raise ValueError(f"The column {name!r} has only missing values. Give a grid of values.")
    if not is_ordered or values.nunique() <= min(count, _FEW_VALUES):
        frequencies = values.value_counts().iloc[:count]
        return frequencies[frequencies > 0].index.astype(values.dtype).sort_values().tolist(), False
    low, high = values.quantile([0.025, 0.975])
    if low == high:
        low, high = values.min(), values.max()
    points = [low + (high - low) * share for share in np.linspace(0, 1, count).tolist()]
    if not is_float_dtype(values):  # between indices, or between dates, may lie nothing valid
        seen = pd.Index(values.drop_duplicates().sort_values())
        points = seen[seen.get_indexer(pd.Index(points), method="nearest")].unique().tolist()
    return points, True


def _lay_out(ax: Axes, name: str, values: pd.Series, points: list, is_continuous: bool) -> Any:
    """Label the horizontal axis, and return the points' places along it."""
    positions = pd.Series(points)
    if not is_continuous:
        positions = positions if _are_numbers(values) else pd.Series(range(len(points)))
        ticks = [f"{point:g}" if isinstance(point, float) else str(point) for point in points]
        slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len("".join(ticks)) > 50 else {}
        ax.set_xticks(positions, ticks, parse_math=False, **slant)
        name += f" ({len(points)} of {n} values)" if (n := values.nunique()) > len(points) else ""
    elif values.dtype.kind == "m":
        positions, name = positions / pd.Timedelta(days=1), f"{name} (days)"
    elif values.dtype.kind == "M":
        positions = pd.to_datetime(positions).dt.tz_localize(None)  # as the clock showed them
        ax.xaxis_date()
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_xlabel(name, parse_math=False)
    return positions.to_numpy()


def _predict(fitted: Any, x: Any, draws: int, observed: str | None) -> Predictive:
    if isinstance(fitted, Posterior):
        return fitted.predict(x, draws=min(draws, fitted.draws.count), observed=observed)
    if not (hasattr(fitted, "predict_dist") and hasattr(fitted, "posterior_")):
        raise TypeError(
            "partial_dependence predicts for itself, so it needs a Posterior, or a fitted "
            f"BayesianRegressor or BayesianClassifier; got {fitted!r}."
        )
    return fitted.predict_dist(x, draws=min(draws, fitted.posterior_.draws.count))


def _chosen(pred: Predictive, output: Any) -> tuple[list[str], np.ndarray]:
    """Return the curves' names, and what each averages: `(draw, obs, curve)`."""
    values = pred.draw_probs if pred.is_classification else pred.draw_means
    if pred.is_classification and len(pred.shape) == 1:
        kind = "class"
        choices = list(range(values.shape[2])) if pred.labels is None else pred.labels.tolist()
        output = choices[1] if output is None and len(choices) == 2 else output
    elif len(pred.shape) > 2 or (pred.is_classification and values.shape[-1] > 2):
        raise ValueError(
            f"Each row must have numbers or one class, but the targets are {pred.shape}."
        )
    else:
        values = (values[..., 1] if pred.is_classification else values).reshape(
            *values.shape[:2], -1
        )
        kind, choices = "output", list(range(values.shape[2]))
    if output not in choices and (output is not None or len(choices) > LEGEND_CLASSES):
        raise ValueError(f"Choose one {kind} with output=, among {choices[:20]}, not {output!r}.")
    picked = list(range(len(choices))) if output is None else [choices.index(output)]
    names = [f"{kind} {choices[index]}" for index in picked] if len(choices) > 1 else ["mean"]
    return names, values[..., picked]
