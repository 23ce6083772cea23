"""Whiten anew, from a chain's draws and their gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bayesnets.infer.whitening.mode import nearest_to_the_axes
from bayesnets.infer.whitening.placing import Whitening
from bayesnets.runtime.runner import Gradient


def rewhiten(
    gradient: Gradient, thetas: Tensor, whitenings: Sequence[Whitening]
) -> list[Whitening]:
    """Return whitenings that fit some draws, ``(chains, draws, size)``, centred on the last ones.

    A hierarchical model's mode lies far from its mass, or it has none. So match the spread of the
    draws and of their gradients, as nutpie does. For a Gaussian that is exact even if the chains
    have not mixed. Chains that share a whitening, and so a mode, pool their draws.
    """
    slopes = torch.stack([gradient(theta)[1] for theta in thetas.flatten(0, 1)]).view_as(thetas)
    both = torch.stack([thetas, slopes]).cpu().double().numpy()
    both -= both.mean(2, keepdims=True)
    found = []
    for last, old in zip(thetas[:, -1], whitenings, strict=True):
        pooled = both[:, [torch.equal(old.centre, other.centre) for other in whitenings]]
        draws, steep = pooled.reshape(2, -1, len(last))
        is_informative = np.isfinite(pooled).all() and draws.std(0).all() and steep.std(0).all()
        scale = last.new_tensor(_matching(draws, steep)) if is_informative else old.scale
        found.append(Whitening(last, scale))
    return found


def _matching(draws: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return the scale under which centred draws and gradients have about the same covariance."""

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        eigenvalues, vectors = np.linalg.eigh(matrix)
        return vectors * eigenvalues.clip(1e-16) ** exponent @ vectors.T

    sds, ridge = np.sqrt(draws.std(0) / slopes.std(0)), 1e-5 * np.eye(draws.shape[1])
    spread, steepness = (a.T @ a / len(a) + ridge for a in (draws / sds, slopes * sds))
    root, inverse_root = power(steepness, 0.5), power(steepness, -0.5)
    covariance = inverse_root @ power(root @ spread @ root, 0.5) @ inverse_root
    eigenvalues, vectors = np.linalg.eigh(covariance)
    eigenvalues[(eigenvalues > 0.5) & (eigenvalues < 2)] = 1  # mostly noise, and harmless
    return nearest_to_the_axes(sds[:, None] * vectors * np.sqrt(eigenvalues.clip(1e-16)))
