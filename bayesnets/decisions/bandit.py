"""Contextual bandits: Thompson sampling (Thompson, 1933) over any method, and its baselines."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from bayesnets.decisions.experience import Experience, positions
from bayesnets.infer.method import Method
from bayesnets.model.inputs import Field, Inputs, Schema, count_rows, take_rows
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.posterior import Posterior
from bayesnets.predictive.requirements import require_draws
from bayesnets.runtime.seeds import Seed

_CPU = torch.device("cpu")


class Bandit:
    """Choose actions for contexts, and learn from their rewards. Higher rewards are better.

    The model predicts the reward of a context and an action together. A table of contexts reaches
    it with the action appended, one-hot, so it needs ``features + actions`` inputs. A dict reaches
    it with the action's number under the key ``"action"``.

    Parameters
    ----------
    model, method, engine, device
        As in ``fit``. Every refit continues from the last, so it needs few steps.
    actions
        How many there are. They are numbered from 0.
    policy
        ``"thompson"`` takes the best action under one posterior draw, a new one for each context.
        ``"greedy"`` takes the best on average. Until there is a posterior, both act at random.
    epsilon
        The chance of a uniformly random action instead: with ``"greedy"``, this is ε-greedy.
    refit_every
        How many rewards to gather between fits. With no posterior yet, ``update`` fits at once.
    init
        Where the first fit starts, as in ``fit``. A posterior also guides choices until then; it is
        a start and not a prior, so pass in again any rewards that it learned from.
    seed
        Repeats the run.

    Examples
    --------
    >>> import numpy as np, bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(1 + 2, (16,), 1), bn.nn.Gaussian(scale=0.1))
    >>> bandit = Bandit(model, actions=2, method=bn.infer.SVI(steps=300), seed=0)
    >>> contexts = np.linspace(-1, 1, 100)[:, None]
    >>> chosen = bandit.choose(contexts)
    >>> bandit.update(contexts, chosen, rewards=chosen * contexts[:, 0])
    >>> bandit.choose([[-0.9], [0.9]])
    array([0, 1])
    """

    def __init__(
        self,
        model: Callable,
        actions: int,
        *,
        method: Method | str,
        policy: Literal["thompson", "greedy"] = "thompson",
        epsilon: float = 0.0,
        refit_every: int = 20,
        init: Posterior | Literal["trained"] | None = None,
        seed: int | None = None,
        engine: Literal["auto", "compiled", "eager"] = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        check_choice(policy, "policy", ("thompson", "greedy"))
        if not isinstance(epsilon, int | float | np.floating) or not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
        root = Seed.of(seed)
        self._actions = check_count(actions, "actions")
        self._policy = policy
        self._epsilon = float(epsilon)
        self._refit_every = check_count(refit_every, "refit_every")
        self._experience = Experience(model, method, init, root / "fit", engine, device)
        self._rng = np.random.default_rng(int(root / "choose"))
        self._table: Field | None = None  # how to read contexts, once some have been learned from

    def __repr__(self) -> str:
        return f"Bandit({self._policy}, {self._actions} actions, {self._experience.rows} rewards)"

    @property
    def posterior(self) -> Posterior:
        """The posterior of the latest fit."""
        return self._experience.fitted("Call update first.")

    def probabilities(self, contexts: Any) -> np.ndarray:
        """Return the chance that ``choose`` gives each action, ``(contexts, actions)``.

        Log these to evaluate other policies later. Equally good actions share their chance.
        """
        inputs = self._read(contexts)[0]
        shape = (count_rows(inputs), self._actions)
        if self._experience.posterior is None:
            return np.full(shape, 1 / self._actions)
        rows, actions = torch.from_numpy(np.indices(shape).reshape(2, -1))
        pred = self.posterior.predict(self._paired(take_rows(inputs, rows), actions))
        if pred.mean.size != len(pred) or np.isnan(pred.mean).any():
            raise ValueError(
                "A bandit's model must predict one number, the reward, and that must have a mean. "
                "For success or failure, use a Bernoulli likelihood."
            )
        if self._policy == "thompson":
            require_draws(pred, "Thompson sampling")
        rewards = (pred.draw_means if self._policy == "thompson" else pred.mean).reshape(-1, *shape)
        is_best = rewards == rewards.max(-1, keepdims=True)
        chances = (is_best / is_best.sum(-1, keepdims=True)).mean(0)
        return (1 - self._epsilon) * chances + self._epsilon / self._actions

    def choose(self, contexts: Any) -> np.ndarray:
        """Return an action for each row of ``contexts``, independently."""
        return self._rng.multinomial(1, self.probabilities(contexts)).argmax(1)

    def update(self, contexts: Any, actions: Any, rewards: Any) -> None:
        """Record rewards, and refit if it is time. After an error, nothing has changed.

        Rewards may come late or in any order, and the actions may be another policy's.
        """
        (inputs, table), taken = self._read(contexts), positions(actions, "actions", self._actions)
        if count_rows(inputs) != len(taken):
            raise ValueError(f"There are {count_rows(inputs)} contexts, but {len(taken)} actions.")
        paired = self._paired(inputs, torch.from_numpy(taken))
        self._experience.add(paired, rewards, self._refit_every)
        self._table = table

    def _read(self, contexts: Any) -> tuple[Inputs, Field | None]:
        if isinstance(contexts, Mapping):
            if "action" in contexts:
                raise ValueError("The key 'action' is the bandit's own. Rename that context.")
            if any(hasattr(part, "columns") for part in contexts.values()):
                raise ValueError("A dict of contexts holds arrays. Give each column its own key.")
            return Schema.of(contexts).convert(contexts, torch.float64, _CPU), None
        given = Field.of(contexts, "contexts")
        if len(given.shape) != 1:
            raise ValueError(
                "contexts must be a table (rows, features), also for a single row, or a dict of "
                f"arrays with rows first. Its rows have shape {given.shape}."
            )
        table = self._table or replace(given, kind="float")
        return table.convert(contexts, "contexts", torch.float64, _CPU), table

    def _paired(self, inputs: Inputs, actions: torch.Tensor) -> Inputs:
        if isinstance(inputs, dict):
            return inputs | {"action": actions}
        return torch.cat([inputs, torch.nn.functional.one_hot(actions, self._actions)], 1)
