"""Pool-based active learning, as a loop of asking and telling."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from bayesnets.analysis.ood import unmasked_rows
from bayesnets.decisions.acquisition import ACQUISITIONS, acquire
from bayesnets.decisions.experience import Experience, positions
from bayesnets.infer.method import Method
from bayesnets.model.inputs import Schema, count_rows
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.posterior import Posterior
from bayesnets.predictive.arrays import select_rows
from bayesnets.runtime.seeds import Seed


class ActiveLearner:
    """Offer the rows most worth labelling, and learn from the answers. No row is offered twice.

    Parameters
    ----------
    model, method, engine, device
        As in ``fit``. Every refit continues from the last, so it needs few steps.
    pool
        The inputs, in any form that ``fit`` takes. Rows are known by their position in it. Include
        any that have labels already, and ``tell`` those first.
    acquisition
        As in ``acquire``. Until there is a posterior, rows are offered at random.
    candidates
        Judge only this many rows in each ``ask``, drawn afresh, to bound time and memory.
    init
        Where the first fit starts, as in ``fit``. A posterior also guides choices until then; it is
        a start and not a prior, so pass in again any labels that it learned from.
    seed
        Repeats the run.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> model = bn.BNN(bn.nn.MLP(1, (16,), 1), bn.nn.Bernoulli())
    >>> learner = ActiveLearner(model, x, method=bn.infer.SVI(steps=100), seed=0)
    >>> for _ in range(2):
    ...     rows = learner.ask(5)
    ...     learner.tell(rows, x[rows, 0] > 0)
    >>> len(learner.labelled), len(learner.remaining), learner.posterior.method
    (10, 90, 'svi')
    """

    def __init__(
        self,
        model: Callable,
        pool: Any,
        *,
        method: Method | str,
        acquisition: str = "bald",
        candidates: int | None = None,
        init: Posterior | Literal["trained"] | None = None,
        seed: int | None = None,
        engine: Literal["auto", "compiled", "eager"] = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        root = Seed.of(seed)
        size = count_rows(Schema.of(pool).convert(pool, torch.float32, torch.device("cpu")))
        self._pool, self._acquisition = pool, check_choice(acquisition, "acquisition", ACQUISITIONS)
        self._candidates = size if candidates is None else check_count(candidates, "candidates")
        self._experience = Experience(model, method, init, root / "fit", engine, device)
        self._rng = np.random.default_rng(int(root / "ask"))
        self._is_open, self._labelled = np.ones(size, bool), np.zeros(0, np.int64)

    def __repr__(self) -> str:
        counts = f"{len(self.labelled)} labelled, {len(self.remaining)} remaining"
        return f"ActiveLearner({self._acquisition}, {counts})"

    @property
    def posterior(self) -> Posterior:
        """The posterior given all labels so far."""
        return self._experience.fitted("Call tell first.")

    @property
    def labelled(self) -> np.ndarray:
        """The rows that have been told, in that order."""
        return self._labelled.copy()

    @property
    def remaining(self) -> np.ndarray:
        """The rows that have been neither offered nor told."""
        return np.flatnonzero(self._is_open)

    def ask(self, count: int = 1) -> np.ndarray:
        """Return the positions of ``count`` rows to label; fewer if the pool runs out."""
        rows = self._rng.permutation(self.remaining)
        count = min(check_count(count, "count"), len(rows))
        if count and self._acquisition != "random" and self._experience.posterior is not None:
            rows = rows[: max(count, self._candidates)]
            pred = self.posterior.predict(select_rows(self._pool, rows))
            count = min(count, int(unmasked_rows(pred).sum()))
            rows = rows[acquire(pred, count, self._acquisition, seed=self._rng)]
        self._is_open[rows[:count]] = False
        return rows[:count]

    def tell(self, rows: Any, y: Any) -> None:
        """Record the targets of these rows, and refit. After an error, nothing has changed.

        The rows need not have been offered, and offered rows need never be told.
        """
        rows = positions(rows, "rows", len(self._is_open))
        labelled = np.append(self._labelled, rows)
        if (told := np.bincount(labelled)).max() > 1:
            raise ValueError(f"Row {told.argmax()} is told twice. Each row takes one target.")
        self._experience.add(select_rows(self._pool, rows), y)
        self._labelled, self._is_open[rows] = labelled, False
