"""Keep the meaning of inputs that reach a network's output past all its weights, under rescaling.

A weight absorbs a change of its input's unit. An offset, such as a log exposure, has no weight, so
it must stay in the unit of the output that it joins. With every parameter at zero, such inputs are
the only ones that the output still has a gradient in.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import plain_kernels
from bayesnets.errors import warn
from bayesnets.model.discovery import Discovery
from bayesnets.model.inputs import Inputs
from bayesnets.model.layers import Layers
from bayesnets.model.program import Program
from bayesnets.model.replay import Replay
from bayesnets.model.shortcuts import FAILURES
from bayesnets.nn.units import Unit
from bayesnets.process import seeded

OUTPUT = "output"  # the deterministic site at which the model must give its network's output
_CLOSE = 1e-3  # a relative difference that rounding stays under


class Offsets:
    """A network's gradients in some raw rows ``x``, given its ``first`` run."""

    def __init__(self, first: Discovery, x: Inputs, dtype: torch.dtype) -> None:
        self._first, self._program, self._x, self._dtype = first, Program(first), x, dtype

    def kept_in(self, inputs: Mapping[str, Unit], target: Unit | None) -> dict[str, Unit]:
        """Return the inputs' units, with each offset in that of the output."""
        try:
            with seeded(0, self._first.device):
                bare = self._slopes()
                if not any(slope.any() for slope in bare.values()):
                    return dict(inputs)
                if target:
                    return self._beside(target, inputs, bare)
        except FAILURES:  # the network is not defined at zero, or has no gradient in x
            return dict(inputs)
        found = {key: _any(bare[key] != 0, unit) for key, unit in inputs.items()}
        return {
            key: Unit(unit.shift.where(~found[key], 0.0), unit.scale.where(~found[key], 1.0))
            for key, unit in inputs.items()
        }

    def _beside(
        self, target: Unit, inputs: Mapping[str, Unit], bare: dict[str, Tensor]
    ) -> dict[str, Unit]:
        """Give an added input its target's scale. Its mean cancels against the target's.

        One that layers read too, as in a skip connection, keeps its unit: they make up for it.
        """
        full, scaled = self._slopes(jitter=0.1), self._slopes(target.scale)
        units, doubtful = {}, []
        for key, unit in inputs.items():
            slope, shape = bare[key], unit.scale.shape
            is_read = _any(~full[key].isclose(slope, _CLOSE, 0), unit)
            is_offset = _any(slope != 0, unit) & ~is_read
            is_added = ~_any(~slope.isclose(slope[:1], _CLOSE, 0), unit)
            scale = scaled[key].abs().sum_to_size(shape) / slope.abs().sum_to_size(shape)
            is_known = is_offset & is_added & (scale > 0)
            units[key] = unit._replace(scale=scale.where(is_known, unit.scale))
            if columns := (is_offset & ~is_known).flatten().nonzero().flatten().tolist():
                where = f"x[{key!r}]" if key else "x"
                doubtful.append(f"the columns {columns} of {where}" if shape else where)
        if doubtful:
            warn(
                f"rescale=True standardises {' and '.join(doubtful)}, which the network passes to "
                "its output by a formula with no weight. That changes what the formula means, so "
                "predictions may be wrong. Pass the term ready to be added, or leave rescale out "
                "and standardise the other inputs yourself."
            )
        return units

    @torch.enable_grad()
    def _slopes(self, scale: Tensor | None = None, jitter: float = 0.0) -> dict[str, Tensor]:
        """Return the gradient of a sum of the outputs, each times its target's ``scale``."""
        named: Any = self._x if isinstance(self._x, dict) else {"": self._x}
        leaves = {k: v.clone().requires_grad_() for k, v in named.items() if v.is_floating_point()}
        named = named | {key: leaf.clone() for key, leaf in leaves.items()}
        replay = Replay(self._values(jitter), {}, self._first.rows, self._dtype, "y")
        with plain_kernels(True) if self._program.modules.is_recurrent else nullcontext():
            self._program.call(replay, Layers(replay.values), named.get("", named), None)
        output = replay.deterministics[OUTPUT].cpu().double()
        # Unequal shares, since outputs may have a constant sum.
        shares = torch.linspace(1, 2, output[0].numel(), dtype=torch.float64).view_as(output[0])
        if scale is not None:  # which output is whose is known only if each target has one
            is_aligned = scale.numel() == 1 or output.shape[-1:] == scale.shape
            shares = shares * (scale if is_aligned else 0.0)
        total = (shares * output).sum()
        slopes = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
        return {k: s.cpu().double().nan_to_num() for k, s in zip(leaves, slopes, strict=True)}

    def _values(self, jitter: float) -> dict[str, Tensor]:
        """Return zeros for all parameters, or else the sites near their start, where none is."""
        constants = self._program.constants
        sites = {name: self._first.values[name].detach() for name in self._program.sites}
        if jitter:
            return constants | {n: v + jitter * torch.randn_like(v) for n, v in sites.items()}
        parameters = dict(self._program.modules.named_parameters(remove_duplicate=False))
        frozen = {name: value for name, value in constants.items() if name in parameters}
        return constants | {n: torch.zeros_like(v) for n, v in (frozen | sites).items()}


def _any(entries: Tensor, unit: Unit) -> Tensor:
    """Tell, for each column or channel of a unit, whether any of its entries is true."""
    return entries.long().sum_to_size(unit.scale.shape) > 0
