"""Give each chain a whitening, and a start in its coordinates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnets.compiler.frames import position
from bayesnets.infer.problem import Problem
from bayesnets.infer.whitening.bulk import Blur, find_bulk
from bayesnets.infer.whitening.mode import Mode, Potential, find_mode
from bayesnets.model.density import Density
from bayesnets.model.symmetry import is_network
from bayesnets.runtime.data import Table
from bayesnets.runtime.runner import Gradient
from bayesnets.runtime.seeds import Seed

# A curvature takes two gradients for each latent, and a step a product with a matrix. A larger
# model only has each latent rescaled.
_MOST_DENSE, _MOST_LATENTS = 300, 100_000
_MOST_FOR_A_MODE = 50  # with more latents, the bulk is quicker to find, and often far from the mode
_SCOUTS, _REACH = 12, 3.0  # further descents, from this far around in unconstrained space
_WEIGHTY, _NEGLIGIBLE = 3.0, 7.0  # nats by which a mode's mass falls short of the heaviest's
_DISPERSION = 2.0  # of the starts, in standard deviations
_MOST_WORK = 2**22  # numbers in a pass over all rows, where a method would read minibatches
FEWEST_STEPS = 100  # a shorter run would take less time than the search for a mode

Search = Callable[..., Mode | None]


class Whitening(NamedTuple):
    """A ``Frame``: ``centre`` is ``(size,)``, and ``scale`` is ``(size, size)`` or its diagonal."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, centre: Tensor, scale: Tensor) -> "Whitening":
        """Return one whose ``scale`` has the form that its size calls for."""
        return cls(centre, scale.diag() if scale.ndim == 1 and len(scale) <= _MOST_DENSE else scale)


def suits_whitening(problem: Problem, density: Density) -> bool:
    """Tell whether a density is not huge, and no network's, whose curvature is too local."""
    if problem.start.resumes_0_1:  # that version did not whiten, and its checkpoint goes on
        return False
    return density.size <= _MOST_LATENTS and not is_network(density.model)


def whiten_if_cheap(
    problem: Problem, density: Density, starts: Sequence[Tensor], steps: int
) -> tuple[list[Whitening], list[Tensor]] | None:
    """Do as ``whiten``, if that is cheap beside a run that will take ``steps`` gradients."""
    data, model = problem.data, problem.model
    is_function = isinstance(data, Table) and model.structure.is_repeatable
    if not (is_function and suits_whitening(problem, density)):
        return None
    if model.shortcuts.minibatches and problem.numbers_read > _MOST_WORK:
        return None
    gradient = problem.runner.gradient(density, starts[0], steps)
    return whiten(gradient, starts, density.start, problem.seed / "whitening")


def whiten(
    gradient: Gradient, starts: Sequence[Tensor], centre: Tensor, seed: Seed
) -> tuple[list[Whitening], list[Tensor]] | None:
    """Return for each chain a whitening, and an overdispersed start in its coordinates.

    ``gradient`` gives the negative log density and its gradient, as ``Runner.gradient`` does. Each
    chain descends from its own start, so chains that find different modes stay apart, and R-hat
    shows it. A slope's random start, times a column in raw units, can overflow or saturate a link,
    so one more descent begins at the ``centre`` that the starts were drawn around. Return None if
    no descent finds anything.
    """
    like, generator = starts[0], np.random.default_rng(int(seed))
    *points, tamest = (start.cpu().numpy().astype(float) for start in (*starts, centre))
    search = partial(find_mode, generator=generator, precision=torch.finfo(like.dtype).eps)

    def potential(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(like.new_tensor(point))
        found = float(value), slope.cpu().numpy().astype(float)
        is_finite = math.isfinite(found[0]) and np.isfinite(found[1]).all()
        return found if is_finite else (math.inf, np.zeros_like(point))

    size, chains = len(like), len(points)
    scouts = points[0] + generator.uniform(-_REACH, _REACH, (_SCOUTS * (size <= _MOST_DENSE), size))
    with np.errstate(all="ignore"):
        if size <= _MOST_FOR_A_MODE:
            modes = _modes(partial(search, potential), points, list(scouts))
            bulks = _bulks(potential, modes, [*points, tamest])
        else:
            bulks = _bulks(potential, [], [*points, tamest, *scouts])
        # These masses are rough, by up to a nat for each latent.
        modes = _assigned(bulks, chains, _NEGLIGIBLE + size)
        modes = _correlated(potential, search, modes) if size <= _MOST_DENSE else modes

    if not modes:
        return None
    return (
        [Whitening.of(like.new_tensor(mode.centre), like.new_tensor(mode.scale)) for mode in modes],
        [like.new_tensor(_dispersed(potential, mode, generator)) for mode in modes],
    )


def _modes(search: Search, points: list[np.ndarray], scouts: list[np.ndarray]) -> list[Mode]:
    """Return a mode for each chain, or none at all."""
    found = list[Mode | None]()
    for point in [*points, *scouts]:
        found.append(search(point, list(filter(None, found))))
        if len(found) == len(points) and not any(found):
            break
    return _assigned(found, len(points), _NEGLIGIBLE)


def _bulks(potential: Potential, modes: list[Mode], points: list[np.ndarray]) -> list[Mode | None]:
    """Return the bulk that each point leads to, by way of its mode if it has one."""
    found = list[Mode | None]()
    for mode, point in zip_longest(modes, points):
        if not (mode and mode.is_central):
            known = [other for other in found if other and other.is_central]
            mode = find_bulk(potential, mode.centre if mode else point, known) or mode
        found.append(mode)
    return found


def _assigned(found: list[Mode | None], chains: int, negligible: float) -> list[Mode]:
    """Give each chain its own mode, unless that is negligible, or a weighty one has no chain."""
    if not (ranked := sorted(filter(None, found), key=lambda mode: -mode.log_mass)):
        return []
    most = ranked[0].log_mass
    own = [m if m and m.log_mass > most - negligible else ranked[0] for m in found[:chains]]
    for mode in ranked:
        spare = [n for n in range(chains) if own[n] in own[:n] or own[n].log_mass < most - _WEIGHTY]
        if spare and mode not in own and mode.log_mass > most - _WEIGHTY:
            own[spare[-1]] = mode
    return own


def _correlated(potential: Potential, search: Search, modes: list[Mode]) -> list[Mode]:
    """Give each bulk the curvature of its blurred density, until that fails: it would again."""
    full = dict[Mode, Mode]()
    for bulk in dict.fromkeys(mode for mode in modes if mode.scale.ndim == 1):
        blur, known = Blur(potential, bulk.scale), list(full.values())
        if not (mode := search(blur, bulk.centre, known, np.diag(bulk.scale))):
            break
        is_there = mode not in known and mode.holds(bulk.centre, blur)
        full[bulk] = replace(mode, centre=bulk.centre) if is_there else mode  # for a warm start
    return [full.get(mode, mode) for mode in modes]


def _dispersed(potential: Potential, mode: Mode, generator: np.random.Generator) -> np.ndarray:
    """Draw a z that is wider than the posterior, unless a wall stands there."""
    z, lowest = _DISPERSION * generator.normal(size=len(mode.centre)), potential(mode.centre)[0]
    while potential(position((mode.centre, mode.scale), z))[0] > lowest + 10 * (z @ z + len(z)):
        z *= 0.7
    return z
