"""Hamiltonian Monte Carlo (Neal, 2011) and the No-U-Turn Sampler (Hoffman and Gelman, 2014).

The kernels are NumPyro's on the compiled engine, and Pyro's on the eager one. Every leapfrog step
reads all the data, so these are for small networks and tables, where they are the reference.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bayesnets.infer.chains import begin_chains, from_chains
from bayesnets.infer.method import Method
from bayesnets.infer.problem import Problem
from bayesnets.infer.whitening import Whitening, place, rewhiten, suits_whitening
from bayesnets.limits import check_fits
from bayesnets.model.density import Density
from bayesnets.options import check_count, check_level
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.hamiltonian import Kernel
from bayesnets.runtime.loop import joined

_WARMUP_TO_WHITEN = 20  # in fewer steps, a chain would not forget an overdispersed start
_WARMUP_TO_REWHITEN = 200  # each half tunes a step size afresh


@dataclass(frozen=True, kw_only=True)
class _Hamiltonian(Method):
    samples = True
    draws: int = 250
    warmup: int = 300
    chains: int = 4
    target_accept: float = 0.85
    dense_mass: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_level(self.target_accept, "target_accept")

    def _kernel(self) -> Kernel:
        return Kernel(self.warmup, self.target_accept, self.dense_mass)

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        problem.require_latents(self.name)
        problem.data.everything()
        if self.dense_mass:
            size = 64 * self.chains * problem.density.latent_size**2
            check_fits(size, "A dense mass matrix", "Use dense_mass=False.")
        density, starts = begin_chains(problem, self.chains, self.warmup + self.draws)
        records = self._sample(problem, density, starts)
        thetas = records.pop("theta")[:, self.warmup :]
        stats = {name: record[:, self.warmup :] for name, record in records.items()}
        history = {"loss": -records["lp"] / len(problem.data), "step_size": records["step_size"]}
        return from_chains(problem, density, thetas, stats, history)

    def _sample(
        self, problem: Problem, density: Density, starts: list[Tensor]
    ) -> dict[str, Tensor]:
        """Return every step's records. A model is whitened first, and again in warm-up."""
        kernel, steps = self._kernel(), self.warmup + self.draws
        gradients = 4 * steps * self.chains  # at the least
        run = partial(problem.runner.hamiltonian, density, label=self.name, gradients=gradients)
        if self.warmup < _WARMUP_TO_WHITEN or not suits_whitening(problem, density):
            return run(starts, kernel, steps)
        gradient = problem.runner.gradient(density, starts[0], gradients)
        found = place(problem, density, gradient, starts)
        plain = Whitening.of(torch.zeros_like(starts[0]), torch.ones_like(starts[0]))
        frames, moved = found[:2] if found else ([plain] * self.chains, starts)
        if self.warmup < _WARMUP_TO_REWHITEN or frames[0].scale.ndim == 1:
            return run(moved, kernel, steps, frames=frames)  # the kernel itself tunes a diagonal
        half = kernel._replace(warmup=self.warmup // 2)  # one program serves both halves
        first = run(moved, half, half.warmup, frames=frames)
        frames = rewhiten(gradient, first["theta"][:, half.warmup // 3 :], frames)
        centres = list(map(torch.zeros_like, starts))
        return joined([first, run(centres, half, steps - half.warmup, frames=frames)])


@dataclass(frozen=True, kw_only=True)
class NUTS(_Hamiltonian):
    """The No-U-Turn Sampler: exact in the long run, and the one to check other methods against.

    Parameters
    ----------
    max_tree_depth
        A draw takes fewer than ``2 ** max_tree_depth`` leapfrog steps.
    target_accept
        The acceptance rate that warm-up aims at. Raise it if there are divergences.
    dense_mass
        Whether to learn correlations, which suits models with few latent numbers.
    draws, warmup, chains
        See ``Method``.

    Examples
    --------
    >>> NUTS(chains=2, draws=1000).warmup
    300
    """

    name = "nuts"
    max_tree_depth: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.max_tree_depth, "max_tree_depth")

    def _kernel(self) -> Kernel:
        return super()._kernel()._replace(max_tree_depth=self.max_tree_depth)


@dataclass(frozen=True, kw_only=True)
class HMC(_Hamiltonian):
    """Hamiltonian Monte Carlo, with a tuned step size and trajectories of random length.

    Parameters
    ----------
    leapfrogs
        Each draw takes from one to this many leapfrog steps, chosen uniformly.
    target_accept, dense_mass
        As in ``NUTS``.
    draws, warmup, chains
        See ``Method``.

    Examples
    --------
    >>> HMC(leapfrogs=16).chains
    4
    """

    name = "hmc"
    leapfrogs: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.leapfrogs, "leapfrogs")

    def _kernel(self) -> Kernel:
        return super()._kernel()._replace(leapfrogs=self.leapfrogs)
