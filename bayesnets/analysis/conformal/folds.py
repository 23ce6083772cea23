"""Divide rows into folds, and say where a user's splitter departs from what the guarantee needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesnets.errors import warn
from bayesnets.predictive.arrays import to_numpy


class Folds(NamedTuple):
    """Which model scores each row, and what each model is fitted on.

    Attributes
    ----------
    of_row
        Each row's fold, or -1 for a row that no model scores.
    training
        The training rows of those folds that are not simply fitted on all other rows.
    """

    of_row: np.ndarray
    training: dict[int, np.ndarray]

    def training_rows(self, fold: int) -> np.ndarray:
        """The rows on which a fold's model is fitted."""
        return self.training.get(fold, np.flatnonzero(self.of_row != fold))


def count_rows(*data: Any) -> int:
    """The number of rows that arrays, frames and dicts of them all share."""
    parts = [part for one in data for part in (one.values() if isinstance(one, Mapping) else [one])]
    lengths = [part.shape[0] if hasattr(part, "shape") else len(part) for part in parts]
    if len(set(lengths)) != 1:
        raise ValueError(f"Inputs and targets must have the same number of rows, not {lengths}.")
    return lengths[0]


def random_folds(folds: int | str, codes: np.ndarray, unit: str, seed: int) -> Folds:
    """Deal rows into folds, keeping those with one code together. ``unit`` is what a code names."""
    units = codes.max(initial=-1) + 1
    count = units if folds == "jackknife" else folds
    if units < max(count, 2):
        raise ValueError(f"{units} {unit}(s) cannot fill {max(count, 2)} folds. Use fewer folds.")
    return Folds((np.random.default_rng(seed).permutation(units) % count)[codes], {})


def splitter_folds(splitter: Any, x: Any, y: Any, groups: np.ndarray | None) -> Folds:
    """Follow a scikit-learn splitter. A row is scored by the first split that tests it."""
    rows, name = np.arange(count_rows(y)), type(splitter).__name__
    of_row, training, count = np.full(len(rows), -1), {}, 0
    repeats, shortens, looks_back = False, False, True
    given = None if _ignores_groups(splitter) else groups
    for split in splitter.split(rows if isinstance(x, Mapping) else x, to_numpy(y), given):
        train, test = (rows[part] for part in split)  # masks become positions
        _check_is_held_out(name, train, test, groups)
        fresh = test[of_row[test] < 0]
        repeats |= len(fresh) < len(test)
        if len(fresh):
            of_row[fresh] = count
            if not np.array_equal(train, np.flatnonzero(of_row != count)):
                training[count] = train
            shortens |= len(np.union1d(train, test)) < len(rows)
            looks_back &= train.max() < test.min()
            count += 1
    if not count:
        raise ValueError(f"{name} tests no rows, so there is nothing to calibrate on.")
    untested = (of_row < 0).sum()
    faults = {
        "fits only on earlier rows": looks_back,
        "tests some rows more than once (only the first time counts)": repeats,
        f"never tests {untested} of the {len(rows)} rows": untested,
        "fits on fewer than all the other rows": shortens,
    }
    if found := [fault for fault, is_found in faults.items() if is_found]:
        cure = (
            "For rows in time order, use AdaptiveConformal."
            if looks_back
            else "Use KFold or GroupKFold, or for one held-out set SplitConformal."
        )
        warn(
            f"{name} {' and '.join(found)}, so the cross-conformal guarantee does not hold. {cure}"
        )
    return Folds(of_row, training)


def _ignores_groups(splitter: Any) -> bool:
    """Whether this is one of scikit-learn's splitters that warn when given groups."""
    if not type(splitter).__module__.startswith("sklearn"):
        return False
    return not splitter.get_metadata_routing().consumes("split", ["groups"])


def _check_is_held_out(
    name: str, train: np.ndarray, test: np.ndarray, groups: np.ndarray | None
) -> None:
    if not len(train):
        raise ValueError(f"{name} leaves no rows to fit on. Use at least two folds.")
    if len(seen := np.intersect1d(train, test)):
        raise ValueError(
            f"{name} both fits on and tests row {seen[0]}, so intervals and sets would be too "
            "small. Each split must keep the two apart, as KFold does."
        )
    if groups is not None and len(seen := np.intersect1d(groups[train], groups[test])):
        raise ValueError(
            f"{name} splits group {seen.tolist()[0]!r} between fitting and testing, so the "
            "guarantee would not hold for new groups. Use GroupKFold, LeaveOneGroupOut or a "
            "number of folds. For rows in time order, use AdaptiveConformal."
        )
