"""Deep ensembles (Lakshminarayanan et al., 2017), with prior functions (Osband et al., 2018)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical
from torch.special import log_ndtr

from bayesnets.infer import collect
from bayesnets.infer.approximation import check_members
from bayesnets.infer.method import Method, extension_of, tunes
from bayesnets.infer.optimiser import Loss, Objective, Training, fit_likelihood
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.tallies import Reading, reading_of_rows
from bayesnets.infer.tuning import Tuning
from bayesnets.infer.tuning.scope import is_settled_by_its_rows
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.frozen import shared_weights, widening
from bayesnets.model.inputs import Batch, Inputs, apply, parts
from bayesnets.model.layers import Layers
from bayesnets.model.modules import Modules, copied, duplicate
from bayesnets.model.observation import Observation
from bayesnets.model.plain import plain_calls
from bayesnets.model.replay import Replay
from bayesnets.nn.bnn import BNN
from bayesnets.options import check_choice, check_positive
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.runtime.data import Stream
from bayesnets.runtime.feed import Tick

# A power of exponential weights. Above one, it makes up for their having to add up. An untuned
# fit does without that, as uneven rows make its steps noisier.
_UNEVENNESS = 1.3


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method):
    """Several networks, each with its own initialisation and order of data. A member is a draw.

    Parameters
    ----------
    members
        How many networks to train.
    adversarial
        Also train on inputs moved against the loss (fast gradient sign), by this share of each
        feature's range. The paper uses 0.01.
    prior_scale
        Add to each member a fixed, untrained network of its own, times this. Needs a ``BNN``.
    bootstrap
        Whether each member trains on its own resample of the rows.
    loss
        ``"nll"``, or ``"brier"`` for classification.
    networks
        Trained copies of the ``BNN``'s network, to combine instead of training. The data then serve
        only to fit the noise, if the likelihood has any.
    steps, batch_size, lr
        See ``Method``.

    Examples
    --------
    >>> Ensemble(members=10, prior_scale=3.0, bootstrap=True).loss
    'nll'
    """

    name = "ensemble"
    members: int = 5
    adversarial: float = 0.0
    prior_scale: float = 0.0
    bootstrap: bool = False
    loss: str = "nll"
    networks: Sequence[nn.Module] | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.adversarial, "adversarial", or_zero=True)
        check_positive(self.prior_scale, "prior_scale", or_zero=True)
        check_choice(self.loss, "loss", ("nll", "brier"))
        training = self.adversarial or self.prior_scale or self.bootstrap or self.loss != "nll"
        if self.networks is not None and (training or not len(self.networks)):
            raise ValueError(
                "networks needs at least one trained network, and no training options."
            )

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        if self.networks is not None:
            return _combine(problem, self.networks)
        if self.prior_scale and problem.start.is_trained:
            raise ValueError("Prior functions are drawn like untrained weights: leave out init.")
        mode = Objective.mode(problem.density)
        objective = replace(
            mode,
            loss=self._own_loss(problem) or mode.loss,  # whose compiled step a trial can share
            held_out=mode.loss,
            seeks_mode=tunes(self) and not self.adversarial,
        )
        if self.bootstrap:
            objective = objective.with_shares(_resample_counts(problem, self.members))
        tuning = (Tuning.of if tunes(self) else Tuning)(problem, objective, Training.of(self))
        thetas, history = tuning.minimise(problem.starts(self.members), self._shares(tuning))
        check_members(problem, thetas, history)
        return collect.from_vectors(problem, problem.density, thetas, history)

    def _shares(self, tuning: Tuning) -> Tensor | None:
        """Deal each row out unevenly, ``(members, rows)``: a Bayesian bootstrap (Rubin, 1981).

        Members would otherwise all find the same function, and share the error that the rows' noise
        gave it: under a prior that suits a small table, and also if the rows are many.
        """
        problem = tuning.problem
        if self.bootstrap or not tunes(self):
            return None
        if not (tuning.score or is_settled_by_its_rows(problem, self.steps, self.batch_size)):
            return None
        noise = (problem.seed / "shares").normal(self.members, len(problem.data), like=problem.rows)
        shares = (-log_ndtr(noise)) ** (_UNEVENNESS if tuning.score else 1)
        shares, rows = shares / shares.mean(0), problem.data.everything()
        if tuning.score or reading_of_rows(rows) is not Reading.TALLIES:
            return shares
        # The shares of the observations that a row tallies would average out.
        return 1 + (shares - 1) * rows.weight.clamp(min=1).rsqrt()

    def _own_loss(self, problem: Problem) -> Loss | None:
        if self.loss == "nll" and not self.adversarial:
            return None
        density = problem.density
        reach = _feature_ranges(problem) if self.adversarial else []

        def misfit(replay: Replay, batch: Batch) -> Tensor:
            if self.loss == "brier":
                return (batch.weight * _brier_by_row(replay.observation)).sum()
            return -density.log_likelihood(replay, batch)

        def loss(theta: Tensor, tick: Tick, _: Any) -> Tensor:
            batch = tick.batch
            if self.adversarial:
                features = [t.detach().requires_grad_() for t in _floats(batch.x)]
                batch = batch._replace(x=_with_floats(batch.x, features))
            replay = density.replay(theta, batch)
            total = misfit(replay, batch)
            if self.adversarial:
                slopes = torch.autograd.grad(
                    total, features, retain_graph=True, materialize_grads=True
                )
                moved = [
                    t.detach() + self.adversarial * size * slope.sign()
                    for t, size, slope in zip(features, reach, slopes, strict=True)
                ]
                batch = batch._replace(x=_with_floats(batch.x, moved))
                total = 0.5 * (total + misfit(density.replay(theta, batch), batch))
            return total - density.log_prior(theta, replay, jacobian=False)

        return loss


@tunes.register
def _(method: Ensemble) -> bool:
    return method.loss == "nll" and not method.prior_scale and method.networks is None


@extension_of.register
def _(method: Ensemble, model: Callable) -> dict[str, Any] | None:
    return {"kind": "prior function", "scale": method.prior_scale} if method.prior_scale else None


def _brier_by_row(observation: Observation) -> Tensor:
    distribution, y, *_ = observation
    if isinstance(distribution, Bernoulli):
        errors = 2 * (distribution.probs - y).square()
    elif isinstance(distribution, Categorical):
        classes = torch.arange(distribution.probs.shape[-1], device=y.device)
        shares = y if distribution.event_shape else (y[..., None] == classes).to(y.dtype)
        errors = (distribution.probs - shares).square().sum(-1)
    else:
        raise ValueError("The Brier score needs a Bernoulli or Categorical likelihood.")
    return observation.weighted(errors).reshape(len(y), -1).sum(1)


def _resample_counts(problem: Problem, members: int) -> Tensor:
    """Return how often each row occurs in each member's resample."""
    if isinstance(problem.data, Stream):
        raise ValueError("bootstrap must tell rows apart, which a DataLoader hides. Pass arrays.")
    n = len(problem.data)
    generators = [(problem.seed / "bootstrap" / m).generator() for m in range(members)]
    resamples = [torch.randint(n, (n,), generator=g) for g in generators]
    return torch.stack([rows.bincount(minlength=n) for rows in resamples])


