"""How wide an anchored prior is in the layers that read the inputs, for each of their columns."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Bernoulli

from bayesnets.infer.copies import originals_of
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import initial
from bayesnets.infer.tuning.anchor import log_odds
from bayesnets.infer.tuning.layers import LinearCalls
from bayesnets.infer.tuning.norms import draw
from bayesnets.infer.tuning.relevance import relevances
from bayesnets.infer.tuning.sample import sample_of
from bayesnets.model.observation import Observation
from bayesnets.nn.bnn import BNN
from bayesnets.runtime.seeds import Seed

_LOG_ODDS = 2.0  # their sd over standardised rows, under the prior of an average ReLU network
_PROBES, _NUDGE = 24, 0.1  # draws of that prior, and how much they are shrunk to act linearly
_MARK = 1e-6  # a nudge that only serves to tell one zeroed matrix from another
_FACTORS = 0.25, 16.0  # less would pin every other column for the sake of one far from zero
_MOST_COLUMNS = 1000  # that are ranked by relevance, whose cost is cubic


@torch.no_grad()
def slopes_of(model: BNN, problem: Problem, anchor: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return factors on the prior scale of each matrix that reads the inputs, by column.

    With them, their prior spreads the log-odds over the rows alike in every network, whatever its
    activations, the luck of its anchor, and the size of its inputs. The relevant columns take more
    of that spread, and none does for being in large units.
    """
    density, rows = problem.density, sample_of(problem)
    readers = [name for name, value in anchor.items() if value.ndim > 1 and not value.any()]
    values = density.split(initial(density, problem.seed / "anchor")) | dict(anchor)
    marks = {name: _MARK * draw(model, name, density, problem.seed / "marks") for name in readers}
    with LinearCalls() as seen:
        observation = density.replay(density.flatten(values | marks), rows).observation
    (labels, counts), originals = _labels(observation), originals_of(rows)
    counts = counts * (rows.weight.cpu() / originals.bincount()[originals])[:, None]
    units, shares = (dict.fromkeys(readers, problem.rows.new_ones(())) for _ in range(2))
    for name, x in seen.read_by(marks).items():  # which may be the inputs in another form
        if x.shape[:-1] == labels.shape[:-1] and x.shape[1] <= _MOST_COLUMNS:
            units[name] = x.std(0, correction=0).clamp(min=1)
            shares[name] = relevances(x.cpu().double(), labels, counts).to(x)

    def variance(seed: Seed) -> Tensor:
        nudged = {n: _NUDGE * draw(model, n, density, seed) / units[n] for n in readers}
        return log_odds(density, values | nudged, rows).var(0).mean()

    variances = torch.stack([variance(problem.seed / "slopes" / n) for n in range(_PROBES)])
    factor = (_LOG_ODDS * _NUDGE / variances.mean().sqrt()).clamp(*_FACTORS)
    return {name: factor * shares[name].sqrt() / units[name] for name in readers}


def _labels(observation: Observation) -> tuple[Tensor, Tensor]:
    """Return each class's share of each row, and how much it counts, whatever form and masks."""
    distribution, y, *_ = observation
    counts = observation.weighted(distribution.logits.new_ones(distribution.batch_shape))
    if not isinstance(distribution, Bernoulli):
        classes = torch.arange(distribution.logits.shape[-1], device=y.device)
        y, counts = y if distribution.event_shape else y[..., None] == classes, counts[..., None]
        y = y[..., 1:] if len(classes) == 2 else y  # the other would only say it again
    y, counts = torch.broadcast_tensors(torch.where(counts != 0, y, 0), counts)
    return y.reshape(len(y), -1).cpu().double(), counts.reshape(len(y), -1).cpu().double()
