"""Which rows are worth labelling: BALD (Houlsby et al., 2011), BatchBALD (Kirsch et al., 2019).

BALD takes the rows whose targets tell most about the weights, I(y; w). Near copies all score
alike, so BatchBALD builds the batch one row at a time, by what each adds to those before it:
I(y; w | y₁ … yₖ). That reaches at least 1 - 1/e of the best batch's information.
"""

from typing import Any

import numpy as np
import torch

from bayesnets.analysis.decomposition import decompose
from bayesnets.analysis.inputs import as_predictive
from bayesnets.analysis.ood import ood_score, unmasked_rows
from bayesnets.limits import check_fits
from bayesnets.options import check_choice, check_count
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.requirements import require_draws
from bayesnets.predictive.terms import weight_of

_SCORES = {"bald": "mutual_information", "entropy": "entropy", "variance": "epistemic_variance"}
ACQUISITIONS = (*_SCORES, "batchbald", "random")

_OUTCOMES = 1024  # joint labellings of a batch that are followed; beyond that, they are sampled
_NUMBERS_AT_ONCE = 2**19


def acquire(
    pred: Any,
    count: int = 1,
    acquisition: str = "bald",
    *,
    seed: int | np.random.Generator | None = None,
) -> np.ndarray:
    """Give the positions of the rows most worth labelling, best first.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        For the unlabelled rows. Only outputs that the model does not mask are worth anything.
    count
        How many to choose.
    acquisition
        - `"bald"`: the mutual information between a row's target and the weights.
        - `"batchbald"`: that of the batch as a whole, which avoids near copies. For classes it
          cannot exceed log(draws), so large batches need many draws.
        - `"entropy"`: that of the target, noise included; for regression, its variance.
        - `"variance"`: that of the mean or the probabilities over draws, without the noise.
        - `"random"`: the baseline to beat.

        For regression, information is that of a Gaussian with the same means and covariances.
    seed
        Breaks ties, and samples labellings of a large batch.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> copy, other = [0.0, 0.0, 1.0, 1.0], [0.1, 0.9, 0.1, 0.9]  # one probability per draw
    >>> pred = Predictive.from_probs(np.transpose([copy, copy, other])[..., None])
    >>> 2 in acquire(pred, 2, "bald"), 2 in acquire(pred, 2, "batchbald")
    (False, True)
    """
    pred, rng = as_predictive(pred), np.random.default_rng(seed)
    check_choice(acquisition, "acquisition", ACQUISITIONS)
    # Rows are shuffled, so that ties do not favour the top of a sorted table.
    order = rng.permutation(np.flatnonzero(unmasked_rows(pred)))
    if check_count(count, "count") > len(order):
        unmasked = " that the model does not mask" * (len(order) < len(pred))
        raise ValueError(f"Cannot choose {count} of {len(order)} rows{unmasked}.")
    if acquisition == "random":
        return order[:count]
    if acquisition == "batchbald":
        require_draws(pred, "BatchBALD")
        size = 24 * max(values.size for values in pred.arrays.values())
        check_fits(size, f"BatchBALD on {len(pred):,} rows", "Pass fewer rows or fewer draws.")
        if pred.is_classification:
            return order[_batch_of_classes(pred[order], count, rng)]
        return order[_batch_of_numbers(pred[order], count)]
    by_spread = acquisition == "entropy" and not pred.is_classification
    scores = ood_score(pred, "variance" if by_spread else _SCORES[acquisition])
    return order[np.argsort(-scores[order], kind="stable")[:count]]


def _batch_of_classes(pred: Predictive, count: int, rng: np.random.Generator) -> list[int]:
    """Follow each way in which the batch might be labelled, with its chance and its posterior."""
    if len(pred.shape) > 1:
        raise ValueError("BatchBALD needs one class per row. For several outputs, use 'bald'.")
    probs, parts = pred.draw_probs, decompose(pred)
    noise, alone = parts.aleatoric.to_numpy(), parts.epistemic.to_numpy()
    chances, beliefs = np.ones(1), np.full((1, pred.draws), 1 / pred.draws)
    waiting, batch = np.argsort(-alone, kind="stable"), []
    for _ in range(count):
        best, most = -1, -np.inf
        step = max(1, _NUMBERS_AT_ONCE // (len(chances) * pred.classes))
        for rows in np.split(waiting, range(step, len(waiting), step)):
            if alone[rows[0]] < most:  # no row adds more to a batch than it tells alone
                break
            gains = chances @ _entropies(beliefs, probs[:, rows]) - noise[rows]
            if gains.max() > most:
                best, most = rows[gains.argmax()], gains.max()
        batch.append(best)
        waiting = waiting[waiting != best]
        chances, beliefs = _branch(chances, beliefs, probs[:, best], rng)
    return batch


def _entropies(beliefs: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """From `(labelling, draw)` and `(draw, row, class)`, give H[y | labelling] for each row."""
    mixed = torch.tensordot(torch.from_numpy(beliefs), torch.from_numpy(probs), 1)
    return -mixed.clamp(min=1e-300).log_().mul_(mixed).sum(-1).numpy()


def _branch(
    chances: np.ndarray, beliefs: np.ndarray, probs: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Extend each labelling by each class of one more row, whose `probs` are `(draw, class)`."""
    joint = (chances[:, None] * (beliefs @ probs)).ravel()
    kept = np.flatnonzero(joint > 1e-200)
    chances = joint[kept]
    if len(kept) > _OUTCOMES:  # a stratified sample stands in for them all
        levels = (np.arange(_OUTCOMES) + rng.random(_OUTCOMES)) / _OUTCOMES
        kept = kept[np.searchsorted(chances.cumsum()[:-1], levels * chances.sum())]
        chances = np.full(_OUTCOMES, 1 / _OUTCOMES)
    labelling, label = np.divmod(kept, probs.shape[1])
    beliefs = beliefs[labelling] * probs.T[label]
    return chances, beliefs / beliefs.sum(1, keepdims=True)


def _batch_of_numbers(pred: Predictive, count: int) -> list[int]:
    """Raise ½ log det(I + FFᵀ), where FFᵀ is the means' covariance in units of the noise."""
    means, noise = pred.draw_means, decompose(pred).aleatoric.to_numpy()
    counts = weight_of(pred.terms, pred.shape) != 0
    means, noise = np.where(counts, means, 0.0), np.where(counts, noise, 1.0)
    if not (np.isfinite(means).all() and np.isfinite(noise).all() and noise.all()):
        raise ValueError("BatchBALD for regression needs noise of a positive, finite variance.")
    factor = (means - means.mean(0)) / np.sqrt(noise * pred.draws)
    factor = np.moveaxis(factor.reshape(pred.draws, len(pred), -1), 0, -1)  # (row, output, draw)
    batch: list[int] = []
    for _ in range(count):
        gains = np.linalg.slogdet(np.eye(factor.shape[1]) + factor @ factor.mT).logabsdet
        gains[batch] = -np.inf
        batch.append(gains.argmax())
        for output in range(factor.shape[1]):  # condition on it: Potter's square-root update
            seen = factor[batch[-1], output].copy()
            variance = 1 + seen @ seen
            factor -= (factor @ seen)[..., None] * (seen / (variance + np.sqrt(variance)))
    return batch
