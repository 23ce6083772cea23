"""What a model adds to its likelihood: a weight for each element, and factors for each row."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Terms = Mapping[str, np.ndarray]
"""Optionally `weight`, `(draw, obs, *elements)`, and `factors`, `(draw, obs)`."""


class Rescoring(NamedTuple):
    """How to compute terms that depend on the targets, as with `mask=y >= 0` or censoring.

    Attributes
    ----------
    inputs
        Arrays with the rows first, which are sliced and joined with the predictive.
    function
        `function(inputs, y)` gives the terms. `y` holds numbers or class codes, and is not yet
        checked, since what is masked may be anything.
    """

    inputs: dict[str, np.ndarray]
    function: Callable[[dict[str, np.ndarray], np.ndarray], Terms]
