"""Check what a user gives an estimator beside the table: options, network, likelihood, weights."""

import copy
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array
from torch import nn

from bayesnets.estimators.models import TiedValues
from bayesnets.options import check_positive


def check_options(method: Any, effort: Any, conformal: Any, network: Any, likelihood: Any) -> None:
    """Refuse options that make no sense, whatever the table."""
    check_positive(effort, "effort")
    if effort != 1 and method != "auto":
        raise ValueError("effort scales method='auto'. Give another method its own steps.")
    is_share = isinstance(conformal, Real) and 0 < float(conformal) < 1
    if not (is_share or isinstance(conformal, bool | np.bool_)):
        raise ValueError(
            f"conformal must be True, False or the share of rows to hold out, not {conformal!r}."
        )
    if is_share and conformal > 0.5:
        raise ValueError(
            f"conformal={conformal} would hold out most rows. It is not the level, which "
            "is chosen at prediction. Pass True, or a share of at most 0.5."
        )
    is_widths = isinstance(network, list | tuple) and all(
        isinstance(width, Integral) and int(width) > 0 for width in network
    )
    if not (network is None or is_widths or callable(network)):
        raise ValueError(
            "network must be hidden widths such as (32, 32), a torch module, or a function "
            f"from the numbers of inputs and outputs to a module, not {network!r}."
        )
    if isinstance(likelihood, type) or not callable(likelihood or print):
        raise TypeError(f"likelihood must be like bn.nn.Gaussian(), not {likelihood!r}.")


@torch.no_grad()
def check_network(network: nn.Module, features: list[str], outputs: int) -> None:
    """Refuse a network that does not fit between the features and the likelihood."""
    shown = features if len(features) <= 20 else [*features[:20], "..."]
    needs = (
        f"The network must map {len(features)} encoded features, {shown}, to {outputs} output(s). "
        "To have it built at the right size, pass a function of (inputs, outputs) as network."
    )
    like = next(network.parameters(), torch.zeros(()))
    try:
        found = copy.deepcopy(network).eval()(like.new_zeros(2, len(features)))
    except RuntimeError as error:
        raise ValueError(f"{needs} It failed with: {error}") from error
    if isinstance(found, torch.Tensor) and found.numel() != 2 * outputs:
        raise ValueError(f"{needs} It gives {found.numel() // 2}.")


def count_outputs(likelihood: Callable, targets: int) -> int:
    """Return how many network outputs a likelihood turns into this many targets."""
    if isinstance(likelihood, TiedValues):
        return 2 + len(likelihood.values)
    for outputs in range(targets, 5 * targets, targets):
        try:
            distribution = likelihood(torch.zeros(3, outputs))
        except (ValueError, IndexError, RuntimeError):
            continue
        if (distribution.batch_shape + distribution.event_shape).numel() == 3 * targets:
            return outputs
    raise ValueError(
        f"The likelihood {likelihood!r} must turn an output of shape (rows, k), with k one to four "
        f"for each target, into a distribution over {targets} target(s) a row."
    )


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """Return one weight for each row."""
    if sample_weight is None:
        return np.ones(rows)
    weight = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weight.shape != (rows,) or weight.min() < 0 or not weight.any():
        raise ValueError(
            f"sample_weight needs shape {(rows,)}, no negative values, and a weight above zero. "
            f"It has shape {weight.shape}, from {weight.min()} to {weight.max()}."
        )
    return weight
