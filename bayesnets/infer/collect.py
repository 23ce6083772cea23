"""Turn a method's flat vectors, or its Gaussians over them, into a ``FitResult``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, transform_to

from bayesnets.errors import DivergenceError
from bayesnets.infer.batch_norm import statistics_by_draw
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.sites import is_unconstrained
from bayesnets.model.symmetry import is_network
from bayesnets.nn.bnn import BNN
from bayesnets.posterior.draws import MOST_STORED, Draws, FactoredNormal, FitResult, Mixture
from bayesnets.runtime.seeds import Seed


def from_vectors(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    history: Mapping[str, Tensor],
    **fields: Any,
) -> FitResult:
    """Return the result whose draws are the rows of ``thetas``, shape ``(draws, size)``."""
    _check_finite([thetas])
    values = _values(problem, density, thetas)
    return assemble(problem, density, Draws(len(thetas), values), history, **fields)


def from_gaussians(
    problem: Problem,
    density: Density,
    gaussians: Sequence[FactoredNormal],
    count: int,
    history: Mapping[str, Tensor],
    **fields: Any,
) -> FitResult:
    """Return the result with ``count`` draws from an equal mixture of Gaussians."""
    _check_finite(t for g in gaussians for t in (g.mean, g.scale, g.factor) if t is not None)
    mixture = Mixture(gaussians, int(problem.seed / "draws"))
    if len(gaussians) == 1:
        centre = constrain(problem, density, gaussians[0].mean[None])
        fields["centre"] = {name: value[0] for name, value in centre.items()}
    places = {
        name: (density.slices[name].start, tuple(site.shape))
        for name, site in density.sites.items()
        if is_unconstrained(site.support)
    }
    if count * density.size <= MOST_STORED:
        is_bnn = isinstance(problem.function, BNN)
        if len(gaussians) == 1 and is_bnn:  # for as_prior, and to save in place of the draws
            fields["gaussian"] = replace(mixture, places=places)
        follows_seed = is_bnn or is_network(density.model) or problem.start.resumes_0_1
        if follows_seed or len(gaussians) > 1 or gaussians[0].mirrored:
            thetas = mixture.vectors(range(count))
        else:  # people read these sites' moments, which chance would move by 7% of an sd
            thetas = _stratified(gaussians[0], count, problem.seed / "draws")
        return from_vectors(problem, density, thetas, history, **fields)

    rest = []  # constrained sites and statistics are small, and are stored as usual
    for number in range(
        count if len(places) < len(density.sites) or density.batch_statistics else 0
    ):
        values = _values(problem, density, mixture.vectors([number]))
        rest.append({name: value.clone() for name, value in values.items() if name not in places})
    stored = {name: torch.cat([draw[name] for draw in rest]) for name in (rest[0] if rest else ())}
    draws = Draws(count, stored, replace(mixture, places=places))
    return assemble(problem, density, draws, history, **fields)


def assemble(
    problem: Problem, density: Density, draws: Draws, history: Mapping[str, Tensor], **fields: Any
) -> FitResult:
    """Return the result with these draws, in which the density's held sites are points."""
    model, points = problem.model, {}
    if density.held:
        first = draws.take([0])
        values = {name: value[0] for name, value in first.items() if name in model.sites}
        latents = model.run(values, *problem.some_rows[:2], free=density.held).latents
        points = {
            name: (
                latents[name].value
                if name in latents
                else transform_to(model.sites[name].support)(free)
            ).clone()
            for name, free in density.held.items()
        }
    return FitResult(
        draws,
        points,
        history={name: record.cpu().numpy() for name, record in history.items()},
        constants=model.constants | density.constants,
        schema=model.schema if model.has_rows else None,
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

        def replayed(theta: Tensor) -> list[Tensor]:
            latents = density.replay(theta, problem.some_rows).latents
            return [latents[name].value for name in moving]

        try:
            found = torch.vmap(replayed, chunk_size=256)(thetas)
        except (RuntimeError, ValueError):  # a branch on a value
            found = [*map(torch.stack, zip(*map(replayed, thetas), strict=True))]
        values |= dict(zip(moving, found, strict=True))
    return values


def _stratified(gaussian: FactoredNormal, count: int, seed: Seed) -> Tensor:
    """Return draws whose noise is a Latin hypercube (McKay et al., 1979). Each is still exact."""
    shape = 2, count, gaussian.noise_size
    order, within = torch.rand(shape, generator=seed.generator(), dtype=torch.float64)
    noise = torch.special.ndtri((order.argsort(0) + within) / count)
    return gaussian.mean + gaussian.spread_(noise.to(gaussian.mean))


def _values(problem: Problem, density: Density, thetas: Tensor) -> dict[str, Tensor]:
    statistics = statistics_by_draw(problem, density, ((theta, {}) for theta in thetas))
    return constrain(problem, density, thetas) | statistics


def _check_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergenceError(
            "The fit diverged: its draws are not finite. Lower lr, and standardise x and y."
        )
