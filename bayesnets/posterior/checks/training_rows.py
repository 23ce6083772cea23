"""What a few draws of a fit, and a simple model, predict for some of the training rows."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Batch, Inputs, apply, parts, row_size
from bayesnets.model.sites import Role, Site
from bayesnets.model.symmetry import frozen_weights, is_network
from bayesnets.posterior.checks.neighbours import neighbour_correlation
from bayesnets.posterior.checks.yardstick import Process
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import Categorical, ClassFamily, Family, LocationScale
from bayesnets.runtime.data import Data, Table
from bayesnets.runtime.seeds import Seed

ROWS = 300  # of a table, that the simple model reads
MOST_MEMORISED = 12_000  # rows; a default run seldom learns more by heart, in few columns
_DRAWS, _ENOUGH_ROWS, _MOST_COLUMNS = 16, 30, 200
# Neighbours' correlations at which new numbers were seen to err 1.5 times as much as is claimed,
# and new labels to be miscalibrated by 0.05.
_FOLLOWING_NUMBERS, _FOLLOWING_LABELS = -0.25, -0.2


def is_table(x: Inputs, most: int = _MOST_COLUMNS) -> bool:
    """Tell whether inputs are a few numbers in each row, on which a kernel is a fair rival."""
    return all(part.is_floating_point() for part in parts(x)) and 0 < row_size(x) <= most


def columns_of(x: Inputs) -> Tensor:
    """Return such inputs side by side in double precision, ``(rows, columns)``."""
    return torch.cat([part.reshape(len(part), -1).cpu().double() for part in parts(x)], 1)


def flat(values: np.ndarray) -> np.ndarray:
    """Return the shape ``(draws, rows, entries)``."""
    return values.reshape(*values.shape[:2], -1)


def with_all_targets(rows: Batch) -> Tensor:
    """Mark the rows that lack no target, or every row if too few are such."""
    is_whole = ~rows.y.reshape(len(rows.y), -1).isnan().any(1)
    return is_whole if is_whole.sum() >= _ENOUGH_ROWS else torch.ones_like(is_whole)


class TrainingRows:
    """Predictions for ``rows``, each made when it is first read.

    They are about a ``share`` of the distinct rows in ``data``. Their ``counts`` are their weights
    together with those of their copies.
    """

    def __init__(
        self,
        model: BoundModel,
        result: FitResult,
        rows: Batch,
        data: Data,
        share: float,
        draws: int = _DRAWS,
        counts: Tensor | None = None,
    ) -> None:
        self.model, self.result, self.rows, self.data = model, result, rows, data
        self.share, self._counts = share, rows.weight if counts is None else counts
        self._predictor, count = Predictor(model, result), result.draws.count
        taken = min(draws, count)
        self.numbers = [n * count // taken for n in range(taken)] if result.stats else range(taken)

    def enlarged(self, seed: Seed) -> "TrainingRows":
        """Return these, or more of the table's rows if they were too wide for many to be taken."""
        is_free = isinstance(self.data, Table) and self.model.shortcuts.minibatches
        if is_table(self.rows.x) or not is_free:
            return self
        rows = next(self.data.shuffled(ROWS, seed))
        rows = rows.take(with_all_targets(rows))
        share = len(rows.y) / len(self.data)
        return TrainingRows(self.model, self.result, rows.take(rows.weight > 0), self.data, share)

    @property
    def family(self) -> Family:
        """The kind of likelihood."""
        return self._outputs[0]

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The likelihood's, by draw and row."""
        return _in_float64(self._outputs[1])

    @cached_property
    def at(self) -> dict[str, np.ndarray]:
        """The same, flat."""
        return {name: flat(value) for name, value in self.parameters.items()}

    @cached_property
    def between(self) -> dict[str, np.ndarray]:
        """The parameters for new rows: each is a row, moved halfway to its nearest neighbour."""
        if not self.model.shortcuts.chunks or not self.model.is_direct:
            return self.parameters  # a hand-written model may take only such values as it saw
        columns = columns_of(self.rows.x)
        standard = (columns / columns.std(0).nan_to_num().clamp(min=1e-12)).float()
        nearest = torch.cdist(standard, standard).fill_diagonal_(math.inf).argmin(1)
        halfway = apply(lambda part: (part + part[nearest]) / 2, self.rows.x)
        return _in_float64(self._predictor(self.numbers, halfway)[1])

    @cached_property
    def mean(self) -> np.ndarray:
        """The predicted mean, ``(rows, entries)``."""
        return flat(self.family.moments(self.parameters)[0]).mean(0)

    @cached_property
    def y(self) -> np.ndarray:
        """The targets, ``(rows, entries)``, with classes as one-hot rows."""
        return self.targets_of(self.rows)

    def targets_of(self, rows: Batch) -> np.ndarray:
        """Return the same for any rows."""
        y = rows.y.cpu().double().numpy().reshape(len(rows.y), -1)
        if isinstance(self.family, Categorical) and y.shape[1] == 1:
            return (y == np.arange(self.family.classes(self.parameters))).astype(float)
        return y

    def by_class(self, shares: np.ndarray) -> np.ndarray:
        """Return a classifier's ``(rows, entries)`` as ``(rows, targets, classes)``."""
        return shares[:, None] if self.family.class_axes else np.stack([1 - shares, shares], -1)

    @cached_property
    def tilt(self) -> np.ndarray:
        """The mean count of each class's rows, ``(targets, classes)``; 0 if it has none."""
        y = self.by_class(self.y)
        return np.tensordot(self._counts.cpu().double().numpy(), y, 1) / y.sum(0).clip(1e-30)

    @property
    def is_tilted(self) -> bool:
        """Whether weights or copies favour a class, as when a rare one has been balanced."""
        if not isinstance(self.family, ClassFamily):
            return False
        return bool(self.tilt.max() > 2 * self.tilt[self.tilt > 0].min())

    @property
    def is_plain(self) -> bool:
        """Whether each target counts once: no mask, scale or factor is in play."""
        return not (self.model.terms_read_y or self._outputs[1]["terms"])

    @cached_property
    def learns_noise(self) -> bool:
        """Whether the likelihood has a location, and a scale that was not stated."""
        if not isinstance(self.family, LocationScale):
            return False
        has_site = not all(site.is_weight for site in self._sites)
        return has_site or bool(np.ptp(self.at["scale"], (0, 1)).any())

    @property
    def weights_per_row(self) -> float:
        """With 1 or more, a network can pass through every row."""
        size = sum(site.start.numel() for site in self._sites) + frozen_weights(self.model)
        return size * self.share / len(self.rows.y)

    @property
    def may_memorise(self) -> bool:
        """Whether there is a rival, and a network large enough to pass through every row."""
        return self.weights_per_row >= 1 and self.has_rival

    @cached_property
    def neighbour_correlation(self) -> float:
        """That of the residuals of all the rows; 0 if they are too many, or it may be chance."""
        if not isinstance(self.data, Table) or len(self.data) > MOST_MEMORISED:
            return 0
        rows = self.data.rows.take(self.data.rows.weight > 0)
        whole = TrainingRows(self.model, self.result, rows, self.data, share=1, draws=6)
        residuals = np.nan_to_num(whole.y - whole.mean)
        if not isinstance(self.family, ClassFamily):  # a few wild rows must not decide
            usual = 1.48 * np.median(np.abs(residuals), 0).clip(1e-30)
            residuals = (residuals / usual).clip(-3, 3)
        correlation = neighbour_correlation(columns_of(rows.x), torch.from_numpy(residuals))
        return correlation if correlation < -3 * math.sqrt(2 / len(residuals)) else 0

    @property
    def follows_noise(self) -> bool:
        """Whether that correlation is strong. It needs no rival to be as good."""
        limit = _FOLLOWING_LABELS if isinstance(self.family, ClassFamily) else _FOLLOWING_NUMBERS
        return self.neighbour_correlation < limit

    @cached_property
    def has_rival(self) -> bool:
        """Whether the simple model can be compared with this fit."""
        return is_table(self.rows.x) and self.suits_a_kernel

    @cached_property
    def suits_a_kernel(self) -> bool:
        """Whether it can be fitted to these rows, if their inputs are numbers."""
        x, y, *_ = self.rows
        if not (is_network(self.model) and len(y) >= _ENOUGH_ROWS):
            return False
        if self.model.structure.convolves and any(part.ndim > 3 for part in parts(x)):
            return False  # a kernel does not know which pixels are neighbours
        target_format = self.model.target_format
        is_padded = target_format and bool((y == (target_format.ignore_index or -1)).any())
        is_padded = is_padded and bool(self.family.class_axes)
        if is_padded or not self.is_plain:
            return False
        return self.mean.shape == self.y.shape and bool(np.isfinite(self.y).all())

    @property
    def has_equal_rival(self) -> bool:
        """Whether it also has the same aim."""
        return self.has_rival and self.is_even

    @property
    def is_even(self) -> bool:
        """Whether all rows count about alike. Uneven weights may excuse a fit from some."""
        weight = self.rows.weight
        return bool(weight.max() <= 2 * weight.min()) and not self.is_tilted

    @cached_property
    def _rival(self) -> Process:
        return Process.fitted(columns_of(self.rows.x), torch.from_numpy(self.y / self._units))

    @cached_property
    def _best_rival(self) -> Process:
        return self._rival.by_column()

    @cached_property
    def rival_errors(self) -> np.ndarray:
        """The simple model's, with each row left out in turn: ``(rows, entries)``."""
        return self._best_rival.left_out_errors.numpy() * self._units

    def rival_errors_without(self, sizes: list[int]) -> np.ndarray:
        """Return those with whole runs of rows, of these sizes, left out."""
        return self._best_rival.errors_without(sizes).numpy() * self._units

    def usual_forecast(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the same errors, and their variances, if it treats all columns alike.

        No fit need be sharper than that.
        """
        errors = self._rival.left_out_errors.numpy() * self._units
        variances = self._rival.left_out_variances.numpy()
        return errors, variances * (np.square(errors) / variances).mean(0)

    @property
    def _units(self) -> np.ndarray | float:
        return 1 if self.family.class_axes else np.where(np.ptp(self.y, 0), self.y.std(0), 1)

    @property
    def _sites(self) -> list[Site]:
        return [site for site in self.model.sites.values() if site.role is not Role.INDEX]

    @cached_property
    def _outputs(self) -> tuple:
        return self._predictor(self.numbers, self.rows.x)


def _in_float64(outputs: dict) -> dict[str, np.ndarray]:
    return {
        name: value.astype(float) if value.dtype.kind == "f" else value
        for name, value in outputs["parameters"].items()
    }
