"""What a model adds to its likelihood: a weight for each element, and factors for each row.

The *elements* of a row are its independent targets. A weight is masks times scales, and an element
*counts* if its weight is not zero.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesnets.predictive.arrays import compact, join_rows, to_numpy

Terms = Mapping[str, np.ndarray]
"""Optionally `weight`, `(draw, obs, *elements)`, and `factors`, `(draw, obs)`."""

_NEUTRAL = {"weight": 1.0, "factors": 0.0}


class Rescoring(NamedTuple):
    """How to compute terms that depend on the targets, as with `mask=y >= 0` or censoring.

    Attributes
    ----------
    inputs
        Arrays with the rows first, which are sliced and joined with the predictive.
    function
        `function(inputs, y)` gives the terms. `y` holds numbers or class codes, and is not yet
        checked, since what is masked may be anything. The predictive pickles if this does.
    """

    inputs: dict[str, np.ndarray]
    function: Callable[[dict[str, np.ndarray], np.ndarray], Terms]

    @classmethod
    def fixed(cls, terms: Terms) -> "Rescoring":
        """Give the same terms for any targets."""
        return cls({name: value.swapaxes(0, 1) for name, value in terms.items()}, _fixed)

    @classmethod
    def stored(cls, terms: Terms, y: np.ndarray | None) -> "Rescoring":
        """Give terms that were computed for `y`, and refuse all other targets."""
        return cls(cls.fixed(terms).inputs | ({} if y is None else {"y": y}), _stored)

    @classmethod
    def join(cls, parts: Sequence["Rescoring"], rows: Sequence[int]) -> "Rescoring":
        """Concatenate over rows, of which each part has `rows`."""
        forms = [(p.function, {k: v.shape[1:] for k, v in p.inputs.items()}) for p in parts]
        if all(form == forms[0] for form in forms):
            inputs = {k: np.concatenate([p.inputs[k] for p in parts]) for k in parts[0].inputs}
            return cls(inputs, parts[0].function)
        part, row = np.arange(len(parts)).repeat(rows), np.concatenate([*map(np.arange, rows)])
        return cls({"part": part, "row": row}, partial(_by_part, tuple(parts)))

    def take(self, rows: np.ndarray | slice) -> "Rescoring":
        """Select rows."""
        return self._replace(inputs={name: value[rows] for name, value in self.inputs.items()})

    def rescaled(self, shift: np.ndarray, scale: np.ndarray) -> "Rescoring":
        """Take targets `shift + scale * y`."""
        return self._replace(function=partial(_in_model_units, self.function, shift, scale))

    def then(self, change: Callable[[Terms], Terms]) -> "Rescoring":
        """Pass the terms through `change`."""
        return self._replace(function=partial(_changed, self.function, change))


def checked_terms(terms: Terms, elements: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Check terms, and broadcast them to the `elements`, which are `(draw, obs, ...)`."""
    checked = {}
    for name, value in terms.items():
        if name not in _NEUTRAL:
            raise ValueError(f"The terms are {list(_NEUTRAL)}, and not {name!r}.")
        value, shape = to_numpy(value), elements if name == "weight" else elements[:2]
        if value.ndim != len(shape) or any(
            size not in (1, full) for size, full in zip(value.shape, shape, strict=True)
        ):
            raise ValueError(f"The {name} must have shape {shape}, and not {value.shape}.")
        small = compact(value) if value.dtype.kind == "f" else compact(value).astype(np.float64)
        if name == "weight" and not (np.isfinite(small) & (small >= 0)).all():
            raise ValueError("The model's scales must be finite and not negative.")
        if np.isnan(small).any():
            raise ValueError("The model's factors contain NaN.")
        checked[name] = np.broadcast_to(small, shape)
    return checked


def join_terms(parts: Sequence[Terms], rows: Sequence[int]) -> dict[str, np.ndarray]:
    """Concatenate over rows. A term that a part lacks changes nothing there."""
    joined = {}
    for name, neutral in _NEUTRAL.items():
        if given := [part[name] for part in parts if name in part]:
            draws, _, *rest = np.broadcast_shapes(*((len(a), 1, *a.shape[2:]) for a in given))
            filled = [
                np.broadcast_to(part.get(name, neutral), (draws, count, *rest))
                for part, count in zip(parts, rows, strict=True)
            ]
            joined[name] = join_rows(filled)
    return joined


def weight_of(terms: Terms, shape: tuple[int, ...]) -> np.ndarray:
    """Give the weight of each entry of targets of this shape, averaged over draws."""
    if "weight" not in terms:
        return np.broadcast_to(1.0, shape)
    weight = compact(terms["weight"]).mean(0, np.float64)
    return np.broadcast_to(weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim)), shape)


def row_weight(weight: np.ndarray) -> np.ndarray:
    """Reduce `(obs, ...)` to `(obs,)`: the mean weight of the entries that count, or zero."""
    outputs = tuple(range(1, weight.ndim))
    return weight.sum(outputs) / np.maximum((weight != 0).sum(outputs), 1)


def counted(weight: np.ndarray) -> np.ndarray:
    """Tell which entries count, and refuse if none does."""
    counts = weight != 0
    if counts.size and not counts.any():
        raise ValueError(
            "The model masks every target of these rows, so nothing counts. Pass rows that it "
            "does not mask, or check its mask."
        )
    return counts


def effective_count(weight: np.ndarray) -> int:
    """Give the number of equal weights whose average would be as precise (Kish, 1965)."""
    return round(weight.sum() ** 2 / (weight**2).sum())


def _fixed(inputs: dict[str, np.ndarray], y: np.ndarray) -> Terms:
    return {name: inputs[name].swapaxes(0, 1) for name in _NEUTRAL if name in inputs}


def _stored(inputs: dict[str, np.ndarray], y: np.ndarray) -> Terms:
    if "y" not in inputs or not np.allclose(y, inputs["y"], 1e-12, 1e-12, equal_nan=True):
        raise ValueError(
            "The model's masks, scales or factors depend on the targets, and an ArviZ object holds "
            "them only for the y that was given to to_arviz. To score these targets, use "
            "posterior.predict(x), or pass them to to_arviz."
        )
    return _fixed(inputs, y)


def _by_part(parts: Sequence[Rescoring], inputs: dict[str, np.ndarray], y: np.ndarray) -> Terms:
    places = {part: np.flatnonzero(inputs["part"] == part) for part in np.unique(inputs["part"])}
    found = [
        parts[part].function(parts[part].take(inputs["row"][rows]).inputs, y[rows])
        for part, rows in places.items()
    ]
    order = np.argsort(np.concatenate([*places.values()]))
    joined = join_terms(found, [len(rows) for rows in places.values()])
    return {name: value[:, order] for name, value in joined.items()}


def _in_model_units(
    function: Callable, shift: np.ndarray, scale: np.ndarray, inputs: dict, y: np.ndarray
) -> Terms:
    return function(inputs, (y - shift) / scale)


def _changed(function: Callable, change: Callable, inputs: dict, y: np.ndarray) -> Terms:
    return change(function(inputs, y))
