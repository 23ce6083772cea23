"""What the Markov chain methods share: where chains begin, and how they become a result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from bayesnets.compiler.frames import Frame, in_frame
from bayesnets.errors import DivergenceError
from bayesnets.infer import batch_norm, collect
from bayesnets.infer.optimiser import Objective, Training, fit_likelihood
from bayesnets.infer.precision import advice_on_precision
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.infer.tuning import Tuning, mode_to_hold
from bayesnets.infer.whitening import FEWEST_STEPS, whiten_if_cheap
from bayesnets.limits import check_fits
from bayesnets.model.density import Density
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.loop import Callback


def begin_chains(
    problem: Problem,
    chains: int,
    draws: int,
    steps: int | None = 0,
    batch_size: int | None = None,
) -> tuple[Density, list[Tensor]]:
    """Return the density over the latent sites, and a start for each chain.

    Point estimates are found first, by MAP, and then held. After a warm start that takes ``steps``.
    """
    density = problem.density
    if not problem.model.structure.is_repeatable:
        raise ValueError(
            "The model draws random numbers outside pyro.sample, so its density is not a function "
            "that a Markov chain can follow. Make those draws sites, or use 'svi'."
        )
    size = 3 * chains * draws * density.latent_size * density.dtype.itemsize
    cheaper = "Keep fewer draws, sample only the last layer, or use 'laplace' or 'swag'."
    check_fits(size, f"A table of {chains * draws:,} draws", cheaper)

    starts = problem.starts(chains)
    if density.latent_size < density.size:
        theta = starts[0]
        if problem.start.is_trained:
            theta = fit_likelihood(problem, density, theta).thetas[0]
        else:
            budget = (steps or 500) if problem.start.is_warm else None
            theta = mode_to_hold(problem, theta, Training("start", budget, batch_size))
        if not problem.start.is_warm:
            starts = [jittered(density, theta, problem.seed / "start" / n) for n in range(chains)]
        density = batch_norm.frozen_at(problem, density, theta).holding_points(theta)
        starts = [start[: density.size] for start in starts]
    return density, starts


def place_chains(
    problem: Problem,
    density: Density,
    starts: list[Tensor],
    warmup: int,
    steps: int | None,
    batch_size: int | None = None,
    is_slow: bool = False,
) -> tuple[Sequence[Frame], list[Tensor]]:
    """Return each chain's frame, and its start there: whitened if it can be, and otherwise trained.

    Training takes ``steps`` steps; None takes 1,000, unless the weights are trained already. Chains
    that are too ``is_slow`` to leave an overfitted mode begin at a tuned one, on a small table.
    """
    if warmup >= FEWEST_STEPS and (
        found := whiten_if_cheap(problem, density, starts, warmup * len(starts))
    ):
        return found.frames, found.starts
    if steps is None and problem.start.is_warm:
        steps = 0
    training = Training("start", steps, batch_size, usual_steps=1000)
    # The chains' target stays as it is, so the posterior is not said to be tuned.
    tunes = is_slow and density is problem.density
    tuning = (Tuning.of if tunes else Tuning)(
        replace(problem, settled={}), Objective.mode(density, jacobian=True), training
    )
    return [()] * len(starts), list(tuning.minimise(starts).thetas)


def least_power(density: Density, frame: Frame) -> Tensor:
    """Return a floor for the gradient's mean square, which the prior alone would give."""
    return in_frame([part.square() for part in frame], density.prior_precision).clamp(min=1e-6)


def keeping_draws(after: Sequence[int]) -> Callback:
    """Return the callback that lists a chain's ``theta`` after these steps."""
    return Callback(after, lambda kept, state: [*(kept or ()), state.theta])


def adaptation_rate(index: Tensor, warmup: int) -> Tensor:
    """Return the weight of this step in a running average that warm-up tunes.

    It forgets quickly in the first half, averages over the second, and is zero afterwards.
    """
    memory = min(50.0, max(1.5, warmup / 20))
    return (index < warmup) / (memory + (index - warmup / 2).clamp(min=0))


def check_for_a_funnel(problem: Problem, density: Density, losses: Tensor) -> None:
    """Judge chains that have no accept step by their losses on all rows, ``(chains, steps)``.

    A Gaussian's log density has a variance of half its size, and a funnel's has far more. Its neck
    needs smaller steps than its mouth, so these chains stay out, and yet agree. The figure is the
    Bayesian fraction of missing information that HMC would have (Betancourt, 2016).
    """
    variance = (losses.double() * problem.data.total_weight).var(1).mean()
    trouble = (
        "The posterior has a funnel, or very heavy tails. These chains cannot follow either, so "
        "they may misstate a scale. Use a non-centred model, or method='nuts'."
    )
    fraction = density.size / (density.size / 2 + variance)
    problem.note(Finding.at_least("fraction of missing information", fraction, 0.3, trouble))


def from_chains(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    stats: Mapping[str, Tensor],
    history: Mapping[str, Tensor],
) -> FitResult:
    """Return the result for draws of shape ``(chains, draws, size)``."""
    if (thetas == thetas[:, :1]).all() and thetas.shape[1] >= 20:
        raise DivergenceError(
            "The chains diverged at every step, and never moved. Standardise x and y, lengthen "
            "warmup, and check that the model's gradient is finite." + advice_on_precision(problem)
        )
    return collect.from_vectors(
        problem,
        density,
        thetas.flatten(0, 1),
        history,
        chains=len(thetas),
        stats={name: value.cpu().numpy() for name, value in stats.items()},
    )
