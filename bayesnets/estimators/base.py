"""What the regressor and the classifier share: from a table to a posterior, and back."""

import copy
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import nn

from bayesnets.estimators import recipe, storage
from bayesnets.estimators.checks import check_network, check_options, read_weights
from bayesnets.estimators.columns import Table
from bayesnets.estimators.diagnosis import check_bias, check_kin, with_findings
from bayesnets.estimators.embedding import EmbeddingNet
from bayesnets.estimators.features import Categories, Features
from bayesnets.estimators.merging import as_observations
from bayesnets.estimators.models import RelevanceNet
from bayesnets.infer import Method, fit
from bayesnets.infer.method import as_method
from bayesnets.infer.methods.folded import FoldedEnsemble
from bayesnets.limits import check_float64
from bayesnets.nn import BNN
from bayesnets.posterior.posterior import Posterior
from bayesnets.predictive.predictive import Predictive
from bayesnets.process import own_default_device
from bayesnets.runtime.checkpoint import Checkpoint
from bayesnets.runtime.seeds import Seed

_CALIBRATION_SHARE, _MOST_CALIBRATION_ROWS = 0.2, 10_000
_CHECKED_ROWS, _CHECKED_DRAWS = 2000, 20
_NUMBERS_AT_ONCE = 2**22  # draws x rows x outputs, in one piece of a prediction


class Targets(NamedTuple):
    """Targets as the model sees them, their likelihood, and the outputs that it needs."""

    values: np.ndarray
    likelihood: Callable
    outputs: int


