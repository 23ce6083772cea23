"""Whiten on a sample of the rows, and then mend the result on them all.

A sample shows the curvature of a few shared latents well, unless it misses a rare category. Its
mode is off by several standard deviations, or by hundreds if a few rows are wild or heavy.
"""

import math

import numpy as np
from torch import Tensor

from bayesnets.infer.problem import Problem
from bayesnets.infer.sweeps import log_joint_of_all
from bayesnets.infer.whitening.mode import Potential, descend
from bayesnets.infer.whitening.placing import Whitening, potential_of
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.shortcuts import FAILURES

_NUMBERS, _ROWS_PER_LATENT = 2**19, 20  # in a sample, and its least size
_MOST_PASSES, _NEAR = 50, 0.1  # the descent ends this many sds from the mode
_MOST_PROBES, _MOST_BEND = 10, 3.0


def sample_of(problem: Problem, density: Density) -> Batch | None:
    """Return weighted rows that stand for the data: all of them, unless they are many."""
    share = _NUMBERS / problem.numbers_read if problem.has_many_rows else 1
    size = max(int(share * len(problem.data)), _ROWS_PER_LATENT * density.size)
    return problem.gathered.sample(size, problem.seed / "sample")


def mended_on_all_rows(
    problem: Problem, density: Density, frames: list[Whitening]
) -> list[Whitening]:
    """Return the frames narrowed and moved as all rows ask. Those that are alike share the work."""
    like, moved = frames[0].centre, dict[bytes, Whitening]()

    def gradient(theta: Tensor) -> tuple[Tensor, Tensor]:
        try:
            value, slope = log_joint_of_all(problem, density, theta)
        except FAILURES:
            value, slope = -math.inf, theta
        return slope.new_tensor(-value), -slope

    potential = potential_of(gradient, like)

    def mended(frame: Whitening) -> Whitening:
        centre, scale = (part.cpu().double().numpy() for part in frame)
        if (key := centre.tobytes()) not in moved:
            scale = _narrowed(potential, centre, scale)
            centre = descend(potential, centre, scale, _MOST_PASSES, _NEAR)
            moved[key] = Whitening(like.new_tensor(centre), like.new_tensor(scale))
        return moved[key]

    return list(map(mended, frames))


def _narrowed(potential: Potential, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Shorten each axis on which the slope changes far too fast, for the sample lacked its rows."""
    slope, generator, reach = potential(centre)[1], np.random.default_rng(0), 0.25
    for _ in range(_MOST_PROBES):
        signs = generator.choice([-1.0, 1.0], len(centre))
        value, there = potential(centre + reach * scale @ signs)
        if value == math.inf:
            reach /= 30
            continue
        bends = np.abs((there - slope) @ scale) / reach  # about 1 if the scale is right
        if not (is_wide := bends > max(_MOST_BEND, math.sqrt(bends.max()))).any():
            break
        scale = scale / np.where(is_wide, np.sqrt(bends).clip(max=30), 1)
    return scale
