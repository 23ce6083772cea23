"""The family of predictives known only through simulated targets."""

import numpy as np

from bayesnets.predictive.families.base import Family, Parameters


class Samples(Family):
    """Each draw is one simulated target, `value`, with noise and doubt already mixed."""

    name = "samples"
    parameters = ("value",)

    def has_exact_cdf(self, p: Parameters) -> bool:
        """There are only the samples."""
        return False

    def log_prob(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Refuse: any density would be an artefact of a chosen bandwidth."""
        raise ValueError(
            "A predictive made from samples has no density. Score it with crps, or build it from "
            "likelihood parameters, as in Predictive.from_gaussian."
        )

    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Treat each sample as a point mass."""
        return p["value"], np.zeros_like(p["value"])

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Give the samples themselves."""
        return p["value"]

    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give the share of samples at or below `y`."""
        return (p["value"] <= y).mean(0)

    def quantile(self, p: Parameters, q: np.ndarray) -> np.ndarray:
        """Interpolate between the sorted samples."""
        return np.quantile(p["value"], q, axis=0)

    def rescale(self, p: Parameters, shift: np.ndarray, scale: np.ndarray) -> Parameters:
        """Move every sample."""
        return {"value": shift + scale * p["value"]}
