"""What a checkpoint knows its fit by."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnets.infer.contents import contents_of
from bayesnets.infer.method import Method
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.model.density import Density
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.shortcuts import FAILURES
from bayesnets.runtime.checkpoint import MODEL, digest
from bayesnets.runtime.probes import Nudge, factors_of, likelihoods_of, priors_of, probe

_REACHES = (1, -1, 4, -4)  # of the far points, in unconstrained space or in a weight's own size
_ROWS = 2**12
# Options whose default has changed since the version that wrote a checkpoint.
_DEFAULTS_OF_0_1 = {
    "energy_variance=None": "energy_variance=0.001",
    "guide='auto'": "guide='mean-field'",
    "init_scale=None": "init_scale=0.003",
    "prior_scale=None": "prior_scale=1.0",
    "weight_scale=None)": "weight_scale=0.3)",  # a hypermodel's, whose last option it is
    "weight_scale=None": "weight_scale=0.5",
}


def identity_of(problem: Problem, method: Method, engine: str) -> dict[str, Any]:
    """Describe all that the draws depend on, for a checkpoint to be compared with."""
    model, density, held_out = problem.model, Density(problem.model), problem.validation
    with (problem.seed / "identity").as_default(model.device), torch.no_grad():
        start = problem.starts(1)[0]
        theta = jittered(density, start, problem.seed / "identity")
        rows = _ROWS if model.shortcuts.minibatches else len(problem.data)
        log_density = float(density.log_joint(theta, next(problem.data.sweep(rows))))
        data = digest(
            model.arguments if isinstance(model, GeneralModel) else problem.data.sweep(2**16)
        )
        held_out_data = held_out and digest(held_out.rows.sweep(len(held_out.rows)))
    stated = re.sub(r" at 0x\w+", "", repr(method))
    for now, then in _DEFAULTS_OF_0_1.items() if problem.start.resumes_0_1 else ():
        stated = stated.replace(now, then)
    settings = stated, engine, problem.start.is_trained, *([] if problem.may_tune else ["untuned"])
    options = {field.name: getattr(method, field.name) for field in fields(method)}
    hidden = {name: contents_of(value, problem.function) for name, value in options.items()}

    def terms(nudge: Nudge) -> Iterator[tuple[str, Tensor]]:
        yield from (("the initial weights", part) for part in density.split(start).values())
        yield from ((f"the tensor {name!r}", value) for name, value in model.constants.items())
        yield "the dropout rates", torch.tensor([use.rate for use in model.structure.masks])
        for name, (_, tensors) in hidden.items():
            yield from ((f"the option {name!r}", tensor) for tensor in tensors)
        yield from _density_terms(problem, density, theta, nudge)

    return {
        "seed": problem.seed.entropy,
        "data": [data, held_out_data],
        "settings": [*settings, held_out and held_out.patience],
        MODEL: [digest([start, model.constants]), f"{log_density:.5g}"],
        # Bytecode can be compared only within one version of Python.
        "code": {
            sys.implementation.cache_tag: {n: code for n, (code, _) in hidden.items() if code}
        },
        "probes": probe(terms),
    }


def _density_terms(
    problem: Problem, density: Density, near: Tensor, nudge: Nudge
) -> Iterator[tuple[str, Tensor]]:
    """Yield the terms of all rows at a point near the start, and of the first at far ones too."""
    model, by_row = problem.model, defaultdict(list)
    rows = min(_ROWS, model.rows_per_pass()) if model.shortcuts.minibatches else len(problem.data)
    points = nudge([near, *_far_points(density, near)])
    with (problem.seed / "probes").as_default(model.device):
        for number, batch in enumerate(problem.data.sweep(rows)):
            run = partial(density.replay, batch=batch._replace(x=nudge(batch.x)))
            for place, theta in enumerate(points[:1] if number else points):
                try:
                    with model.comparable():
                        replay = run(theta)
                        terms = [*likelihoods_of(replay), *factors_of(replay)]
                except FAILURES:  # the model is not defined here
                    continue
                for name, term in [*terms, *([] if number else priors_of(replay))]:
                    by_row[name, place].append(term.flatten())
    return ((name, torch.cat(pieces)) for (name, _), pieces in by_row.items())


def _far_points(density: Density, near: Tensor) -> list[Tensor]:
    sizes = {
        name: value.square().mean().sqrt() / 4 if density.sites[name].is_weight else 1.0
        for name, value in density.split(near).items()
    }
    offset = torch.from_numpy(np.random.RandomState(0).standard_normal(len(near))).to(near)
    return [near + reach * density.flatten(sizes) * offset for reach in _REACHES]
