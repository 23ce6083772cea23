"""Whether a larger table needs tuning, which only a trial can tell.

A network may learn 100,000 noisy rows by heart if they have many columns, and do no such thing with
a tenth as many clean ones. Tuning would cost the latter time and sharpness, for nothing.
"""

import math
from dataclasses import replace

import torch

from bayesnets.infer.copies import places_of
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.optimiser import Objective, Pace, Training, default_lr, minimise
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.stopping import Validation
from bayesnets.infer.tuning.scope import needs_a_trial
from bayesnets.model.inputs import row_size
from bayesnets.runtime.data import Table

_MOST_RISE = 0.1
_HELD_OUT = 2000  # rows, for targets of a bit or more
_FEWEST_LOOKS, _MOST_LOOKS = 10, 50


def after_trial(problem: Problem, method: Method) -> Problem:
    """Return the problem, marked for tuning if a mode overfits half of its rows."""
    if not tunes(method):
        return problem
    training = Training.of(method, label="trial")
    if not needs_a_trial(problem, training.steps, training.batch_size):
        return problem
    problem.settled["trial_overfitting"] = rise = rise_in_a_trial(problem, training)
    return replace(problem, overfits=rise > _MOST_RISE)


def rise_in_a_trial(problem: Problem, training: Training) -> float:
    """Return how far the held-out loss ends above its least, after as many epochs as the fit's.

    That is in nats for each target, over its bits if those are under 1, as a rare class's are.
    """
    y = problem.data.everything().y
    counts = y[y.isfinite()].unique(return_counts=True)[1]
    bits = float((torch.special.entr(counts / counts.sum()).sum() / math.log(2)).clamp(0.01, 1))
    taught, held_out = _halves(problem, round(_HELD_OUT / bits))
    # Fresh weights, since those of a warm start have seen the held-out rows.
    trial = replace(problem, data=taught, start=Start(), findings={})
    density, starts = trial.density, trial.starts(1)
    pace = Pace.of(problem, density, starts[0], training)
    # Were the first look late, the rows might be known by heart already, and the loss level.
    epochs = pace.steps * problem.runner.batch_rows(density, pace.batch_size) // len(problem.data)
    looks = min(max(epochs // 2, _FEWEST_LOOKS), _MOST_LOOKS)
    trial.validation = Validation(held_out, patience=pace.steps, checks=looks)
    lr = training.lr and min(training.lr, default_lr(problem))  # a larger one may not suit Adam
    training = replace(training, steps=pace.steps // 2, lr=lr)

    with problem.runner.aside(taught):
        _, history = minimise(trial, Objective.mode(density), starts, training)
    losses = history["validation_loss"][~history["validation_loss"].isnan()]
    return float((losses[-1] - losses.min()) / row_size(y) / bits)


def _halves(problem: Problem, most_held_out: int) -> tuple[Table, Table]:
    """Copies and replicates stay together, or they would predict each other."""
    rows = problem.data.everything()
    rows = rows if rows.weight.all() else rows.take(rows.weight > 0)
    places = places_of(rows)
    order = torch.randperm(int(places.max()) + 1, generator=(problem.seed / "trial").generator())
    first, second = order[places].argsort(stable=True).tensor_split(2)
    return Table(rows.take(first)), Table(rows.take(second[-most_held_out:]))
