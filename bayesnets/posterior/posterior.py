"""What a fit returns: a model, and draws that are each one whole function."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.bound import Model
from bayesnets.model.inputs import Inputs, Schema, count_rows, take_rows
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.draws import Draws
from bayesnets.posterior.prediction import Predictor

if TYPE_CHECKING:
    import xarray as xr

    from bayesnets.predictive.predictive import Predictive


@dataclass(eq=False, repr=False)
class Posterior:
    """Draws from a model's posterior. Get one from ``fit``, ``load`` or a ``from_*`` method.

    Attributes
    ----------
    model
        The Pyro model.
    draws
        Site name to tensor, with draws first and chains pooled. Draw 7 is the same function for
        every row and every call.
    points
        What all draws share: ``pyro.param`` sites, and weights that have a point estimate.
    chains
        How many Markov chains the draws pool; 1 for other methods.
    method
        The name of the method.
    engine
        The engine that ran, ``"compiled"`` or ``"eager"``; None for adopted draws.
    stats
        A sampler's statistics for each draw, such as ``"diverging"``: arrays ``(chain, draw)``.
    history
        Records of each step, such as ``"loss"`` and ``"lr"``: arrays ``(chain, step)``.
    info
        Numbers that the method reports, such as Laplace's ``"log_evidence"``.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> model = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(scale=0.1))
    >>> posterior = bn.fit(model, x, 2 * x, method="svi", seed=0)
    >>> isinstance(posterior, bn.Posterior), posterior.draws["weight"].shape
    (True, torch.Size([200, 1, 1]))
    >>> posterior.predict([[0.5]]).mean.round(1)
    array([1.])
    """

    model: Callable
    draws: Draws
    points: dict[str, Tensor] = field(default_factory=dict)
    chains: int = 1
    method: str = "adopted"
    engine: str | None = None
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    history: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    # The modules' buffers and frozen weights, as they were at the fit.
    _constants: dict[str, Tensor] = field(default_factory=dict)
    _linearised_at: dict[str, Tensor] = field(default_factory=dict)
    # What a warm start continues from, if not from a draw: sites, and the method's own state.
    _centre: dict[str, Tensor] = field(default_factory=dict)
    _state: dict[str, Tensor] = field(default_factory=dict)
    # How the method extended a BNN, for instance by a prior function: see BNN._extended.
    _extension: dict[str, Any] | None = None
    _schema: Schema | None = None
    _inspected: Model | None = None
    _programs: dict = field(default_factory=dict)

    @classmethod
    def from_draws(
        cls,
        model: Callable,
        draws: Mapping[str, Any],
        *,
        points: Mapping[str, Any] | None = None,
        chains: int = 1,
    ) -> "Posterior":
        """Adopt outside draws, such as those of Pyro's ``MCMC.get_samples``.

        Every latent site needs draws, with draws first and chains one after another. ``points``
        gives the model's ``pyro.param`` sites. Other names are ignored.
        """
        stored, fixed = (
            {n: _own_copy(v, n) for n, v in (t or {}).items()} for t in (draws, points)
        )
        counts = {name: len(value) if value.ndim else 0 for name, value in stored.items()}
        if len(set(counts.values())) != 1 or not min(counts.values()):
            raise ValueError(f"Every site needs the same number of draws, at least one: {counts}.")
        count = min(counts.values())
        if chains < 1 or count % chains:
            raise ValueError(f"{count} draws cannot be split into {chains} equal chains.")
        return cls(model, Draws(count, stored), fixed, chains)

    @classmethod
    def from_arviz(cls, idata: Any, model: Callable) -> "Posterior":
        """Adopt the ``posterior`` group of an ArviZ object."""
        from bayesnets.posterior import groups as posterior_groups

        return posterior_groups.from_arviz(cls, idata, model)

    @classmethod
    def load(cls, path: str | os.PathLike, model: Callable) -> "Posterior":
        """Read a file that ``save`` wrote, given the same model, which need not be trained."""
        from bayesnets.io import files
        from bayesnets.posterior import groups as posterior_groups

        return posterior_groups.from_groups(cls, files.read(path, "posterior")[0], model)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, atomically. ArviZ opens it; it holds no training rows."""
        from bayesnets.io import files
        from bayesnets.posterior import groups as posterior_groups

        files.write(path, "posterior", posterior_groups.file_groups(self), {})

    def predict(
        self, x: Any, *, draws: int | None = None, sites: Sequence[str] = (), engine: str = "eager"
    ) -> "Predictive":
        """Return the predictive distribution of new rows.

        Parameters
        ----------
        x
            Rows in the form used at fitting.
        draws
            Use only this many draws, evenly spread. By default, all.
        sites
            Deterministic sites to keep, in ``Predictive.sites``.
        engine
            ``"compiled"`` pays for many calls on one number of rows, or for very many rows: each
            new shape takes a moment to compile.
        """
        model = self._inspect(x)
        if not model.structure.is_row_wise:
            warnings.warn(
                "This model's output for a row depends on the other rows, as with x.mean(0). Rows "
                "are predicted in one piece, and the result depends on which are passed together.",
                stacklevel=2,
            )
        return self._predict(model, model.convert(x), draws, sites, engine)

    def predict_chunks(
        self,
        x: Any,
        *,
        rows: int = 10_000,
        draws: int | None = None,
        sites: Sequence[str] = (),
        engine: str = "eager",
    ) -> Iterator["Predictive"]:
        """Yield the predictive of ``rows`` rows at a time, to summarise more than memory holds."""
        model = self._inspect(x)
        if not model.structure.is_row_wise:
            raise ValueError("This model cannot be chunked: a row's output depends on other rows.")
        check_count(rows, "rows")
        inputs = model.convert(x)
        pieces = (take_rows(inputs, slice(i, i + rows)) for i in range(0, count_rows(inputs), rows))
        return (self._predict(model, piece, draws, sites, engine) for piece in pieces)

    def diagnostics(self, x: Any) -> "xr.Dataset":
        """Return R-hat and effective sample sizes of the predictions for these rows.

        These say more than the weights' own, which symmetries of the network inflate.
        """
        return self.predict(x).diagnostics()

    def to_arviz(
        self,
        x: Any = None,
        y: Any = None,
        *,
        var_names: Sequence[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: bool = True,
    ) -> Any:
        """Return an ``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.

        Parameters
        ----------
        x, y
            The training rows. ``x`` adds ``posterior_predictive``; ``y`` adds ``observed_data``
            and ``log_likelihood``.
        var_names
            Sites for the ``posterior`` group; by default all that have draws. With ``x``,
            deterministic sites can be named too.
        coords, dims
            Labels for each dimension, and the dimensions of each site after chain and draw.
        log_likelihood
            Whether to include that group.
        """
        from bayesnets.posterior import groups as posterior_groups

        return posterior_groups.to_arviz(
            self, x, y, var_names, coords or {}, dims or {}, log_likelihood
        )

    def __repr__(self) -> str:
        return f"Posterior({self.method}, {self.draws.count} draws of {list(self.draws)})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inspected": None, "_programs": {}}  # rebuilt when needed

    def _inspect(self, x: Any) -> Model:
        """Inspect the model at its first use, and check that these draws are its own."""
        if self._inspected is None:
            model = Model(extended(self.model, self._extension), x, schema=self._schema)
            if not self.info.get("row_wise", True):  # which a few new rows might not reveal
                model.structure = replace(model.structure, is_row_wise=False, is_additive=False)
            if self.method == "adopted":
                self.draws = _without_plate_axes(self.draws, model)
            known = self.draws.shapes | {
                n: tuple(v.shape) for n, v in (self.points | self._constants).items()
            }
            needed = {name: tuple(site.shape) for name, site in model.sites.items()}
            if self._constants:
                needed |= {name: tuple(value.shape) for name, value in model.constants.items()}
            if wrong := {name: shape for name, shape in needed.items() if known.get(name) != shape}:
                found = {name: known.get(name, "missing") for name in wrong}
                raise ValueError(
                    f"These draws are for another model. This one needs the shapes {wrong}, and "
                    f"the posterior has {found}."
                )
            self._inspected, self._schema = model, model.schema
        return self._inspected

    def _evaluate(
        self,
        model: Model,
        x: Inputs,
        numbers: Sequence[int],
        sites: Sequence[str] = (),
        engine: str = "eager",
    ) -> tuple[Any, dict[str, Any]]:
        check_choice(engine, "engine", ("eager", "compiled"))
        programs = self._programs if engine == "compiled" else None
        predictor = Predictor(
            model, self._constants | self.points, self._linearised_at, sites, programs
        )
        outputs = predictor(self.draws, numbers, x)
        return predictor.family, outputs

    def _predict(
        self,
        model: Model,
        x: Inputs,
        draws: int | None,
        sites: Sequence[str],
        engine: str = "eager",
    ) -> "Predictive":
        from bayesnets.predictive.predictive import Predictive

        total, chains = self.draws.count, self.chains
        numbers: Sequence[int] = range(total)
        if draws is not None and draws != total:
            if not isinstance(draws, int | np.integer) or not 1 <= draws <= total:
                raise ValueError(f"draws must be from 1 to the posterior's {total}, not {draws!r}.")
            # Draws from a mixture take turns already, so a stride could skip components.
            is_chain = bool(self.stats) or self.method == "adopted"
            numbers = [n * total // draws for n in range(draws)] if is_chain else range(draws)
            chains = 1 if draws % chains else chains
        family, outputs = self._evaluate(
            model, x, numbers, [sites] if isinstance(sites, str) else sites, engine
        )
        return Predictive(family, chains=chains, **outputs)


def extended(model: Any, extension: Mapping[str, Any] | None) -> Callable:
    """Return the function that a method fitted: the user's model, or an extension of it."""
    if extension is None:
        return model
    if not hasattr(model, "_extended"):
        raise ValueError(
            f"A {extension['kind']} is added to a network's output, so the model must be a bn.BNN. "
            "A hand-written model does not say which of its values is that output."
        )
    return model._extended(**extension)


def _without_plate_axes(draws: Draws, model: Model) -> Draws:
    """Drop the leading axes of size one that Pyro's own ``Predictive`` adds for plates."""
    stored = dict(draws.stored)
    for name in stored.keys() & model.sites.keys():
        while stored[name].ndim > 1 + len(model.sites[name].shape) and stored[name].shape[1] == 1:
            stored[name] = stored[name][:, 0]
    return Draws(draws.count, stored)


def _own_copy(values: Any, name: str) -> Tensor:
    tensor = (
        values.detach().clone() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    )
    if not tensor.isfinite().all():
        raise ValueError(f"The draws of {name!r} hold NaN or infinite values.")
    return tensor
