"""Actions of least expected cost, when a cost matrix says what each mistake is worth."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesnets.analysis.inputs import for_classes
from bayesnets.predictive.arrays import to_finite


def expected_costs(pred: Any, costs: Any) -> pd.DataFrame:
    """Give the expected cost of every action, with one row per observation.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        For one class per row. Calibrate it first: the costs are only as good as its probabilities.
    costs
        `costs[true class, action]`, laid out like scikit-learn's confusion matrix; or
        `(obs, class, action)` if costs vary by row. Actions need not be classes. To name them, pass
        a dict from each action to its cost under each class, or a frame with actions as columns.
        Classes are matched by label where they have one, and otherwise by position.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.1, 0.3], labels=["good", "bad"])
    >>> expected_costs(pred, {"lend": {"good": 0, "bad": 5}, "refuse": {"good": 1, "bad": 0}})
       lend  refuse
    0   0.5     0.9
    1   1.5     0.7
    """
    pred = for_classes(pred, "A cost matrix")
    if len(pred.shape) > 1:
        raise ValueError(f"A cost matrix needs one class per row; targets have shape {pred.shape}.")
    labels = list(range(pred.classes)) if pred.labels is None else pred.labels.tolist()
    actions = None
    if isinstance(costs, Mapping) or hasattr(costs, "columns"):
        actions = list(costs if isinstance(costs, Mapping) else costs.columns)
        costs = np.transpose([_by_class(costs[action], labels, action) for action in actions])
    matrix = to_finite(costs, "costs")
    if matrix.shape[:-1] not in [(pred.classes,), (len(pred), pred.classes)]:
        raise ValueError(
            f"costs must have shape ({pred.classes} classes, actions), or ({len(pred)} rows, "
            f"{pred.classes} classes, actions); got {matrix.shape}."
        )
    return pd.DataFrame(np.einsum("...c,...ca->...a", pred.probs, matrix), columns=actions)


def best_action(pred: Any, costs: Any) -> np.ndarray:
    """Give each row's action of least expected cost: its name, or else its column in `costs`.

    The arguments are those of `expected_costs`. Of equally good actions, the first wins.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> best_action(Predictive.from_probs([0.1, 0.3]), {"lend": [0, 5], "refuse": [1, 0]}).tolist()
    ['lend', 'refuse']
    """
    table = expected_costs(pred, costs)
    return table.columns.to_numpy()[table.to_numpy().argmin(1)]


def _by_class(column: Any, labels: list, action: Any) -> np.ndarray:
    """Give one action's costs in the order of the classes."""
    if isinstance(column, Mapping | pd.Series):
        named = dict(column.items())
        if len(column) == len(labels) and named.keys() == set(labels):
            column = [named[label] for label in labels]
        elif isinstance(column, Mapping) or not isinstance(column.index, pd.RangeIndex):
            raise ValueError(
                f"The costs of {action!r} name the classes {list(named)}, but the predictive's "
                f"are {labels}."
            )
    values = to_finite(column, f"costs[{action!r}]")
    if values.shape != (len(labels),):
        raise ValueError(
            f"{action!r} needs one cost for each of {len(labels)} classes; got {values.shape}."
        )
    return values
