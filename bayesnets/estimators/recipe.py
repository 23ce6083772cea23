"""The defaults, which depend on nothing but a table's size and its kinds of column."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from bayesnets.estimators.embedding import EmbeddingNet, describe_columns
from bayesnets.estimators.features import Features
from bayesnets.estimators.models import RelevanceNet
from bayesnets.infer import MCLMC, Method
from bayesnets.infer.methods.folded import FoldedEnsemble
from bayesnets.nn import MLP

_SAMPLERS = ("mclmc", "nuts", "hmc")
_ALWAYS_SAMPLED, _MOST_ROWS_TO_SAMPLE, _MOST_NUMBERS_TO_SAMPLE = 3000, 20_000, 200_000
_FEW_FEATURES = 30
_DRAWS = 50  # for each chain


def default_method(rows: int, features: int, effort: float, is_mixed: bool = False) -> Method:
    """Sample while a pass over all rows is cheap, and train an ensemble on minibatches beyond.

    A table with categories, which ``is_mixed``, is seldom smooth enough to repay a sampler's time.
    """
    is_cheap = rows <= _MOST_ROWS_TO_SAMPLE and rows * features <= _MOST_NUMBERS_TO_SAMPLE
    if rows > _ALWAYS_SAMPLED and (is_mixed or not is_cheap):
        size = rows / 10_000
        steps, batch_size = math.ceil(effort * 4500 * size**0.25), 32 * max(round(4 * size**0.3), 4)
        return FoldedEnsemble(steps=steps, batch_size=batch_size, lr=0.02)
    # A costlier gradient gets fewer steps, so that time grows more slowly than the table.
    width = _sampled_width(rows)
    cost = rows * width * (features + 2 * width + 5)
    steps = 45 * (cost / 6e5) ** -0.4
    # The integrator's error heats the chains, which widens intervals where there is little noise.
    # It falls as the sixth power of the step size, so a cheap table takes more and smaller steps.
    refinement = min(max(steps / 25, 1), 1.4)
    thin = math.ceil(effort * min(refinement * steps, 70))
    # Chains would not leave a start that has learned its rows by heart, as on many columns it can.
    training = math.ceil(max(effort * 1.5 * rows, 250)) if features <= _FEW_FEATURES else 100
    return MCLMC(
        steps=training,
        chains=4,
        warmup=max(_DRAWS * thin, 200),
        draws=_DRAWS,
        thin=thin,
        energy_variance=0.003 / refinement**6,
    )


def method_for_own_network(rows: int, features: int, effort: float) -> Method:
    """Return the default method, with steps that are small enough for any network."""
    method = default_method(rows, features, effort)
    return replace(method, lr=0.005) if isinstance(method, FoldedEnsemble) else method


def _sampled_width(rows: int) -> int:
    return 16 if rows < 2000 else 24 if rows < 4000 else 32


def default_network(
    method: Method, rows: int, features: int, outputs: int, hidden: Sequence[int] | None
) -> dict[str, Any]:
    """Describe the network that suits a method, as arguments of ``build_network``."""
    is_sampled = method.name in _SAMPLERS
    kind = "relevance" if is_sampled else "mlp"
    if hidden is None and is_sampled:
        hidden = [_sampled_width(rows)] * 3
    elif hidden is None:
        hidden = [64] * (3 if rows > _MOST_ROWS_TO_SAMPLE else 2)
    dropout = 0.05 if method.name == "dropout" else 0.0
    shape = {"inputs": features, "hidden": list(map(int, hidden)), "outputs": outputs}
    return {"kind": kind, "dropout": dropout, **shape} | ({"sharpens": True} if is_sampled else {})


def embedding_network(
    features: Features, x: np.ndarray, outputs: int, hidden: Sequence[int] | None
) -> dict[str, Any]:
    """Describe the network of the default ensemble, for these encoded rows."""
    shape = {"hidden": list(map(int, [64] * 3 if hidden is None else hidden)), "outputs": outputs}
    return {"kind": "embedding", "columns": describe_columns(features, x), **shape}


def build_network(kind: str, dropout: float = 0.0, **shape: Any) -> nn.Module:
    """Build a network. Saved files name these kinds, so what each computes can never change."""
    if kind == "mlp":
        sizes = (shape[name] for name in ("inputs", "hidden", "outputs"))
        return MLP(*sizes, activation="silu", dropout=dropout)
    return {"relevance": RelevanceNet, "embedding": EmbeddingNet}[kind](**shape)
