"""What a fit returns: a model, and draws that are each one whole function."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from bayesnets.errors import CompilationError, warn
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.inputs import count_rows, take_rows
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.binding import Binding, Place, prior_from
from bayesnets.posterior.checks.report import Report
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.process import own_default_device, seeded

if TYPE_CHECKING:  # these, and the groups below, are slow to import, and a fit needs none of them
    import xarray as xr

    from bayesnets.predictive.predictive import Predictive


@dataclass(frozen=True, init=False, eq=False, repr=False)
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
    points: dict[str, Tensor]
    chains: int
    method: str
    engine: str | None
    stats: dict[str, np.ndarray]
    history: dict[str, np.ndarray]
    info: dict[str, Any]
    binding: Binding  # for the library's own use

    def __init__(self, model: Callable, result: FitResult, place: Place = None) -> None:
        shown = {
            name: value for name, value in vars(result).items() if name in Posterior.__annotations__
        }
        vars(self).update(shown, model=model, binding=Binding(model, result, place))

    @classmethod
    @own_default_device()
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
        return cls(model, FitResult(Draws(count, stored), fixed, chains))

    @classmethod
    @own_default_device()
    def from_arviz(cls, idata: Any, model: Callable) -> "Posterior":
        """Adopt the ``posterior`` group of an ArviZ object."""
        from bayesnets.posterior import groups

        result = groups.from_arviz(idata, model)
        if result.schema is None and result.method == "adopted":  # so its numbers are unchecked
            return cls.from_draws(model, result.draws, points=result.points, chains=result.chains)
        return cls(model, result)

    @classmethod
    @own_default_device()
    def load(
        cls, path: str | os.PathLike, model: Callable, *, device: torch.device | str | None = None
    ) -> "Posterior":
        """Read a file that ``save`` wrote, given the same model, which need not be trained.

        ``device`` is where to predict; by default, where the model's modules are, or else ``x``.
        """
        from bayesnets.io import files
        from bayesnets.posterior import groups

        result = groups.from_groups(files.read(path, "posterior")[0], model, device)
        return cls(model, result, device)

    @own_default_device()
    def save(self, path: str | os.PathLike, *, frozen: bool = True) -> None:
        """Write one netCDF file, atomically. ArviZ opens it; it holds no training rows.

        ``frozen=False`` makes the file small. It holds a digest in place of the frozen weights,
        which ``load`` takes from its model and checks. Of Gaussian draws and the Gaussian that
        gives them again, it holds only the smaller.
        """
        from bayesnets.io import files
        from bayesnets.posterior import groups

        files.write(path, "posterior", groups.file_groups(self.binding, frozen), {})

    @own_default_device()
    def as_prior(self) -> Any:
        """Return a prior for ``BNN``, to learn from new rows without forgetting the old.

        It is the Gaussian of a Laplace, SVI, IVON or SWAG fit, correlations included. Weights with
        a point estimate keep it. The likelihood's own unknowns, such as the noise, start afresh.

        Examples
        --------
        >>> import torch, bayesnets as bn
        >>> x, net = torch.linspace(-1, 1, 20)[:, None], torch.nn.Linear(1, 1)
        >>> likelihood, method = bn.nn.Gaussian(0.1), bn.infer.Laplace(steps=50)
        >>> first = bn.fit(bn.BNN(net, likelihood), x[:10], 2 * x[:10], method=method)
        >>> later = bn.BNN(net, likelihood, first.as_prior())
        >>> both = bn.fit(later, x[10:], 2 * x[10:], method=method, init=first)
        """
        return prior_from(self.model, self.binding)

    @own_default_device()
    def predict(
        self,
        x: Any = None,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        observed: str | None = None,
        redraw: Collection[str] | None = None,
        draws: int | None = None,
        sites: Sequence[str] = (),
        engine: str = "eager",
    ) -> "Predictive":
        """Return the predictive distribution of new rows.

        Parameters
        ----------
        x
            Rows in the form used at fitting, or a DataLoader of them. If batches give outputs of
            several lengths, they are padded on the right with entries that do not count.
        args, kwargs
            The model's arguments, in place of ``x``. What is observed may be None.
        observed
            The site to predict, if several are observed.
        redraw
            The latent sites to draw from their priors, because they belong to the new rows. The
            spread that this adds is aleatoric. None takes those in an observed site's plate, and
            ``()`` keeps all the fitted values.
        draws
            Use only this many draws, evenly spread. By default, all.
        sites
            Deterministic sites to keep, in ``Predictive.sites``.
        engine
            ``"compiled"`` pays for many calls on one number of rows, or for very many rows: each
            new shape takes a moment to compile.

        Warns
        -----
        UserWarning
            If a classifier is given a value far outside the range of its training rows.
        """
        sites, redraw = (_listed(names) for names in (sites, redraw))
        options: dict[str, Any] = {"observed": observed, "redraw": redraw, "draws": draws}
        if isinstance(x, DataLoader):
            return self._predict_batches(x, sites=sites, engine=engine, **options)
        call = Call.of(x, None, args, kwargs)
        model = self.binding.model_of(call, observed, by_rows=not redraw)
        if isinstance(model, GeneralModel):
            if check_choice(engine, "engine", ("eager", "compiled")) == "compiled":
                raise CompilationError("A model without rows predicts with engine='eager' only.")
            if x is not None and not observed and self.binding.result.outline.target == "":
                warn(
                    "The model observes something other than y itself, and that is what this "
                    "predicts, so score it on that scale. Name the site in observed to confirm."
                )
            return self.binding.predict_site(model, sites=sites, lacks_y=x is not None, **options)
        if observed not in (None, model.observed):
            raise ValueError(f"The model observes only {model.observed!r}, and not {observed!r}.")
        rows, _ = call.rows(model.function) or (x, None)
        return self.binding.predict_new(model, model.convert(rows), draws, sites, engine)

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
        model = self.binding.model_of(Call(x))
        if not model.has_rows:
            raise ValueError("A general model cannot be chunked. Call predict on each piece of x.")
        if not model.shortcuts.chunks:
            raise ValueError("This model cannot be chunked: a row's output depends on other rows.")
        check_count(rows, "rows")
        inputs, sites = model.convert(x), _listed(sites)
        pieces = (take_rows(inputs, slice(i, i + rows)) for i in range(0, count_rows(inputs), rows))
        return (self.binding.predict_new(model, piece, draws, sites, engine) for piece in pieces)

    @own_default_device()
    def check(
        self,
        x: Any = None,
        y: Any = None,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Report:
        """Return a report on whether the fit can be trusted, with a cure for each problem.

        It prints well, and has ``ok``, ``problems`` and ``table``.

        Parameters
        ----------
        x, y
            Held-out rows, which add coverage and calibration to what ``fit`` found. Adopted
            draws need ``x`` for their R-hat too.
        args, kwargs
            The model's arguments, with held-out observations, in place of ``x`` and ``y``.
        """
        from bayesnets.posterior.checks.request import report_of

        return report_of(self.binding, Call.of(x, y, args, kwargs), self.predict)

    @own_default_device()
    @torch.inference_mode(False)
    def to_module(self, draws: int | Sequence[int] | None = None) -> torch.nn.Module:
        """Return a torch module, which can be differentiated in its input and exported.

        ``module(x)`` takes a tensor, or a dict of them. It gives a dict with ``mean`` or ``probs``,
        as ``predict`` does. With several draws it adds ``aleatoric`` and ``epistemic``, as
        ``decompose`` does. The module holds copies of the weights, as buffers.

        Parameters
        ----------
        draws
            How many, as for ``predict``; or a list of their numbers, so ``[7]`` is one function.

        Raises
        ------
        ValueError
            If the model has no rows or draws random numbers of its own, or if its likelihood has
            no closed form for the mean and the variance.

        Examples
        --------
        >>> import torch, bayesnets as bn
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> model = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(scale=0.1))
        >>> module = bn.fit(model, x, 2 * x, method="laplace", seed=0).to_module()
        >>> list(module(x))
        ['mean', 'aleatoric', 'epistemic']
        >>> torch.func.grad(lambda x: module(x)["mean"].sum())(x[:1]).round(decimals=1)
        tensor([[2.]])
        """
        from bayesnets.posterior.serving import PosteriorModule

        return PosteriorModule(self.binding, draws).eval()

    def diagnostics(self, x: Any) -> "xr.Dataset":
        """Return R-hat and effective sample sizes of the predictions for these rows.

        These say more than the weights' own, which symmetries of the network inflate.
        """
        return self.predict(x).diagnostics()

    @own_default_device()
    def to_arviz(
        self,
        x: Any = None,
        y: Any = None,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        prior: bool = False,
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
        args, kwargs
            The arguments of the fit, in place of ``x`` and ``y``.
        prior
            Whether to add ``prior`` and ``prior_predictive``.
        var_names
            Sites for the ``posterior`` group; by default all that have draws. With the data,
            deterministic sites and summed-out discrete ones can be named too.
        coords, dims
            Labels for each dimension, and the dimensions of each site after chain and draw. A
            plate is a dimension already.
        log_likelihood
            Whether to include that group.
        """
        from bayesnets.posterior import inference_data

        call, names = Call.of(x, y, args, kwargs), _listed(var_names)
        return inference_data.of(
            self.binding, call, names, coords or {}, dims or {}, log_likelihood, prior
        )

    def _predict_batches(self, loader: DataLoader, **options: Any) -> "Predictive":
        from bayesnets.predictive.padding import padded_alike

        if isinstance(loader.sampler, RandomSampler) or loader.drop_last:
            raise ValueError(
                "This DataLoader shuffles or drops rows, so its predictions could not be matched "
                "with their targets. Make one with shuffle=False and drop_last=False."
            )
        with seeded(0):  # a loader draws on the default generator
            batches = (item[0] if isinstance(item, tuple | list) else item for item in loader)
            parts = [self.predict(batch, **options) for batch in batches]
        if not parts:
            raise ValueError("The DataLoader is empty.")
        return parts[0].concatenate(padded_alike(parts))

    def __repr__(self) -> str:
        return f"Posterior({self.method}, {self.draws.count} draws of {list(self.draws)})"


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _own_copy(values: Any, name: str) -> Tensor:
    tensor = (
        values.detach().clone() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    )
    if not tensor.isfinite().all():
        raise ValueError(f"The draws of {name!r} hold NaN or infinite values.")
    return tensor
