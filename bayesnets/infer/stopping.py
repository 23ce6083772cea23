"""Early stopping: keep each member's best vector on held-out rows, and end once none improves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bayesnets.model.density import Density
from bayesnets.runtime.data import Table
from bayesnets.runtime.feed import Tick
from bayesnets.runtime.loop import Callback

_CHECKS = 50  # in a whole run


@dataclass(frozen=True)
class Validation:
    """Held-out rows, and how many checks in a row may pass without a new best."""

    rows: Table
    patience: int

    def callback(
        self,
        density: Density,
        loss: Callable[[Tensor, Tick, Any], Tensor],
        steps: int,
        rows: int,
        noise: Tensor,
    ) -> Callback:
        """Return the callback that scores a loss, with noise for ``rows`` rows at a time."""
        rows = rows if len(noise) else density.model.rows_per_pass()
        rows = rows if density.model.shortcuts.minibatches else len(self.rows)

        def score(state: Any) -> float:
            total, zero = 0.0, noise.new_zeros(())
            for number, batch in enumerate(self.rows.sweep(rows)):
                if number == 0:  # rows that weigh nothing leave only the prior's part of the loss
                    unweighted = batch._replace(weight=0 * batch.weight)
                    prior = float(
                        loss(
                            state.theta, Tick(unweighted, noise, zero, zero), state.member
                        ).detach()
                    )
                # Heavy rows keep a large prior term from swallowing their digits.
                heavy = batch._replace(weight=1024 * batch.weight)
                total += (
                    float(loss(state.theta, Tick(heavy, noise, zero, zero), state.member).detach())
                    - prior
                )
            return total / (1024 * len(self.rows))

        def update(memory: dict[str, Any] | None, state: Any) -> dict[str, Any]:
            if memory and is_done(memory):
                return memory
            with torch.enable_grad():  # a loss may take gradients of its own
                losses = [*(memory["losses"] if memory else ()), score(state)]
            if memory and not losses[-1] < losses[memory["best"]]:
                return memory | {"losses": losses}
            return {"losses": losses, "best": len(losses) - 1, "theta": state.theta}

        def is_done(memory: dict[str, Any] | None) -> bool:
            return memory is not None and len(memory["losses"]) - memory["best"] > self.patience

        return Callback(_check_steps(steps), update, is_done)

    @staticmethod
    def history(memories: list[dict[str, Any]], steps: int, taken: int) -> Tensor:
        """Return the validation losses, shape ``(members, taken)``: NaN between the checks."""
        losses = torch.full((len(memories), taken), torch.nan)
        checks = torch.tensor(_check_steps(steps)) - 1
        for row, memory in zip(losses, memories, strict=True):
            row[checks[: len(memory["losses"])]] = torch.tensor(memory["losses"])
        return losses


def _check_steps(steps: int) -> list[int]:
    interval = max(1, steps // _CHECKS)
    return [*range(interval, steps, interval), steps]
