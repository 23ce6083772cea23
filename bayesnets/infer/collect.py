"""Turn a method's flat vectors, or its Gaussians over them, into a ``Posterior``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, transform_to

from bayesnets.errors import DivergenceError
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.distributions import is_unconstrained
from bayesnets.posterior.draws import MOST_STORED, Draws, FactoredNormal, Mixture
from bayesnets.posterior.posterior import Posterior

_STATISTICS_ROWS, _STATISTICS_BATCH = 2048, 256


def from_vectors(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    history: Mapping[str, Tensor],
    **fields: Any,
) -> Posterior:
    """Return the posterior whose draws are the rows of ``thetas``, shape ``(draws, size)``."""
    _check_finite([thetas])
    values = constrain(problem, density, thetas) | statistics_by_draw(problem, density, thetas)
    return assemble(problem, density, Draws(len(thetas), values), history, **fields)


def from_gaussians(
    problem: Problem,
    density: Density,
    gaussians: Sequence[FactoredNormal],
    count: int,
    history: Mapping[str, Tensor],
    **fields: Any,
) -> Posterior:
    """Return the posterior with ``count`` draws from an equal mixture of Gaussians."""
    _check_finite(t for g in gaussians for t in (g.mean, g.scale, g.factor) if t is not None)
    mixture = Mixture(gaussians, int(problem.seed / "draws"))
    if len(gaussians) == 1:
        centre = constrain(problem, density, gaussians[0].mean[None])
        fields["_centre"] = {name: value[0] for name, value in centre.items()}
    if count * density.size <= MOST_STORED:
        return from_vectors(problem, density, mixture.vectors(range(count)), history, **fields)

    places = {
        name: (density.slices[name].start, tuple(site.shape))
        for name, site in density.sites.items()
        if is_unconstrained(site.support)
    }
    rest = []  # constrained sites and statistics are small, and are stored as usual
    for number in range(
        count if len(places) < len(density.sites) or density.batch_statistics else 0
    ):
        theta = mixture.vectors([number])
        values = constrain(problem, density, theta) | statistics_by_draw(problem, density, theta)
        rest.append({name: value.clone() for name, value in values.items() if name not in places})
    stored = {name: torch.cat([draw[name] for draw in rest]) for name in (rest[0] if rest else ())}
    draws = Draws(count, stored, replace(mixture, places=places))
    return assemble(problem, density, draws, history, **fields)


def assemble(
    problem: Problem, density: Density, draws: Draws, history: Mapping[str, Tensor], **fields: Any
) -> Posterior:
    """Return the posterior with these draws, in which the density's held sites are points."""
    model, points = problem.model, {}
    if density.held:
        first = draws.take([0])
        values = {name: value[0] for name, value in first.items() if name in model.sites}
        latents = model.run(values, problem.some_rows.x, free=density.held).latents
        points = {
            name: (
                latents[name].value
                if name in latents
                else transform_to(model.sites[name].support)(free)
            ).clone()
            for name, free in density.held.items()
        }
    return Posterior(
        problem.function,
        draws,
        points,
        history={name: record.cpu().numpy() for name, record in history.items()},
        _constants=model.constants | density.constants,
        _schema=model.schema,
        _inspected=model,
        **fields,
    )


@torch.no_grad()
def constrain(problem: Problem, density: Density, thetas: Tensor) -> dict[str, Tensor]:
    """Map vectors of shape ``(draws, size)`` to the values that the model sees."""
    values = {
        name: (biject_to if site.is_latent else transform_to)(site.support)(free)
        for (name, free), site in zip(
            density.split(thetas).items(), density.sites.values(), strict=True
        )
    }
    if moving := list(filter(problem.model.has_moving_support, density.sites)):
        replays = [density.replay(theta, problem.some_rows).latents for theta in thetas]
        values |= {name: torch.stack([r[name].value for r in replays]) for name in moving}
    return values


def statistics_by_draw(problem: Problem, density: Density, thetas: Tensor) -> dict[str, Tensor]:
    """Return each draw's own batch-norm statistics, if the density trained with batches' own."""
    if not density.batch_statistics:
        return {}
    found = [running_statistics(problem, density, theta) for theta in thetas]
    return {name: torch.stack([draw[name] for draw in found]) for name in found[0]}


@torch.no_grad()
def running_statistics(problem: Problem, density: Density, theta: Tensor) -> dict[str, Tensor]:
    """Measure what each batch norm sees of the training rows, under these weights."""
    model = problem.model
    statistics = {
        name: model.constants[name].clone() for pair in model.running_statistics for name in pair
    }
    seen = 0
    for batch in problem.data.shuffled(_STATISTICS_BATCH, problem.seed / "statistics"):
        if len(batch.y) > 1:
            seen += len(batch.y)
            density.replay(theta, batch, statistics, momentum=len(batch.y) / seen)
        if seen >= _STATISTICS_ROWS:
            break
    return statistics


def frozen_at(problem: Problem, density: Density, theta: Tensor) -> Density:
    """Return the density with batch norm's statistics fixed at what these weights give."""
    if not density.batch_statistics:
        return density
    return density.with_stored_statistics(running_statistics(problem, density, theta))


def _check_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergenceError(
            "The fit diverged: its draws are not finite. Lower lr, and standardise x and y."
        )
