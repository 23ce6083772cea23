"""What a checkpoint knows its fit by."""

import re
from typing import Any

import torch

from bayesnets.infer.method import Method
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.model.density import Density
from bayesnets.runtime.checkpoint import digest


def identity_of(problem: Problem, method: Method, engine: str) -> dict[str, Any]:
    """Describe all that the draws depend on, for a checkpoint to be compared with."""
    model, density, held_out = problem.model, Density(problem.model), problem.validation
    with (problem.seed / "identity").as_default(model.device), torch.no_grad():
        start = problem.starts(1)[0]
        theta = jittered(density, start, problem.seed / "identity")
        # The density at one point stands for the model's code.
        log_density = float(density.log_joint(theta, next(problem.data.sweep(2**12))))
        data = digest(problem.data.sweep(2**16))
    settings = re.sub(r" at 0x\w+", "", repr(method)), engine, problem.start.is_trained
    return {
        "seed": problem.seed.entropy,
        "data": [data, held_out and digest([held_out.rows.rows])],
        "settings": [*settings, held_out and held_out.patience],
        "model code or initial weights": [digest([start, model.constants]), f"{log_density:.5g}"],
    }
