"""What a model predicts before it has seen any targets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transform_to

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import take_rows
from bayesnets.model.replay import NotByRowsError
from bayesnets.options import check_count
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.posterior.posterior import Posterior
from bayesnets.predictive.predictive import Predictive
from bayesnets.process import own_default_device
from bayesnets.runtime.seeds import Seed


@own_default_device()
def prior_predictive(
    model: Callable, x: Any, *, draws: int = 200, sites: Sequence[str] = (), seed: int | None = None
) -> Predictive:
    """Return the predictive of these rows under the prior.

    Factors cannot be sampled, so they have no effect; ``pyro.param`` sites keep their initial
    values.

    Parameters
    ----------
    model
        A ``BNN`` or a Pyro model.
    x
        The rows.
    draws
        How many functions to draw.
    sites
        Deterministic sites to keep.
    seed
        Repeats the draws.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(2, (16,), 1), bn.nn.Gaussian())
    >>> bn.prior_predictive(model, [[0.0, 1.0], [2.0, 3.0]], draws=50, seed=0)
    Predictive(gaussian, 50 draws, 2 rows)
    """
    check_count(draws, "draws")
    try:
        inspected = BoundModel(model, x)
    except NotByRowsError as error:
        raise ValueError(
            f"prior_predictive needs a model(x, y) of independent rows. {error} For any other "
            "model, use posterior.to_arviz(..., prior=True)."
        ) from error
    inputs = inspected.convert(x)
    if inspected.shortcuts.minibatches:  # no prior depends on the rows, so one is enough
        inputs = take_rows(inputs, slice(2))
    points = {
        name: transform_to(site.support)(site.start)
        for name, site in inspected.sites.items()
        if not site.is_latent
    }

    def draw() -> dict[str, Tensor]:
        latents = inspected.run(points, inputs, from_prior=True).latents
        return {name: statement.value for name, statement in latents.items()}

    with Seed.of(seed).as_default(inspected.device), torch.no_grad():
        sampled = [draw() for _ in range(draws)]
    table = Draws(draws, {name: torch.stack([s[name] for s in sampled]) for name in sampled[0]})
    result = FitResult(table, points, method="prior")
    return Posterior(model, result, inspected).predict(x, sites=sites)