def _floats(x: Inputs) -> list[Tensor]:
    return [part for part in parts(x) if part.is_floating_point()]


def _with_floats(x: Inputs, floats: list[Tensor]) -> Inputs:
    remaining = iter(floats)
    return apply(lambda part: next(remaining) if part.is_floating_point() else part, x)


def _feature_ranges(problem: Problem) -> list[Tensor]:
    rows = next(problem.data.shuffled(4096, problem.seed / "ranges"))
    if not _floats(rows.x):
        raise ValueError("Adversarial training moves the inputs, so some must be floating-point.")
    return [part.amax(0) - part.amin(0) for part in _floats(rows.x)]


@torch.no_grad()
def _plain_output(model: BNN, network: nn.Module, x: Inputs) -> Tensor:
    shared = shared_weights(network).values()
    modules = Modules(own := duplicate(network, sharing=shared))
    stand_in = modules.placed(parts(x)[0].device)
    tensors = {n: stand_in(t) for n, t in (*own.named_parameters(), *own.named_buffers())}
    with modules.borrowed(), widening(shared)(), Layers({}), plain_calls():
        return model.call(own, tensors, copied(x))


def _with_weights_of(network: nn.Module, model: BNN) -> BNN:
    """Return a copy of the model with a network's weights. A base that both have is not copied."""
    theirs = network.state_dict()
    same = {
        name: weight
        for name, weight in shared_weights(model.net).items()
        if name in theirs and torch.equal(weight, theirs[name].to(weight.device))
    }
    function = duplicate(model, sharing=same.values()).eval()
    kept = set(map(id, same.values()))
    unwritten = {n for n, w in function.net.state_dict(keep_vars=True).items() if id(w) in kept}
    for name in unwritten:
        theirs.pop(name, None)
    try:
        missing, extra = function.net.load_state_dict(theirs, strict=False)
    except RuntimeError as error:
        raise ValueError(f"The networks must be copies of the BNN's. {error}") from error
    if odd := [name for name in (*missing, *extra) if name not in unwritten]:
        raise ValueError(f"The networks must be copies of the BNN's, but only one has {odd[:5]}.")
    return function


def _combine(problem: Problem, networks: Sequence[nn.Module]) -> FitResult:
    """Make each trained network a draw, with its own buffers and its own fitted noise."""
    if not isinstance(problem.function, BNN):
        raise ValueError("networks replace a BNN's network, so the model must be a bn.BNN.")
    model, rows, members = problem.model, problem.some_rows, []
    for network in networks:
        function = _with_weights_of(network, problem.function)
        theirs, ours = (_plain_output(function, net, rows.x) for net in (network, function.net))
        if not torch.allclose(theirs, ours, atol=1e-5):
            raise ValueError("The networks must be copies of the BNN's, but give other outputs.")
        own = {name: tensor.detach() for name, tensor in Modules(function).tensors().items()}
        inspected = BoundModel(function, rows.x, rows.y, model.device, model.schema, own)
        member = replace(problem, model=inspected, start=Start(is_trained=True))
        thetas, _ = fit_likelihood(member, member.density, member.starts(1)[0])
        values = collect.constrain(member, member.density, thetas)
        members.append({name: value[0] for name, value in values.items()} | inspected.constants)
    shared = {
        n: v
        for n, v in members[0].items()
        if n in model.constants and all(torch.equal(v, m[n]) for m in members)
    }
    draws = {
        name: torch.stack([m[name] for m in members]) for name in members[0] if name not in shared
    }
    return collect.assemble(
        problem, Density(model, constants=shared), Draws(len(members), draws), {}
    )
