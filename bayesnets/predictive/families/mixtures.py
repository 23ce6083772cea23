"""Families in which each draw is a mixture, with its components on each parameter's last axis."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bayesnets.model import mixtures
from bayesnets.predictive.families.base import Family, Parameters, Range, find_roots, output_dims


class Mixture(Family):
    """Each component is `loc + scale * noise`, and has the weight `softmax(logits)`."""

    @abstractmethod
    def noise_cdf(self, p: Parameters, t: np.ndarray) -> np.ndarray:
        """Give P(noise ≤ t) for each draw and component."""

    @abstractmethod
    def noise_bounds(self, p: Parameters, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Give values between which every component's noise quantile at level Φ(z) lies."""

    @abstractmethod
    def noise(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Simulate every component's noise."""

    @abstractmethod
    def stretch(self, p: Parameters, factor: np.ndarray | float) -> Parameters:
        """Give the parameters of a mixture with the same mean, and `factor` times the spread."""

    def target_shape(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of one row's target."""
        return p["loc"].shape[2:-1]

    def dims(self, name: str, p: Parameters) -> tuple[str, ...]:
        """Name a parameter's axes after `(draw, obs)`."""
        return (*output_dims(len(self.target_shape(p))), "part")

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Pick a component by the Gumbel-max trick."""
        chosen = (p["logits"] + rng.gumbel(size=p["logits"].shape)).argmax(-1, keepdims=True)
        return np.take_along_axis(p["loc"] + p["scale"] * self.noise(p, rng), chosen, -1)[..., 0]

    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Average over components and draws."""
        each = self.noise_cdf(p, (y[..., None] - p["loc"]) / p["scale"])
        return _average(p, each).clip(max=1)

    def from_probit(self, p: Parameters, z: np.ndarray | float) -> np.ndarray:
        """Search between the components' own quantiles, which enclose the mixture's."""
        draws, *shape, parts = p["loc"].shape
        goal = np.broadcast_to(z, shape).ravel().clip(-self.probit_limit, self.probit_limit)
        flat = {name: value.reshape(draws, goal.size, parts) for name, value in p.items()}
        bounds = self.noise_bounds(flat, goal[:, None])
        ends = np.concatenate([flat["loc"] + flat["scale"] * bound for bound in bounds])

        def excess(y: np.ndarray, which: np.ndarray) -> np.ndarray:
            return self.probit({name: flat[name][:, which] for name in flat}, y) - goal[which]

        return find_roots(excess, ends.min((0, 2)), ends.max((0, 2))).reshape(shape)

    def rescale(self, p: Parameters, shift: np.ndarray, scale: np.ndarray) -> Parameters:
        """Move and stretch every component."""
        shift, scale = shift[..., None], scale[..., None]
        return {**p, "loc": shift + scale * p["loc"], "scale": scale * p["scale"]}


class NormalMixture(Mixture):
    """Gaussian components."""

    name = "gaussian_mixture"
    parameters = ("logits", "loc", "scale")
    torch_class = mixtures.NormalMixture

    def noise_cdf(self, p: Parameters, t: np.ndarray) -> np.ndarray:
        """Give P(noise ≤ t)."""
        return special.ndtr(t)

    def noise_bounds(self, p: Parameters, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """All components share one noise quantile."""
        return (z,)

    def noise(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Simulate every component's noise."""
        return rng.standard_normal(p["loc"].shape)

    def stretch(self, p: Parameters, factor: np.ndarray | float) -> Parameters:
        """Stretch about the mean."""
        centre = _average(p, p["loc"])
        return self.rescale(p, centre * (1 - factor), np.asarray(factor))


class GammaMixture(Mixture):
    """Gamma components, whose noise has mean 1 and variance `1 / concentration`."""

    name = "gamma_mixture"
    parameters = ("logits", "loc", "scale", "concentration")
    torch_class: ClassVar[Any] = mixtures.GammaMixture

    def mean_range(self, p: Parameters) -> Range:
        """Every component lies above its `loc`."""
        return p["loc"].min((0, -1)), np.inf

    def noise_cdf(self, p: Parameters, t: np.ndarray) -> np.ndarray:
        """Give P(noise ≤ t)."""
        return special.gammainc(p["concentration"], p["concentration"] * t.clip(0))

    def noise_bounds(self, p: Parameters, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Chernoff's bound gives the upper one, without the cost of inverting each cdf."""
        reach = -special.log_ndtr(-z) / p["concentration"]
        return np.zeros_like(reach), 1 + np.sqrt(2 * reach) + reach

    def noise(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Simulate every component's noise."""
        return rng.gamma(p["concentration"], 1 / p["concentration"])

    def stretch(self, p: Parameters, factor: np.ndarray | float) -> Parameters:
        """Stretch on the scale of logarithms, so that no value falls below `loc`."""
        factor = np.asarray(factor)[..., None]
        relative = np.log(p["scale"] / p["scale"].max((0, -1), keepdims=True))
        moved = {**p, "scale": np.exp((factor * relative).clip(-300))}
        before, after = (self.moments({**q, "loc": 0 * p["loc"]})[0].mean(0) for q in (p, moved))
        scale = moved["scale"] * (before / after)[..., None]
        return {**p, "scale": scale, "concentration": p["concentration"] / factor**2}


class HurdleGammaMixture(GammaMixture):
    """The first component has no noise: it is a share of targets that are exactly zero."""

    name = "hurdle_gamma_mixture"
    torch_class = mixtures.HurdleGammaMixture
    has_point_mass = True

    def noise_cdf(self, p: Parameters, t: np.ndarray) -> np.ndarray:
        """Give P(noise ≤ t)."""
        return np.concatenate([t[..., :1] >= 0, super().noise_cdf(p, t)[..., 1:]], -1)

    def noise(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Simulate every component's noise."""
        return super().noise(p, rng) * (np.arange(p["loc"].shape[-1]) > 0)


def _average(p: Parameters, values: np.ndarray) -> np.ndarray:
    return (special.softmax(p["logits"], -1) * values).sum(-1).mean(0)
