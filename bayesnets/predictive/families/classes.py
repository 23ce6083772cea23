"""Families over classes. Logits may be infinite, so that probabilities can be exactly 0 or 1."""

from abc import abstractmethod

import numpy as np
import torch
from scipy import special

from bayesnets.predictive.families.base import Family, Parameters, Range, as_tensors


class ClassFamily(Family):
    """A family whose targets are class codes 0, 1, ..., K - 1."""

    parameters = ("logits",)

    @abstractmethod
    def classes(self, p: Parameters) -> int:
        """Count the classes."""

    @abstractmethod
    def log_probs(self, p: Parameters) -> np.ndarray:
        """Give the log-probability of every class: `(draw, obs, ..., class)`."""

    def probs(self, p: Parameters) -> np.ndarray:
        """Give the probability of every class: `(draw, obs, ..., class)`."""
        return np.exp(self.log_probs(p))

    def is_discrete(self, p: Parameters) -> bool:
        """Class codes are whole numbers."""
        return True

    def mean_range(self, p: Parameters) -> Range:
        """Means are probabilities."""
        return 0.0, 1.0

    def log_prob(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Pick out each target's class."""
        return np.take_along_axis(self.log_probs(p), y[None, ..., None], -1)[..., 0]

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Give one class code for each draw and row."""
        cumulative = self.probs(p).cumsum(-1)
        total = cumulative[..., -1:]
        return (cumulative[..., :-1] <= total * rng.random(total.shape)).sum(-1)


class Bernoulli(ClassFamily):
    """Two classes, with the `logits` of the second."""

    name = "bernoulli"
    torch_class = torch.distributions.Bernoulli

    def classes(self, p: Parameters) -> int:
        """There are two."""
        return 2

    def log_probs(self, p: Parameters) -> np.ndarray:
        """Give the log-probabilities of 0 and of 1."""
        return special.log_expit(np.stack([-p["logits"], p["logits"]], -1))

    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Give the moments of the 0-or-1 target."""
        positive = special.expit(p["logits"])
        return positive, positive * special.expit(-p["logits"])


class Categorical(ClassFamily):
    """Any number of classes, with `logits` on the last axis."""

    name = "categorical"
    torch_class = torch.distributions.Categorical
    class_axes = 1

    def classes(self, p: Parameters) -> int:
        """Count the logits."""
        return p["logits"].shape[-1]

    def log_probs(self, p: Parameters) -> np.ndarray:
        """Normalise the logits."""
        logits = as_tensors(p)["logits"]
        axis = 0 if self.classes(p) < 32 else -1  # along a short last axis, torch is 5x slower
        return logits.movedim(-1, axis).log_softmax(axis).movedim(axis, -1).contiguous().numpy()

    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Give the moments of the one-hot target; those of a class code would mean nothing."""
        probs = self.probs(p)
        return probs, probs * (1 - probs)
