"""NumPyro's NUTS and HMC, run on torch's own gradient after lowering."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo
from torch import Tensor

from bayesnets.compiler.backstop import check_in_range
from bayesnets.compiler.devices import running_on
from bayesnets.compiler.frames import Frame, in_frame, position
from bayesnets.compiler.lanes import Lanes
from bayesnets.compiler.lowering import jax_dtype
from bayesnets.compiler.programs import cached, jitted
from bayesnets.compiler.xla import CompiledGradient


class CompiledChains:
    """Markov chains on a potential. A point with an index out of range has no probability.

    Each chain starts and moves in its frame. Those are data, so other ones need no other program.
    ``settings`` are those of ``_programs``. Raises CompilationError if the potential cannot be
    lowered, or fails the backstop.
    """

    def __init__(
        self,
        potential: Callable[[Tensor], Tensor],
        starts: list[Tensor],
        seeds: Sequence[SupportsInt],
        frames: Sequence[Frame],
        **settings: Any,
    ) -> None:
        lanes = self._lanes = Lanes(len(starts), starts[0].device)
        thetas = list(map(position, frames, starts))
        gradient = CompiledGradient(potential, thetas[0], quickly=bool(frames[0]))
        firsts = []
        for frame, z, theta, seed in zip(frames, starts, thetas, seeds, strict=True):
            value, slope, in_range = gradient.flagged(theta)
            check_in_range(in_range)
            key = torch.tensor(int(seed), device=lanes.device)
            firsts.append((z, value, in_frame(frame, slope), key))
        with running_on(lanes.device):
            begin, self._transition = cached(
                gradient.tape,
                ("hamiltonian", lanes.width, gradient.quickly, *settings.items()),
                lambda _: _programs(gradient, lanes, **settings),
            )
            self._constants = gradient.constants
            self._states = [
                (begin(*first), frame)
                for first, frame in zip(lanes.to_lanes(firsts), lanes.to_lanes(frames), strict=True)
            ]
        self._form = jax.tree.structure(self._states[0])

    @property
    def states(self) -> list[Any]:
        """Each chain's state, as a list of tensors."""
        return self._lanes.to_chains([jax.tree.leaves(state) for state in self._states])

    @states.setter
    def states(self, states: list[Any]) -> None:
        self._states = [
            jax.tree.unflatten(self._form, lane) for lane in self._lanes.to_lanes(states)
        ]

    def sample(self, count: int) -> dict[str, Tensor]:
        """Take transitions, and return positions and statistics, ``(chains, count, ...)``."""

        def advance_lane(lane: int) -> dict[str, Tensor]:
            steps, axis = [], int(self._lanes.width > 1)
            for _ in range(count):
                self._states[lane], record = self._transition(self._constants, self._states[lane])
                steps.append(record)
            return {
                name: torch.as_tensor(
                    np.stack([step[name] for step in steps], axis), device=self._lanes.device
                )
                for name in steps[0]
            }

        lanes = self._lanes.map(advance_lane)
        return {n: torch.stack(self._lanes.part([lane[n] for lane in lanes])) for n in lanes[0]}


def _programs(
    compiled: CompiledGradient,
    lanes: Lanes,
    *,
    warmup: int,
    target_accept: float,
    dense_mass: bool,
    max_tree_depth: int,
    leapfrogs: int | None,
) -> tuple[Callable, Callable]:
    """Build the functions that begin a chain and that move it: by HMC, given ``leapfrogs``."""
    lowered, dtype = compiled.lowered, jax_dtype(compiled.tape.inputs[0].dtype)

    def potential_given(constants: list, frame: list) -> Callable:
        def evaluate(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Positions and energies are kept in 64 bits, whatever the model computes in.
            (value, gradient), in_range = lowered(constants, [position(frame, z).astype(dtype)])
            value, gradient = jnp.where(in_range, value, np.inf), jnp.where(in_range, gradient, 0)
            value, gradient = value.astype(z.dtype), gradient.astype(z.dtype)
            return value, in_frame(frame, gradient)

        # JAX's gradient of the lowered value would ignore detach and custom backward passes.
        potential = jax.custom_vjp(lambda z: evaluate(z)[0])
        potential.defvjp(evaluate, lambda gradient, g: (g * gradient,))
        return potential

    initialise, sample = hmc(potential_fn_gen=potential_given, algo="HMC" if leapfrogs else "NUTS")

    def begin(z: jax.Array, value: jax.Array, gradient: jax.Array, seed: jax.Array) -> Any:
        return initialise(
            ParamInfo(*(array.astype(jnp.float64) for array in (z, value, gradient))),
            warmup,
            step_size=0.1,
            dense_mass=dense_mass,
            target_accept_prob=target_accept,
            trajectory_length=1.0 if leapfrogs else None,
            max_tree_depth=max_tree_depth,
            model_args=([], []),  # given the first value and gradient, it evaluates nothing
            rng_key=jax.random.PRNGKey(seed),
        )

    def transition(constants: list, chain: tuple) -> tuple[Any, dict[str, jax.Array]]:
        state, frame = chain
        step_size = state.adapt_state.step_size
        if leapfrogs:  # a fixed length can resonate with the posterior
            count = jax.random.randint(jax.random.fold_in(state.rng_key, 7), (), 0, leapfrogs)
            state = state._replace(trajectory_length=step_size * (count + 1 - 1e-9))
        state = sample(state, (constants, frame))
        return (state, frame), {
            "theta": position(frame, state.z).astype(dtype),
            "lp": -state.potential_energy,
            "energy": state.energy,
            "step_size": step_size,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
            "diverging": state.diverging,
        }

    def strongly_typed(function: Callable) -> Callable:
        """Python numbers in NumPyro's first state would cost a second compilation."""
        return lambda *args: jax.tree.map(
            lambda a: jnp.asarray(a, jnp.result_type(a)), function(*args)
        )

    return (
        jitted(lanes.vectorised(strongly_typed(begin), (0, 0, 0, 0)), compiled.quickly),
        jitted(lanes.vectorised(strongly_typed(transition), (None, 0)), compiled.quickly),
    )
