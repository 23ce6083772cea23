"""NUTS and HMC: NumPyro's kernels on the compiled engine, and Pyro's on the eager one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pyro.infer.mcmc import HMC, NUTS
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from bayesnets.compiler.frames import Frame, position
from bayesnets.model.layers import validation_set_to
from bayesnets.process import numpy_generator_kept
from bayesnets.runtime.loop import Segment, stacked
from bayesnets.runtime.seeds import Seed

Potential = Callable[[Tensor], Tensor]


class Kernel(NamedTuple):
    """A sampler's settings. With ``leapfrogs`` it is HMC; without, NUTS."""

    warmup: int
    target_accept: float
    dense_mass: bool
    max_tree_depth: int = 10
    leapfrogs: int | None = None


class NumPyroStepper:
    """Advances chains with NumPyro's kernels, or raises CompilationError."""

    def __init__(
        self,
        potential: Potential,
        starts: list[Tensor],
        kernel: Kernel,
        seeds: Sequence[Seed],
        frames: Sequence[Frame] = (),
    ) -> None:
        with numpy_generator_kept():
            from bayesnets.compiler.numpyro_kernels import CompiledChains

        frames = frames or [()] * len(starts)
        self._chains = CompiledChains(potential, starts, seeds, frames, **kernel._asdict())
        self.states = self._chains.states

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain. The records hold every position, so nothing is looked at."""
        self._chains.states = self.states
        records = self._chains.sample(stop - start)
        self.states = self._chains.states
        return records, ()


class PyroStepper:
    """Advances chains with Pyro's own kernels.

    A kernel keeps what it has learned in attributes. A chain's state is a copy of those, beside its
    position, so that one kernel serves all chains and a state can be saved.
    """

    def __init__(
        self,
        potential: Potential,
        starts: list[Tensor],
        kernel: Kernel,
        seeds: Sequence[Seed],
        frames: Sequence[Frame] = (),
    ) -> None:
        self._potential, self._settings, self._seeds = potential, kernel, seeds
        self._evaluations, self._kinetic = 0, WeakIdKeyDictionary()
        self.states = list(map(self._begin, starts, seeds, frames or [()] * len(starts)))

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain. The records hold every position, so nothing is looked at."""
        states = list(self.states)
        records: list[list] = [[] for _ in states]
        for chain, seed in enumerate(self._seeds):
            for index in range(start, stop):
                states[chain], record = self._transition(states[chain], seed / index)
                records[chain].append(record)
        self.states = states
        return stacked(records), ()

    def _counted_potential(self, point: dict[str, Tensor]) -> Tensor:
        self._evaluations, self._latest = self._evaluations + 1, point["theta"]
        return self._potential(position(self._frame, self._latest))

    def _noted_kinetic_energy(self, momentum: dict) -> Tensor:
        """Pyro forgets the momentum at the point it picks, but finds each after that potential."""
        energy = HMC._kinetic_energy(self._kernel, momentum)
        self._kinetic.setdefault(self._latest, energy)
        return energy

    def _begin(self, theta: Tensor, seed: Seed, frame: Frame) -> tuple:
        settings, self._frame = self._settings, tuple(frame)
        options: dict[str, Any] = {
            "potential_fn": self._counted_potential,
            "full_mass": settings.dense_mass,
            "target_accept_prob": settings.target_accept,
        }
        depth = settings.max_tree_depth
        self._kernel: Any = (
            HMC(**options) if settings.leapfrogs else NUTS(**options, max_tree_depth=depth)
        )
        vars(self._kernel)["_kinetic_energy"] = self._noted_kinetic_energy
        self._kernel.initial_params = {"theta": theta.clone()}
        with _sampling(seed, theta.device):
            self._kernel.setup(settings.warmup)
        return theta, self._learned(), self._frame

    def _transition(self, state: tuple, seed: Seed) -> tuple[tuple, dict[str, Any]]:
        kernel, (theta, learned) = self._kernel, tree_map_only(Tensor, torch.clone, state[:2])
        self._frame = state[2]
        for (holder, key), value in zip(self._places(), learned, strict=True):
            holder[key] = value
        kernel.clear_cache()
        kernel._divergences, self._evaluations, step_size = [], -1, float(kernel.step_size)
        kernel._mean_accept_prob = 0.0
        with _sampling(seed, theta.device):
            if self._settings.leapfrogs:  # a fixed length can resonate with the posterior
                count = int(torch.randint(self._settings.leapfrogs, ())) + 1
                kernel.trajectory_length = step_size * (count + 0.5)
            picked = kernel.sample({"theta": theta})["theta"]
        theta, potential = picked.detach(), kernel._potential_energy_last.detach()
        # Pyro keeps only a running mean of acceptance, which begins again after warm-up.
        terms = kernel._t - (self._settings.warmup if kernel._t > self._settings.warmup else 0)
        return (theta, self._learned(), self._frame), {
            "theta": position(self._frame, theta),
            "lp": -potential,
            "energy": potential + self._kinetic[picked].detach(),
            "step_size": theta.new_tensor(step_size),
            "n_steps": torch.tensor(self._evaluations, device=theta.device),
            "acceptance_rate": theta.new_tensor(min(kernel._mean_accept_prob * terms, 1.0)),
            "diverging": torch.tensor(bool(kernel._divergences), device=theta.device),
        }

    def _learned(self) -> list:
        return [holder.get(key, 0.0) for holder, key in self._places()]

    def _places(self) -> list[tuple[dict, Any]]:
        adapter, mass = self._kernel._adapter, self._kernel.mass_matrix_adapter
        ((block, moments),) = mass._adapt_scheme.items()
        attributes = [
            (self._kernel, ["_t"]),
            (adapter, ["step_size", "_current_window"]),
            (adapter._step_size_adapt_scheme, ["_t", "_x_t", "_x_avg", "_g_avg", "prox_center"]),
            (moments, ["n_samples", "_mean", "_m2"]),
        ]
        matrices = [
            mass._inverse_mass_matrix,
            mass._mass_matrix_sqrt,
            mass._mass_matrix_sqrt_inverse,
        ]
        named = [(vars(owner), name) for owner, names in attributes for name in names]
        return named + [(matrix, block) for matrix in matrices]


@contextmanager
def _sampling(seed: Seed, device: torch.device) -> Iterator[None]:
    """Pyro's kernels use the default generator, and overwrite torch's validation flag."""
    with seed.as_default(device), torch.enable_grad(), validation_set_to(False):
        yield
