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

from bayesnets.compiler import xla
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.lowering import jax_dtype, lower
from bayesnets.compiler.tracing import Tape


class CompiledChains:
    """Markov chains on a potential. A point with an index out of range has no probability.

    ``settings`` are those of ``_programs``. Raises CompilationError if the potential cannot be
    lowered, or fails the backstop.
    """

    def __init__(
        self,
        potential: Callable[[Tensor], Tensor],
        starts: list[Tensor],
        seeds: Sequence[SupportsInt],
        **settings: Any,
    ) -> None:
        lanes = self._lanes = xla.Lanes(len(starts), starts[0].device)
        keys = [torch.tensor(int(seed), device=lanes.device) for seed in seeds]

        def evaluate(theta: Tensor) -> tuple[Tensor, Tensor]:
            return value_and_grad(potential, theta)

        with xla.running_on(lanes.device):
            (begin, self._transition), self._constants = xla.compiled(
                evaluate,
                starts[:1],
                ("hamiltonian", lanes.width, *settings.items()),
                lambda tape: _programs(tape, lanes, **settings),
            )
            for point in (xla.displaced(starts[0]) + 0.01, starts[0]):
                lane = lanes.to_lane([(point, keys[0])] * lanes.width)
                trial, in_range = begin(self._constants, *lane)
                if np.all(np.asarray(in_range)):
                    break
            found = lanes.to_chains([[trial.potential_energy, trial.z_grad]])[0]
            xla.check_agreement(found, lambda: evaluate(point))
            self._states = []
            for lane in lanes.to_lanes(list(zip(starts, keys, strict=True))):
                state, in_range = begin(self._constants, *lane)
                xla.check_in_range(in_range)
                self._states.append(state)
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
    tape: Tape,
    lanes: xla.Lanes,
    *,
    warmup: int,
    target_accept: float,
    dense_mass: bool,
    max_tree_depth: int,
    leapfrogs: int | None,
) -> tuple[Callable, Callable]:
    """Build the functions that begin a chain and that move it: by HMC, given ``leapfrogs``."""
    lowered, dtype = lower(tape), jax_dtype(tape.inputs[0].dtype)

    def evaluate(constants: list, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        # Positions and energies are kept in 64 bits, whatever the model computes in.
        (value, gradient), in_range = lowered(constants, [z.astype(dtype)])
        value, gradient = jnp.where(in_range, value, np.inf), jnp.where(in_range, gradient, 0)
        return value.astype(z.dtype), gradient.astype(z.dtype), in_range

    def potential_given(constants: list) -> Callable:
        # JAX's gradient of the lowered value would ignore detach and custom backward passes.
        potential = jax.custom_vjp(lambda z: evaluate(constants, z)[0])
        potential.defvjp(lambda z: evaluate(constants, z)[:2], lambda gradient, g: (g * gradient,))
        return potential

    initialise, sample = hmc(potential_fn_gen=potential_given, algo="HMC" if leapfrogs else "NUTS")

    def begin(constants: list, theta: jax.Array, seed: jax.Array) -> Any:
        z = theta.astype(jnp.float64)
        value, gradient, in_range = evaluate(constants, z)
        state = initialise(
            ParamInfo(z, value, gradient),
            warmup,
            step_size=0.1,
            dense_mass=dense_mass,
            target_accept_prob=target_accept,
            trajectory_length=1.0 if leapfrogs else None,
            max_tree_depth=max_tree_depth,
            model_args=(constants,),
            rng_key=jax.random.PRNGKey(seed),
        )
        return state, in_range

    def transition(constants: list, state: Any) -> tuple[Any, dict[str, jax.Array]]:
        step_size = state.adapt_state.step_size
        if leapfrogs:  # a fixed length can resonate with the posterior
            count = jax.random.randint(jax.random.fold_in(state.rng_key, 7), (), 0, leapfrogs)
            state = state._replace(trajectory_length=step_size * (count + 1 - 1e-9))
        state = sample(state, (constants,))
        return state, {
            "theta": state.z.astype(dtype),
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
        jax.jit(lanes.vectorised(strongly_typed(begin), (None, 0, 0))),
        jax.jit(lanes.vectorised(strongly_typed(transition), (None, 0))),
    )
