"""The first run of a Pyro function: find its sites, choose where they start, and size its work."""

from contextlib import suppress
from dataclasses import dataclass

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints, transform_to

from bayesnets.model.distributions import is_unconstrained, shape_of, support_of
from bayesnets.model.provenance import Watcher
from bayesnets.model.replay import Message, Replay


@dataclass(frozen=True)
class Site:
    """An unknown of the model.

    Attributes
    ----------
    name
        The name in ``pyro.sample`` or ``pyro.param``.
    shape
        The shape of its value.
    start
        The centre of its initial values, in unconstrained space.
    spread
        Their standard deviation; zero if the model gives the initial value.
    support
        The constraint on its value.
    is_latent
        True for ``pyro.sample``; False for ``pyro.param``, which gets a point estimate.
    is_weight
        Whether the initial value comes from a torch module.
    is_index
        Whether it is an epistemic index: a latent site that keeps its prior, and is not inferred.
    """

    name: str
    shape: torch.Size
    start: Tensor
    spread: float
    support: constraints.Constraint
    is_latent: bool
    is_weight: bool
    is_index: bool = False


class Survey(Replay):
    """A replay that invents a starting value for each site that it meets.

    Three hints are read from a site's ``infer`` dict: ``"weight"`` is the module's parameter that
    the site stands in for, and ``"start"`` is where to start, if not at that parameter.
    ``"index"`` marks an epistemic index.
    """

    def __init__(self, rows: int, all_rows: int, dtype: torch.dtype) -> None:
        super().__init__({}, {}, None, rows, dtype)
        self._all_rows = all_rows
        self.watcher = Watcher()
        self.sites: dict[str, Site] = {}
        self.values: dict[str, Tensor] = {}
        self.registered: dict[int, str] = {}  # id of a module's parameter -> its site
        self.replaced: set[int] = set()  # ids of modules' parameters that latents stand in for
        self.discrete: list[str] = []

    def _shown(self, shape: torch.Size) -> tuple[int, ...]:
        return tuple(self._all_rows if size == self.rows else size for size in shape)

    def _point(self, msg: Message) -> Tensor:
        name = msg["name"]
        if name in self.values:
            return self.values[name]
        initial = msg["args"][1] if len(msg["args"]) > 1 else msg["kwargs"].get("init_tensor")
        support = msg["kwargs"].get("constraint", constraints.real)
        if initial is None:  # a PyroParam, which has just put itself in the store
            store = pyro.get_param_store()
            if name not in store:
                raise ValueError(f"pyro.param({name!r}) needs an initial value inside the model.")
            initial, support = store[name], store.get_state()["constraints"][name]
        is_weight = isinstance(initial, torch.nn.Parameter) and is_unconstrained(support)
        if is_weight:
            self.registered[id(initial)] = name
        initial = initial() if callable(initial) else initial
        with torch._C.DisableTorchFunction():  # bookkeeping, not a use by the model
            value = initial.detach().clone()
            start = transform_to(support).inv(value)
        self.sites[name] = Site(name, value.shape, start, 0.0, support, False, is_weight)
        return self._keep(name, value)

    def _latent(self, msg: Message) -> Tensor:
        name, prior, hints = msg["name"], msg["fn"], msg["infer"]
        if prior.support.is_discrete:
            self.discrete.append(name)
            return prior.sample()
        support = support_of(prior)
        transform = biject_to(support)
        given = hints.get("start", hints.get("weight"))
        with torch._C.DisableTorchFunction(), torch.no_grad():
            if given is None:
                start, spread = _typical_range(prior)
            else:
                start = transform.inv(given.expand(shape_of(prior)).clone())
                spread = start.new_zeros(())
                self.replaced.add(id(hints.get("weight")))
            value = transform(start + spread * torch.randn_like(start))
        roles = True, "weight" in hints, bool(hints.get("index"))
        self.sites[name] = Site(name, value.shape, start, float(spread), support, *roles)
        return self._keep(name, value)

    def _keep(self, name: str, value: Tensor) -> Tensor:
        self.values[name] = value
        self.watcher.mark(value, "site")
        return value


def _typical_range(prior: Distribution) -> tuple[Tensor, Tensor]:
    """Return a centre and a spread to start from; a draw from a vague prior would be too wild."""
    transform = biject_to(support_of(prior))
    try:
        draws = transform.inv(prior.sample((15,))).nan_to_num()
    except NotImplementedError:  # an improper prior
        return torch.zeros(transform.inverse_shape(shape_of(prior))), torch.tensor(0.3)
    centre = draws.median(0).values
    spread = 1.5 * (draws - centre).abs().median(0).values
    if is_unconstrained(prior.support):
        with suppress(NotImplementedError):  # not every distribution knows its mean
            centre = torch.where(prior.mean.isfinite(), prior.mean, centre)
    else:  # a prior such as Gamma(0.001, 0.001) has its median at the edge of the floats
        centre = torch.where((spread > 3) | (centre.abs() > 20), 0.0, centre)
    return centre, 0.3 * spread.mean().clamp(max=1.0)
