"""Give each chain a whitening, and a start in its coordinates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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


def suits_whitening(problem: Problem, density: Density) -> bool:
    """Tell whether a density is not huge, and no network's, whose curvature is too local."""
    if problem.start.resumes_0_1:  # that version did not whiten, and its checkpoint goes on
        return False
    return density.size <= _MOST_LATENTS and not is_network(density.model)


def whiten_if_cheap(
    problem: Problem, density: Density, starts: Sequence[Tensor], steps: int
) -> tuple[list[Whitening], list[Tensor]] | None:
    """Do as ``whiten``, for a method that will take ``steps`` gradients and never whiten again.

    Return None unless that is cheap, and succeeds for each chain.
    """
    data, model = problem.data, problem.model
    is_function = isinstance(data, Table) and model.structure.is_repeatable
    if not (is_function and suits_whitening(problem, density)):
        return None
    if model.shortcuts.minibatches and problem.numbers_read > _MOST_WORK:
        return None
    gradient = problem.runner.gradient(density, starts[0], steps)
    whitenings, moved = whiten(gradient, starts, problem.seed / "whitening")
    kept_its_start = any(z is start for z, start in zip(moved, starts, strict=True))
    return None if kept_its_start else (whitenings, moved)


def whiten(
    gradient: Gradient, starts: Sequence[Tensor], seed: Seed
) -> tuple[list[Whitening], list[Tensor]]:
    """Return for each chain a whitening, and an overdispersed start in its coordinates.

    ``gradient`` gives the negative log density and its gradient, as ``Runner.gradient`` does. Each
    chain descends from its own start, so chains that find different modes stay apart, and R-hat
    shows it. A chain that finds neither a mode nor a bulk keeps its coordinates and start.
    """
    like, generator = starts[0], np.random.default_rng(int(seed))
    points = [start.cpu().numpy().astype(float) for start in starts]
    search = partial(find_mode, generator=generator, precision=torch.finfo(like.dtype).eps)

    def potential(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(like.new_tensor(point))
        found = float(value), slope.cpu().numpy().astype(float)
        is_finite = math.isfinite(found[0]) and np.isfinite(found[1]).all()
        return found if is_finite else (math.inf, np.zeros_like(point))

    with np.errstate(all="ignore"):
        modes: list[Mode | None] = [None] * len(points)
        if len(like) <= _MOST_FOR_A_MODE:
            scouts = points[0] + generator.uniform(-_REACH, _REACH, (_SCOUTS, len(like)))
            modes = _modes(partial(search, potential), points, scouts)
        bulks = list[Mode]()
        for chain, mode in enumerate(modes):
            if not (mode and mode.is_central):
                bulk = _bulk(potential, search, mode.centre if mode else points[chain], bulks)
                bulks += [bulk] if bulk else []
                modes[chain] = bulk or mode

    whitenings, moved, ones = [], [], torch.ones_like(like)
    for start, mode in zip(starts, modes, strict=True):
        if mode:
            whitenings.append(Whitening(like.new_tensor(mode.centre), like.new_tensor(mode.scale)))
            moved.append(like.new_tensor(_dispersed(potential, mode, generator)))
        else:
            whitenings.append(
                Whitening(0 * ones, ones.diag() if len(like) <= _MOST_DENSE else ones)
            )
            moved.append(start)
    return whitenings, moved


def _modes(search: Search, points: list[np.ndarray], scouts: np.ndarray) -> list[Mode | None]:
    """Give each chain its own mode, unless that is negligible, or a weighty one has no chain."""
    found = list[Mode | None]()
    for point in [*points, *scouts]:
        found.append(search(point, [mode for mode in found if mode]))
        if len(found) == len(points) and not any(found):
            return found
    heaviest, *_ = ranked = sorted(filter(None, found), key=lambda mode: -mode.log_mass)
    least = heaviest.log_mass - _NEGLIGIBLE
    own = [mode if mode and mode.log_mass > least else heaviest for mode in found[: len(points)]]
    for mode in ranked:
        spare = [n for n in range(len(own)) if own[n] in own[:n]]
        if spare and mode not in own and mode.log_mass > heaviest.log_mass - _WEIGHTY:
            own[spare[-1]] = mode
    return list(own)


def _bulk(
    potential: Potential, search: Search, point: np.ndarray, known: list[Mode]
) -> Mode | None:
    """Return the bulk that a point leads to, with its correlations if they are not too many."""
    bulk = find_bulk(potential, point, known)
    if not bulk or bulk in known or len(point) > _MOST_DENSE:
        return bulk
    blur, bulk = Blur(potential, bulk.scale), replace(bulk, scale=np.diag(bulk.scale))
    return search(blur, bulk.centre, known, bulk.scale) or bulk


def _dispersed(potential: Potential, mode: Mode, generator: np.random.Generator) -> np.ndarray:
    """Draw a z that is wider than the posterior, unless a wall stands there."""
    z, lowest = _DISPERSION * generator.normal(size=len(mode.centre)), potential(mode.centre)[0]
    while potential(position((mode.centre, mode.scale), z))[0] > lowest + 10 * (z @ z + len(z)):
        z *= 0.7
    return z
