"""Find starts at which the data are possible, for a model whose support moves with its sites."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice

import torch
from torch import Tensor

from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.sites import Site, is_unconstrained
from bayesnets.runtime.data import Data
from bayesnets.runtime.seeds import Seed

_TRIES = 120
_REACHES = (1, 2, 4, 8, 100, 10_000)  # in unconstrained space; the last two are for raw units
_MOST_CONSTRAINED = 8  # a transform saturates beyond that
_MOST_PUT_BACK = 32  # sites
_HALVINGS = 8


def may_move(site: Site) -> bool:
    """Tell whether a site is the user's own, and its start is not."""
    return site.spread > 0 and not site.is_builtin


def search(density: Density, is_possible: Callable[[Tensor], bool]) -> Tensor | None:
    """Return a vector that passes the test, with few sites moved from their start."""
    if (found := next(filter(is_possible, _candidates(density)), None)) is None:
        return None
    for name in density.names(may_move)[:_MOST_PUT_BACK]:
        back = density.flatten(density.split(found) | {name: density.sites[name].start})
        found = back if back.equal(found) or is_possible(back) else found
    return found


@torch.no_grad()
def drawn_in(density: Density, data: Data, theta: Tensor) -> Tensor:
    """Move a vector towards the sites' start, which is possible, until it is too."""
    model = density.model
    size = model.rows_per_pass() if model.shortcuts.minibatches else len(data)
    for _ in range(_HALVINGS):
        try:
            with model.comparable():
                if all(density.log_joint(theta, rows).isfinite() for rows in data.sweep(size)):
                    return theta
        except FAILURES:  # the model is not defined here
            pass
        theta = theta.lerp(density.start, 0.5)
    return density.start


def advice_on_walls(model: BoundModel) -> str:
    """Return a sentence to add to a fit's trouble, if the support's edge may be the cause."""
    return model.has_walls * (
        " Some values of the sites make the data impossible. Only 'nuts' and 'hmc' can turn back "
        "there, and they count that as a divergence. Keep the prior within what the data allow, as "
        "with Uniform(0, y.min()) for a shift."
    )


def _candidates(density: Density) -> Iterator[Tensor]:
    """A site's entries move together: a shift for each group would never all be low by chance."""
    generator = (Seed(0) / "possible start").generator()
    for reach in islice(cycle(_REACHES), _TRIES):
        offsets = {}
        for name in density.names(may_move):
            offset, coin = torch.randn(2, generator=generator, device="cpu").tolist()
            is_free = is_unconstrained(density.sites[name].support)
            size = reach if is_free else min(reach, _MOST_CONSTRAINED) / 2
            offsets[name] = size * offset * (coin > 0)  # a site at rest cannot overflow
        yield density.start + density.flatten(offsets)