class BayesianEstimator(BaseEstimator, ABC):
    """Encodes a table, builds a ``BNN`` and calls ``fit``. Subclasses handle the targets."""

    _kind: str  # names the class in its files, for ever

    def __init__(
        self,
        method: Method | str = "auto",
        *,
        network: Sequence[int] | nn.Module | Callable[[int, int], nn.Module] | None = None,
        likelihood: Callable | None = None,
        prior: Any = None,
        conformal: bool | float = False,
        effort: float = 1.0,
        random_state: int | np.random.RandomState | None = None,
        engine: str = "auto",
        device: torch.device | str | None = None,
        progress: bool = False,
        checkpoint: str | os.PathLike | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        self.method = method
        self.network = network
        self.likelihood = likelihood
        self.prior = prior
        self.conformal = conformal
        self.effort = effort
        self.random_state = random_state
        self.engine = engine
        self.device = device
        self.progress = progress
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a table. After an error, an earlier fit is still whole.

        Parameters
        ----------
        X
            An array, or a pandas or polars frame, of shape ``(rows, columns)``.
        y
            Shape ``(rows,)``, or ``(rows, targets)``.
        sample_weight
            Shape ``(rows,)``: a row of weight 2 weighs as much as two others. It also counts as two
            observations in a frequency table, with no hidden layer, or with your own
            ``prior`` or module.
        """
        fitted: Self = copy.copy(self)
        fitted.__dict__.pop("feature_names_in_", None)
        fitted._fit(X, y, sample_weight)
        self.__dict__ = fitted.__dict__
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        check_options(self.method, self.effort, self.conformal, self.network, self.likelihood)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        table, y = Table.of(X), self._read_targets(y)
        if len(y) != table.rows:
            raise ValueError(f"X has {table.rows} rows, but y has {len(y)}.")
        weight = read_weights(sample_weight, table.rows)
        journal = Checkpoint(self.checkpoint, self.checkpoint_interval, None)
        seed, fit_seed = self._seeds(journal)
        if not journal.predates_probes:  # a run of 0.1 goes on with the rows that it began with
            table, y, weight = as_observations(
                table, y, weight, self._is_flexible(), bool(self.conformal)
            )
        train, held_out = self._split(weight, seed)
        weights = None if sample_weight is None and (weight == 1).all() else weight[train]

        is_fixed = isinstance(self.network, nn.Module)
        self._features = Features.fit(table.take(train), weights, tails=not is_fixed)
        if len(held_out):  # which columns have gaps is not learned from targets, and may use all
            self._features.expect_gaps_of(table)
        self.method_ = method = self._choose_method(len(train))
        is_embedded = isinstance(method, FoldedEnsemble) and not callable(self.network)
        if is_fixed:
            x = self._features(table.take(train))
        else:
            rng, summarised = np.random.default_rng(int(seed / "folds")), self._summarised(y[train])
            x = self._features.for_training(table.take(train), summarised, is_embedded, rng)
        with _isolated(seed / "model"):
            targets = self._encode_targets(x, y[train], weights, seed / "likelihood")
            self._choose_network(method, x, targets.outputs, is_embedded)
            self._likelihood = targets.likelihood
            model = self._model()
            check_network(model.net, self._features.names, targets.outputs)
        check_float64(self.device, "An estimator")
        options: dict[str, Any] = {"x": x, "y": targets.values, "sample_weight": weights}
        options |= {"engine": self.engine, "progress": self.progress, "seed": fit_seed}
        options |= {"checkpoint": self.checkpoint, "checkpoint_interval": self.checkpoint_interval}
        posterior, found = fit(model.to(self.device), method=method, **options), []
        if self._is_flexible():
            found += check_kin(table.take(train), y[train], is_classifier(self))
        if self.likelihood is None and not is_classifier(self):
            rows = np.random.default_rng(int(seed / "rows")).permutation(len(x))[:_CHECKED_ROWS]
            pred = posterior.predict(x[rows], draws=min(posterior.draws.count, _CHECKED_DRAWS))
            values = targets.values[rows]
            found += check_bias(values, pred.mean.reshape(values.shape), weight[train][rows])
        result = with_findings(posterior.binding.result, found)
        # In double precision, a row's prediction does not depend on the rows beside it.
        self.posterior_ = Posterior(model.double(), result)
        self._name_columns()
        self._calibration = None
        if len(held_out):
            summary = self._summarise_rows(table.take(held_out), self._conformal_summary)
            self._calibration = {"summary": summary, "y": y[held_out]}

    def predict_dist(self, X: Any, *, draws: int | None = None) -> Predictive:
        """Return the predictive distribution in the targets' own units or labels.

        Every function of ``bayesnets.analysis`` takes it. It holds numbers for each draw and row,
        so for very many rows ask for fewer ``draws``. Conformal calibration does not change it.
        """
        return self._decode(self._predictive(self.encode(X), draws))

    @own_default_device()
    def _predictive(self, x: Any, draws: int | None = None) -> Predictive:
        """Predict encoded rows, whose columns have already warned of wild values by name."""
        model = (binding := self.posterior_.binding).model_for(x)
        return binding.predict_new(model, model.convert(x), draws, is_screened=True)

    @property
    def likelihood_(self) -> Callable:
        """The likelihood that was fitted."""
        check_is_fitted(self)
        return self._likelihood

    def encode(self, X: Any) -> np.ndarray:
        """Return a table as ``posterior_`` takes it; ``encoded_names_`` names the columns."""
        check_is_fitted(self)
        return self._features(self._features.aligned(Table.of(X), type(self).__name__))

    def to_module(self, draws: int | Sequence[int] | None = None) -> nn.Module:
        """Return ``Posterior.to_module``, which here maps ``encode(X)`` to the targets' own units.

        It is in double precision until you call ``float``. ``conformal`` does not change it.
        """
        check_is_fitted(self)
        return self.posterior_.to_module(draws)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, atomically and without pickle."""
        check_is_fitted(self)
        saved = storage.Description(
            self.get_params(deep=False),
            self.method_,
            self._likelihood,
            self._architecture,
            self._outputs,
            self._features,
            self._describe_targets(),
            self._calibration,
        )
        storage.write(path, self._kind, saved, self.posterior_)

    @classmethod
    def load(cls, path: str | os.PathLike, **own: Any) -> Self:
        """Read a file that ``save`` wrote.

        A file holds no code. If the estimator was given a ``network``, ``likelihood`` or ``prior``
        of your own making, pass it again under that name; a network need not be trained.
        """
        saved, posterior_of = storage.read(path, cls._kind, cls.__name__, own)
        loaded: Self = cls(**saved.parameters)
        loaded._features, loaded._calibration = saved.features, saved.calibration
        loaded._architecture, loaded._outputs = saved.architecture, saved.outputs
        loaded._likelihood = saved.likelihood
        loaded._restore_targets(saved.targets)
        loaded._name_columns()
        with _isolated(Seed(0)):
            model = loaded._model().double()
        loaded.posterior_ = posterior_of(model)
        if saved.method is None:  # prediction does not need the user's own guide or networks
            loaded.method = own.get("method", loaded.posterior_.method)
        loaded.method_ = saved.method or as_method(loaded.method)
        return loaded

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _read_targets(self, y: Any) -> np.ndarray:
        """Check the targets of all rows, and return them as numbers."""

    @abstractmethod
    def _summarised(self, y: np.ndarray) -> np.ndarray:
        """Return a few centred columns of the targets, whose means describe a category."""

    @abstractmethod
    def _encode_targets(
        self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None, seed: Seed
    ) -> Targets:
        """Prepare the targets of the training rows."""

    @abstractmethod
    def _decode(self, pred: Predictive) -> Predictive:
        """Return the model's predictive in the user's units or labels."""

    @abstractmethod
    def _conformal_summary(self, pred: Predictive) -> np.ndarray:
        """Return what conformal scores need to know of each row's prediction."""

    @abstractmethod
    def _describe_targets(self) -> dict[str, Any]:
        """Return what was learned of the targets, in JSON's types."""

    @abstractmethod
    def _restore_targets(self, description: dict[str, Any]) -> None:
        """Invert ``_describe_targets``."""

    def _seeds(self, journal: Checkpoint) -> tuple[Seed, int]:
        """Return the seed of the estimator's own choices, and the one to give to ``fit``."""
        if self.random_state is not None:
            seed = Seed.of(int(check_random_state(self.random_state).randint(2**31)))
            return seed, int(seed / "fit")
        # A checkpoint records only the seed of fit, so the split and the start must follow from it.
        seed = Seed.of(journal.seed)
        return seed / "estimator", seed.entropy

    def _is_flexible(self) -> bool:
        """Tell whether the recipe makes both the prior and a network with hidden layers."""
        if self.prior is not None or isinstance(self.network, nn.Module) or callable(self.network):
            return False
        return self.network is None or len(self.network) > 0

    def _split(self, weight: np.ndarray, seed: Seed) -> tuple[np.ndarray, np.ndarray]:
        """Return the training rows and the calibration rows. Rows of no weight are in neither."""
        rows = np.flatnonzero(weight)
        if len(rows) < 2:
            raise ValueError("Fitting needs at least 2 rows, but there is only 1 sample.")
        if not self.conformal:
            return rows, rows[:0]
        count = math.ceil(self.conformal * len(rows))
        if self.conformal == 1:
            count = min(math.ceil(_CALIBRATION_SHARE * len(rows)), _MOST_CALIBRATION_ROWS)
        rows = np.random.default_rng(int(seed / "split")).permutation(rows)
        return np.sort(rows[count:]), np.sort(rows[:count])

    def _choose_method(self, rows: int) -> Method:
        if self.method != "auto":
            return as_method(self.method)
        size = rows, len(self._features.names), self.effort
        if callable(self.network):
            return recipe.method_for_own_network(*size)
        is_mixed = any(isinstance(one, Categories) for one in self._features.encoders.values())
        return recipe.default_method(*size, is_mixed)

    def _choose_network(
        self, method: Method, x: np.ndarray, outputs: int, is_embedded: bool
    ) -> None:
        hidden: Any = self.network
        self._outputs, self._architecture = outputs, None
        if is_embedded:
            self._architecture = recipe.embedding_network(self._features, x, outputs, hidden)
        elif not callable(self.network):
            self._architecture = recipe.default_network(method, len(x), x.shape[1], outputs, hidden)

    def _model(self) -> BNN:
        """Build the untrained model, around a copy of any module of the user's."""
        network: Any = self.network
        if self._architecture is not None:
            network = recipe.build_network(**self._architecture)
        elif not isinstance(network, nn.Module):
            network = network(len(self._features.names), self._outputs)
        prior = self.prior
        if prior is None and isinstance(network, RelevanceNet | EmbeddingNet):
            prior = network.prior
        return BNN(copy.deepcopy(network), copy.deepcopy(self._likelihood), prior)

    def _name_columns(self) -> None:
        self.n_features_in_ = len(self._features.encoders)
        self.encoded_names_ = np.array(self._features.names, dtype=object)
        if self._features.is_named:
            self.feature_names_in_ = np.array(list(self._features.encoders), dtype=object)

    def _summarise(self, X: Any, summary: Callable[[Predictive], np.ndarray]) -> np.ndarray:
        """Apply a function to the predictive of a few rows at a time, so that memory stays flat."""
        check_is_fitted(self)
        table = self._features.aligned(Table.of(X), type(self).__name__)
        return self._summarise_rows(table, summary)

    def _summarise_rows(
        self, table: Table, summary: Callable[[Predictive], np.ndarray]
    ) -> np.ndarray:
        width = max(self.posterior_.draws.count * self._outputs, len(self.encoded_names_))
        step = max(_NUMBERS_AT_ONCE // width, 1)
        pieces = (table.take(slice(start, start + step)) for start in range(0, table.rows, step))
        preds = (self._predictive(self._features(piece)) for piece in pieces)
        return np.concatenate([summary(self._decode(pred)) for pred in preds])


@contextmanager
def _isolated(seed: Seed) -> Iterator[None]:
    """Run a user's code apart from other threads, and from their generators, store and handlers."""
    with (
        seed.as_default(torch.get_default_device()),
        pyro.get_param_store().scope(),
        pyro.poutine.block(),
    ):
        yield
