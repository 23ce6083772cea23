"""Pyro models made of parts that tempt a shortcut, and what Pyro's own trace says of them."""

from contextlib import ExitStack
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from hypothesis import strategies as st

# Each gives a positive number, from the rows and from an earlier site. The first three are harmless
# to minibatches.
NUMBERS = {
    "constant": lambda x, a: 0.7,
    "site": lambda x, a: 0.5 + a.sigmoid(),
    "branch": lambda x, a: 0.3 if a > 1.5 else 1.2,
    "row count": lambda x, a: len(x) ** -0.5,
    "capped row count": lambda x, a: 1 + min(len(x), 20) / 20,
    "statistic": lambda x, a: 0.5 + x.square().mean(),
    "python statistic": lambda x, a: 0.5 + x.detach().numpy().std().item(),
    "rare row": lambda x, a: 3.0 if (x > 5).any() else 1.0,
    "row count behind a branch": lambda x, a: len(x) / 10 if a < -4 else 1.0,
    "row count behind a where": lambda x, a: torch.where(a > 6, len(x) / 10, 1.0),
}
HARMLESS = list(NUMBERS)[:3]
MASKS = {
    "none": lambda x, y: True,
    "of x": lambda x, y: x[:, 0] > -0.5,
    "of y": lambda x, y: True if y is None else y < 0.8,
    "of the place": lambda x, y: torch.arange(len(x)) % 2 == 0,
}


class Recipe(NamedTuple):
    """Names of the numbers in the prior, two factors, the scale and the noise; and of a mask."""

    prior: str = "constant"
    factor: str | None = None
    row_factor: str | None = None
    scale: str | None = None
    noise: str = "constant"
    mask: str = "none"
    masks_distribution: bool = False

    def __call__(self, x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 2.0))
        w = pyro.sample("w", dist.Normal(torch.zeros(2), NUMBERS[self.prior](x, a)).to_event(1))
        if self.factor:
            pyro.factor("ridge", -NUMBERS[self.factor](x, a) * w.square().sum())
        mean, mask = x @ w + 0.1 * a, MASKS[self.mask](x, y)
        likelihood = dist.Normal(mean, NUMBERS[self.noise](x, a))
        with pyro.plate("rows", len(x)), ExitStack() as handlers:
            if self.row_factor:
                pyro.factor("small", -0.2 * NUMBERS[self.row_factor](x, a) * mean.square())
            if self.scale:
                handlers.enter_context(pyro.poutine.scale(scale=NUMBERS[self.scale](x, a)))
            if self.masks_distribution:
                likelihood = likelihood.mask(mask)
            elif self.mask != "none":
                handlers.enter_context(pyro.poutine.mask(mask=mask))
            pyro.sample("y", likelihood, obs=y)

    @property
    def is_a_sum_over_rows(self):
        return {*self[:5]} <= {None, *HARMLESS} and self.mask != "of the place"

    def trace(self, values, x, y):
        trace = pyro.poutine.trace(pyro.condition(self, values)).get_trace(x, y)
        trace.compute_log_prob()
        return trace

    def log_joint(self, theta, x, y):
        return self.trace({"a": theta[0], "w": theta[1:]}, x, y).log_prob_sum()

    def by_row(self, theta, x, y):
        nodes = self.trace({"a": theta[0], "w": theta[1:]}, x, y).nodes
        return sum(nodes[name]["log_prob"] for name in ("y", "small") if name in nodes)


@st.composite
def recipes(draw):
    """A harmless model, in most of which one part is then replaced by any other."""
    harmless = st.sampled_from(HARMLESS)
    optional = st.none() | harmless
    recipe = Recipe(
        *map(draw, (harmless, optional, optional, optional, harmless)),
        draw(st.sampled_from(list(MASKS))),
        draw(st.booleans()),
    )
    part = draw(st.sampled_from(Recipe._fields[:5]))
    return recipe._replace(**{part: draw(st.sampled_from(list(NUMBERS)))})


def rows(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 2, generator=generator)
    x[2 * n // 3, 1] = 6.0
    return x, x @ torch.tensor([0.8, -0.3]) + 0.5 * torch.randn(n, generator=generator)
