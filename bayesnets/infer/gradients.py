"""Find the sites that move the density in a way that its gradient does not show.

Every method follows that gradient. ``math.exp(site)`` cuts it, and a hard threshold has none, so an
optimiser leaves such a site to its prior. A site is suspect if a term has no gradient in it, or if
Python has read its number. It is named only once a move has shown a change with no slope to match.
An ordinary network has no suspect, and so costs one gradient on a few rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bayesnets.infer.feasible import drawn_in
from bayesnets.infer.method import Method
from bayesnets.infer.start import initial, jittered
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.replay import Replay
from bayesnets.model.shortcuts import FAILURES, Point
from bayesnets.model.sites import Site, is_unconstrained
from bayesnets.posterior.checks.report import Finding
from bayesnets.runtime.data import Data, Table
from bayesnets.runtime.seeds import Seed

_ROWS = 512  # of a hand-written model's table: a threshold shows only where a row crosses it
_REACHES = (0.5, -0.5, 5.0, -5.0, 500.0)  # in unconstrained space; the last is for raw units
_HALVINGS = 24  # of a move, after which only a jump is left of its change
_SHORT_STEPS, _MISMATCH = (1e-2, -2e-3), 0.1  # over which a gradient must explain the change
_ROUNDING = 64  # units in the last place
_FEW = 32  # entries of a site. In a larger one, those without a gradient are a network's dead units
_MOST_NAMED = 8
_HAVE_AN_ACCEPT_STEP = ("nuts", "hmc")
_READ_NUMBERS = Tensor.item, Tensor.__float__, Tensor.tolist, torch.tensor, torch.as_tensor
_CAUSE = (
    "math.exp(), float(), .item(), .detach(), torch.no_grad(), NumPy and torch.tensor([a, b]) all "
    "cut a gradient. Keep to torch's functions, such as torch.exp and torch.stack([a, b])."
)

Masks = dict[str, Tensor]  # the entries to move, by site


@torch.enable_grad()
def check_gradients(model: BoundModel, method: Method, data: Data, few: Batch) -> list[Finding]:
    """Return a finding for cut gradients, and one for thresholds, if there are any."""
    sites = [site for site in model.sites.values() if _is_judged(site, method)]
    if isinstance(data, Table) and model.shortcuts.minibatches and any(map(_is_by_hand, sites)):
        few = next(data.shuffled(min(_ROWS, model.rows_per_pass()), Seed(0)))
    jumps: dict[str, bool] = {}
    with suppress(*FAILURES):  # a model that cannot be differentiated here fails in the fit itself
        jumps.update(islice(_Probe(model, sites, few).unexplained(), _MOST_NAMED) if sites else ())
    cut, hard = ([name for name in jumps if jumps[name] is kind] for kind in (False, True))
    is_exact, findings = method.name in _HAVE_AN_ACCEPT_STEP, []
    if cut:
        effect = "be very slow, and may not mix" if is_exact else "misplace them"
        trouble = (
            f"The model's density depends on the sites {cut}, but its gradient misses that, so "
            f"{method.name!r} will {effect}. {_CAUSE}"
        )
        findings.append(Finding.at_most("sites with a cut gradient", len(cut), 0, trouble))
    if hard and not is_exact:  # the chains' own checks tell whether they have crossed the steps
        trouble = (
            f"The model's density depends on the sites {hard} only in steps, as through a "
            f"comparison, rounding or an index. {method.name!r} follows gradients, and so cannot "
            "learn them. Smooth the step with torch.sigmoid, make the site a Categorical, which is "
            "summed out, or use method='nuts'."
        )
        findings.append(Finding.at_most("sites behind a threshold", len(hard), 0, trouble))
    return findings


def _is_by_hand(site: Site) -> bool:
    return not (site.is_weight or site.is_builtin)


def _is_judged(site: Site, method: Method) -> bool:
    """A weight with no prior may be stopped on purpose, as may any in an epistemic network."""
    if method.takes_index:
        return False
    return site.is_latent or not site.is_weight


class _Term(NamedTuple):
    """A part of the log density at one point, how far rounding may move it, and its gradient."""

    value: float
    rounding: float
    slopes: dict[str, Tensor]

    def differs_from(self, other: "_Term") -> bool:
        """Tell whether both are finite, and further apart than rounding would put them."""
        return abs(self.value - other.value) > self.rounding + other.rounding

    def is_flat_in(self, masks: Masks) -> bool:
        """Tell whether these entries have no gradient at all."""
        slopes = (self.slopes[name][mask] for name, mask in masks.items())
        return math.isfinite(self.value) and not any(slope.any() for slope in slopes)


class _Readings(TorchFunctionMode):
    """While active, keeps the tensors with a gradient whose numbers Python takes."""

    def __init__(self) -> None:
        super().__init__()
        self.read: list[Tensor] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _READ_NUMBERS and not getattr(result, "requires_grad", False):
            self.read += [t for t in tree_leaves(args) if getattr(t, "requires_grad", False)]
        return result


class _Probe:
    """Moves some sites from a point near the start, at which no weight is zero."""

    def __init__(self, model: BoundModel, sites: list[Site], rows: Batch) -> None:
        self._model, self._rows, self._sites = model, rows, {site.name: site for site in sites}
        self._layout = density = Density(model)
        near = jittered(density, initial(density, Seed(0)), Seed(1))
        near = drawn_in(density, Table(rows), near) if model.has_walls else near
        self._origin = density.split(near)
        self._values: Point = {}  # of the latent sites at the origin

    def unexplained(self) -> Iterator[tuple[str, bool]]:
        """Yield each site whose gradient misses a change, and whether that change is a jump."""
        with _Readings() as readings:
            leaves, replay = self._run(self._origin)
        self._values = {name: site.value.detach() for name, site in replay.latents.items()}
        read = _slopes([tensor.sum() for tensor in readings.read], leaves)
        for part in (self._likelihood, self._priors):
            if not (terms := part(replay)):
                continue
            here = self._term(terms, leaves)
            flat = self._flat_entries(here)
            if flat and any(self._changes(part, here, flat, reach) for reach in _REACHES):
                for name, mask in flat.items():
                    if (is_jump := self._hidden_change(part, here, {name: mask})) is not None:
                        yield name, is_jump
            for name, site in self._sites.items():
                is_suspect = _is_by_hand(site) and read[name].any() and here.slopes[name].any()
                if is_suspect and self._is_mismatched(part, here, name):
                    yield name, False

    @cached_property
    def _direction(self) -> dict[str, Tensor]:
        noise = Seed(2).normal(self._layout.size, like=self._layout.prior_mean)
        return self._layout.split(noise.sign() + noise / 4)

    def _likelihood(self, replay: Replay) -> list[Tensor]:
        terms = [observation.by_row() for observation in replay.observations.values()]
        terms += [factor.log_prob() for factor in replay.factors.values()]
        marginal = getattr(replay, "marginal", None)
        return [*terms, marginal] if isinstance(marginal, Tensor) else terms

    def _priors(self, replay: Replay) -> list[Tensor]:
        """Score the origin's values, so that a site counts only as a parameter of others."""
        return [
            statement._replace(value=self._values[name]).log_prob()
            for name, statement in replay.latents.items()
            if name not in self._model.shortcuts.fixed_priors
            and not self._model.sites[name].is_builtin
        ]

    def _run(self, point: Point) -> tuple[dict[str, Tensor], Replay]:
        leaves = {name: point[name].clone().requires_grad_() for name in self._sites}
        with self._model.comparable():
            return leaves, self._model.run({}, self._rows.x, self._rows.y, free={**point, **leaves})

    def _term(self, terms: list[Tensor], leaves: Mapping[str, Tensor]) -> _Term:
        numbers = torch.cat([term.detach().cpu().double().flatten() for term in terms])
        precision = max(torch.finfo(term.dtype).eps for term in terms)
        rounding = _ROUNDING * precision * float(numbers.abs().sum() + len(numbers))
        return _Term(float(numbers.sum()), rounding, _slopes(terms, leaves))

    def _at(self, part: Callable, masks: Masks, reach: float, slopes: bool = True) -> _Term:
        """Return the term after a move. Where the model is not defined, it is NaN."""
        point = dict(self._origin)
        for name, mask in masks.items():
            site = self._sites[name]
            is_free = _is_by_hand(site) and is_unconstrained(site.support)
            step = reach if is_free else max(-2.0, min(reach, 2.0)) / (1 + 4 * site.is_weight)
            point[name] = point[name] + step * mask * self._direction[name]
        try:
            leaves, replay = self._run(point)
        except FAILURES:
            return _Term(math.nan, math.nan, _slopes([], point))
        return self._term(part(replay), leaves if slopes else {})

    def _flat_entries(self, here: _Term) -> Masks:
        masks = {name: slope == 0 for name, slope in here.slopes.items()}
        few = {n for n, s in self._sites.items() if _is_by_hand(s) and masks[n].numel() <= _FEW}
        return {n: mask for n, mask in masks.items() if (mask.any() if n in few else mask.all())}

    def _changes(self, part: Callable, here: _Term, masks: Masks, reach: float) -> bool:
        return self._at(part, masks, reach, slopes=False).differs_from(here)

    def _hidden_change(self, part: Callable, here: _Term, masks: Masks) -> bool | None:
        """Close in on a change, and tell whether it is a jump. None if a gradient turns up.

        One does where a dead unit wakes, or between the two flat ends of a clamp.
        """
        for reach in _REACHES:
            ends = [(0.0, here), (reach, last := self._at(part, masks, reach))]
            if not last.differs_from(here):
                continue
            for _ in range(_HALVINGS):
                if not last.is_flat_in(masks):
                    break
                middle = (ends[0][0] + ends[1][0]) / 2
                last = self._at(part, masks, middle)
                gaps = [abs(term.value - last.value) for _, term in ends]
                ends[gaps[0] >= gaps[1]] = middle, last
            else:
                return ends[0][1].differs_from(ends[1][1])
        return None

    def _is_mismatched(self, part: Callable, here: _Term, name: str) -> bool:
        """Tell whether short steps each change the term by what no slope on the way would."""
        masks = {name: torch.ones_like(self._origin[name], dtype=torch.bool)}
        for step in _SHORT_STEPS:
            there = self._at(part, masks, step)
            change, move = there.value - here.value, step * self._direction[name]
            low, high = sorted(float((term.slopes[name] * move).sum()) for term in (here, there))
            slack = _MISMATCH * max(abs(change), -low, high) + here.rounding + there.rounding
            if not (change < low - slack or change > high + slack):
                return False
        return True


def _slopes(terms: list[Tensor], leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the gradient of the terms' sum, with zeros where it has none."""
    if not (leaves and (sums := [term.sum() for term in terms if term.requires_grad])):
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(sums, [*leaves.values()], retain_graph=True, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))
