"""Whiten on a sample of the rows, and then move each centre to the mode of them all.

A sample shows the curvature of a few shared latents well. Its mode is off by several standard
deviations, or by hundreds if a few rows are wild or heavily weighted.
"""

import math

import numpy as np

from bayesnets.infer.problem import Problem
from bayesnets.infer.sweeps import log_joint_of_all
from bayesnets.infer.whitening.mode import descend
from bayesnets.infer.whitening.placing import Whitening
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.shortcuts import FAILURES

_NUMBERS, _ROWS_PER_LATENT = 2**19, 20  # in a sample, and its least size
_MOST_PASSES, _NEAR = 50, 0.1  # the descent ends this many sds from the mode


def sample_of(problem: Problem, density: Density) -> Batch | None:
    """Return weighted rows that stand for the data: all of them, unless they are many."""
    share = _NUMBERS / problem.numbers_read if problem.has_many_rows else 1
    size = max(int(share * len(problem.data)), _ROWS_PER_LATENT * density.size)
    return problem.gathered.sample(size, problem.seed / "sample")


def recentred(problem: Problem, density: Density, frames: list[Whitening]) -> list[Whitening]:
    """Return the frames after a descent on all rows. Frames that are alike share one."""
    like, moved = frames[0].centre, dict[bytes, np.ndarray]()

    def potential(point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            value, slope = log_joint_of_all(problem, density, like.new_tensor(point))
        except FAILURES:
            return math.inf, 0 * point
        is_finite = math.isfinite(value) and slope.isfinite().all()
        return (-value, -slope.cpu().numpy()) if is_finite else (math.inf, 0 * point)

    def centre_of(frame: Whitening) -> np.ndarray:
        centre, scale = (part.cpu().double().numpy() for part in frame)
        if (key := centre.tobytes()) not in moved:
            moved[key] = descend(potential, centre, scale, _MOST_PASSES, _NEAR)
        return moved[key]

    return [frame._replace(centre=like.new_tensor(centre_of(frame))) for frame in frames]
