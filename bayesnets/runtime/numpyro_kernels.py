"""NumPyro's NUTS and HMC, run on torch's own gradient after lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo
from torch import Tensor

from bayesnets.compiler import xla
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.lowering import lower, to_jax, to_torch
from bayesnets.compiler.tracing import Tape, trace
from bayesnets.runtime.hamiltonian import Kernel, Potential
from bayesnets.runtime.loop import Segment
from bayesnets.runtime.seeds import Seed


class NumPyroStepper:
    """Advances chains with NumPyro's kernels.

    Raises CompilationError if the potential cannot be lowered, or fails the backstop.
    """

    def __init__(
        self, potential: Potential, starts: list[Tensor], kernel: Kernel, seeds: Sequence[Seed]
    ) -> None:
        self._device = starts[0].device
        xla.check_device(self._device)
        tape = trace(lambda theta: value_and_grad(potential, theta), [starts[0]])
        lanes = self._lanes = xla.Lanes(len(starts), starts[0].device)
        key = ("hamiltonian", tape.signature, kernel, lanes.width)
        begin, self._transition = xla.cached(key, lambda: _programs(tape, kernel, lanes))

        def begin_at(points: list[Tensor], chains: range) -> Any:
            keys = [torch.tensor(int(seeds[chain]), device=points[0].device) for chain in chains]
            return begin(self._constants, to_jax(lanes.join(points)), to_jax(lanes.join(keys)))

        with jax.enable_x64(True):
            self._constants = [to_jax(constant) for constant in tape.constants]
            elsewhere = xla.displaced(starts[0]) + 0.01
            trial = begin_at([elsewhere] * lanes.width, lanes.groups[0])
            found = [lanes.part([to_torch(a)])[0] for a in (trial.potential_energy, trial.z_grad)]
            xla.check_agreement(found, value_and_grad(potential, elsewhere))
            self._states = [begin_at([starts[c] for c in group], group) for group in lanes.groups]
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

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain. The records hold every position, so nothing is looked at."""

        def advance_lane(lane: int) -> dict[str, Tensor]:
            steps, axis = [], int(self._lanes.width > 1)
            for _ in range(start, stop):
                self._states[lane], record = self._transition(self._constants, self._states[lane])
                steps.append(record)
            return {
                name: torch.as_tensor(
                    np.stack([step[name] for step in steps], axis), device=self._device
                )
                for name in steps[0]
            }

        lanes = self._lanes.map(advance_lane)
        return Segment(
            {n: torch.stack(self._lanes.part([lane[n] for lane in lanes])) for n in lanes[0]}
        )


def _programs(tape: Tape, kernel: Kernel, lanes: xla.Lanes) -> tuple[Callable, Callable]:
    """Build the compiled functions that begin a chain and that take one transition."""
    lowered = lower(tape)
    dtype = jnp.dtype(str(tape.inputs[0].dtype).removeprefix("torch."))

    def evaluate(constants: list, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Positions and energies are kept in 64 bits, whatever the model computes in.
        value, gradient = lowered(constants, [z.astype(dtype)])
        return value.astype(z.dtype), gradient.astype(z.dtype)

    def potential_given(constants: list) -> Callable:
        # JAX's gradient of the lowered value would ignore detach and custom backward passes.
        potential = jax.custom_vjp(lambda z: evaluate(constants, z)[0])
        potential.defvjp(lambda z: evaluate(constants, z), lambda gradient, g: (g * gradient,))
        return potential

    initialise, sample = hmc(
        potential_fn_gen=potential_given, algo="HMC" if kernel.leapfrogs else "NUTS"
    )

    def begin(constants: list, theta: jax.Array, seed: jax.Array) -> Any:
        z = theta.astype(jnp.float64)
        return initialise(
            ParamInfo(z, *evaluate(constants, z)),
            kernel.warmup,
            step_size=0.1,
            dense_mass=kernel.dense_mass,
            target_accept_prob=kernel.target_accept,
            trajectory_length=1.0 if kernel.leapfrogs else None,
            max_tree_depth=kernel.max_tree_depth,
            model_args=(constants,),
            rng_key=jax.random.PRNGKey(seed),
        )

    def transition(constants: list, state: Any) -> tuple[Any, dict[str, jax.Array]]:
        step_size = state.adapt_state.step_size
        if kernel.leapfrogs:  # a fixed length can resonate with the posterior
            count = jax.random.randint(
                jax.random.fold_in(state.rng_key, 7), (), 0, kernel.leapfrogs
            )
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
