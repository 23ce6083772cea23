"""The first run of a Pyro function: find its sites and modules."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to, constraints, transform_to

from bayesnets.model.flows import modules_in
from bayesnets.model.frozen import HALVES, shared_weights, widened, widening
from bayesnets.model.indices import checked_indices
from bayesnets.model.inputs import Inputs, count_rows
from bayesnets.model.layers import validation_set_to
from bayesnets.model.modules import Modules, on_device
from bayesnets.model.provenance import Provenance
from bayesnets.model.replay import Message, NotByRowsError, Replay
from bayesnets.model.sites import Role, Site, is_unconstrained, shape_of, support_of


class Discovery(Replay):
    """A run of ``function(x, y)`` that invents a starting value for each site that it meets.

    Four hints are read from a site's ``infer`` dict: ``"weight"`` is the module's parameter that
    the site stands in for, and ``"start"`` is where to start, if not at that parameter.
    ``"index"`` marks an epistemic index, and ``"builtin"`` a site of the library's own. Values lie
    at random around the starts, and ``reach`` multiplies how far.

    Attributes
    ----------
    modules
        Those that the function called.
    provenance
        What was computed from a ``"site"``, from ``"x"`` and from ``"y"``.
    plates
        The plates around each statement, outermost first, each with its axis: None for a loop.
    plate_sizes
        By name.
    after_branch
        The statements that Python made after it had read a site's value.
    """

    def __init__(
        self,
        function: Callable,
        x: Inputs,
        y: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
        validate: bool = False,
        reach: float = 1.0,
    ) -> None:
        super().__init__({}, {}, count_rows(x), dtype)
        self.modules, self.device, self._reach = Modules(function), device, reach
        self.provenance = Provenance({}, validate)
        self.sites: dict[str, Site] = {}
        self.plates: dict[str, dict[str, int | None]] = {}
        self.plate_sizes: dict[str, int] = {}
        self.after_branch: set[str] = set()
        self.registered: dict[int, str] = {}  # id of a module's parameter -> its site
        self.replaced: set[int] = set()  # ids of modules' parameters that latents stand in for
        self._named: list[nn.Module] = []  # by pyro.module
        self.provenance.mark(x, "x")
        self.provenance.mark(y, "y")
        stand_in = self.modules.placed(device)
        mode = widening(shared_weights(self.modules).values())
        with self.modules.borrowed(), self.modules.discovering(), on_device(device):
            self.moved = {
                name: stand_in(tensor)
                for name, tensor in self.modules.tensors().items()
                if tensor.device != device or tensor.dtype in HALVES
            }
            checks = checked_indices(device)
            with validation_set_to(validate), checks, mode(), self, self.provenance:
                self.modules.run(self.moved, x, y)
        reads = set(map(id, self.provenance.reads))
        for module in self._named:  # one that is used but not called: a flow, or net.forward(x)
            if (reads & {*map(id, module.parameters())}) - {*map(id, self.modules.parameters())}:
                self.modules.module.append(module)

    def _pyro_sample(self, msg: Message) -> None:
        self._note_plates(msg)
        if "site" in self.provenance.escaped:
            self.after_branch.add(msg["name"])
        super()._pyro_sample(msg)
        if any(id(p) in self.registered for m in modules_in(msg["fn"]) for p in m.parameters()):
            self._meet_flow(msg["name"])

    def observe(self, name: str, distribution: Any, value: Tensor | None, weight: Any) -> Tensor:
        """Take note of the observed site, and of whether a handler masks or scales it."""
        self.is_weighed_by_handlers = weight is not None
        return super().observe(name, distribution, value, weight)

    def _meet_flow(self, name: str) -> None:
        raise NotByRowsError(f"The distribution at {name!r} has weights of its own.")

    def _note_plates(self, msg: Message) -> None:
        plates = sorted(msg["cond_indep_stack"], key=lambda plate: plate.dim or 0)
        self.plates[msg["name"]] = {plate.name: plate.dim for plate in plates}
        self.plate_sizes |= {plate.name: plate.size for plate in plates}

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
        is_weight = isinstance(initial, nn.Parameter) and is_unconstrained(support)
        if is_weight:
            self.registered[id(initial)] = name
            self._named += _being_registered()
        initial = initial() if callable(initial) else initial
        with torch._C.DisableTorchFunction():  # bookkeeping, not a use by the model
            value = initial.detach().clone()
            start = transform_to(support).inv(value)
        return self._keep(Site(name, Role.POINT, value.shape, start, 0, support, is_weight), value)

    def _latent(self, msg: Message) -> Tensor:
        name, prior, hints = msg["name"], msg["fn"], msg["infer"]
        support, given = support_of(prior), hints.get("start", hints.get("weight"))
        role, spread = Role.INDEX if hints.get("index") else Role.GLOBAL, 0.0
        with torch._C.DisableTorchFunction(), torch.no_grad():
            if support.is_discrete:
                role = Role.SUMMED_OUT
                start = value = prior.sample()
            else:
                _check_link(name, support)
                if given is None:
                    start, spread = _typical_range(prior)
                else:
                    start = biject_to(support).inv(widened(given).expand(shape_of(prior)).clone())
                    self.replaced.add(id(hints.get("weight")))
                value = biject_to(support)(start + self._reach * spread * torch.randn_like(start))
        is_builtin = "builtin" in hints
        site = Site(name, role, value.shape, start, spread, support, "weight" in hints, is_builtin)
        return self._keep(site, value)

    def _keep(self, site: Site, value: Tensor) -> Tensor:
        self.sites[site.name], self.values[site.name] = site, value
        self.provenance.mark(value, "site")
        return value


def _being_registered() -> list[nn.Module]:
    """Return the argument of the ``pyro.module`` that is running, which no message holds."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not pyro.module.__code__:
        frame = frame.f_back
    return [frame.f_locals["nn_module"]] if frame else []


def _check_link(name: str, support: constraints.Constraint) -> None:
    try:
        biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"The latent site {name!r} has the support {support}, which torch cannot map to the "
            "real numbers. Build it from other sites: a covariance from LKJCholesky and scales."
        ) from None


def _typical_range(prior: Distribution) -> tuple[Tensor, float]:
    """Return a centre and a spread to start from; a draw from a vague prior would be too wild."""
    transform = biject_to(support_of(prior))
    try:
        draws = transform.inv(prior.sample((15,))).nan_to_num()
    except NotImplementedError:  # an improper prior
        return torch.zeros(transform.inverse_shape(shape_of(prior))), 0.3
    centre = draws.median(0).values
    spread = 1.5 * (draws - centre).abs().median(0).values
    if is_unconstrained(prior.support):
        with suppress(NotImplementedError):  # not every distribution knows its mean
            centre = torch.where(prior.mean.isfinite(), prior.mean, centre)
    else:  # a prior such as Gamma(0.001, 0.001) has its median at the edge of the floats
        centre = torch.where((spread > 3) | (centre.abs() > 20), 0.0, centre)
    return centre, float(0.3 * spread.mean().clamp(max=1.0))
