"""Out-of-distribution detection: scores of how unusual a row is, and of how well they tell."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from scipy import special, stats

from bayesnets.analysis.decomposition import decompose
from bayesnets.analysis.inputs import as_predictive, for_classes, for_numbers
from bayesnets.io.arviz_bridge import is_arviz
from bayesnets.options import check_choice, check_level
from bayesnets.predictive.arrays import to_floats
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.families.base import spread_of
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.requirements import require_draws
from bayesnets.predictive.terms import counted, row_weight, weight_of


def _mutual_information(pred: Predictive) -> np.ndarray:
    parts = decompose(pred)
    if pred.is_classification:
        return parts.epistemic.to_numpy()
    return 0.5 * np.log1p((parts.epistemic / parts.aleatoric).to_numpy())


def _entropy(pred: Predictive) -> np.ndarray:
    return special.entr(for_classes(pred, "The score 'entropy'").probs).sum(-1)


def _max_probability(pred: Predictive) -> np.ndarray:
    # Summing the other classes keeps the digits that 1 - max would round away.
    return np.sort(for_classes(pred, "The score 'max_probability'").probs)[..., :-1].sum(-1)


def _epistemic_variance(pred: Predictive) -> np.ndarray:
    require_draws(pred, "The score 'epistemic_variance'")
    return map_rows(pred, lambda p: spread_of(pred.family.moments(p)[0]))


def _variance(pred: Predictive) -> np.ndarray:
    return for_numbers(pred, "The score 'variance'").std ** 2


SCORES: dict[str, Callable[[Predictive], np.ndarray]] = {
    "mutual_information": _mutual_information,
    "entropy": _entropy,
    "max_probability": _max_probability,
    "epistemic_variance": _epistemic_variance,
    "variance": _variance,
}


def ood_score(pred: Any, score: str | None = None) -> np.ndarray:
    """Give one number per row; higher is more unusual. Several outputs are summed.

    Outputs that the model masks are left out, and a row that has no others gets NaN.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        The rows to judge.
    score
        - `"mutual_information"`: what the target would tell about the weights, in nats. For
          regression it is the Gaussian value, ½ log(1 + epistemic / aleatoric).
        - `"epistemic_variance"`: the variance of the mean, or of the probabilities, over draws.
        - `"entropy"`, and `"max_probability"`, which is one minus the largest: for classes.
        - `"variance"`: that of a new observation, for regression.

        The default is the epistemic variance for regression and the mutual information for classes,
        or their entropy if there is only one draw.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([[[0.5], [0.0]], [[0.5], [1.0]]])  # ambiguous, then disputed
    >>> ood_score(pred).round(2), ood_score(pred, "entropy").round(2)
    (array([0.  , 0.69]), array([0.69, 0.69]))
    """
    pred = as_predictive(pred)
    name = checked_score(score) or usual_score(pred)
    values = SCORES[name](pred)
    counts = counted(weight_of(pred.terms, values.shape))
    values, outputs = np.where(counts, values, 0.0), tuple(range(1, values.ndim))
    if np.isnan(values).any():
        raise ValueError(
            f"The score {name!r} is undefined for some rows, as the moments of this "
            f"{pred.family.name} predictive do not exist."
        )
    return np.where(counts.any(outputs), values.sum(outputs), np.nan)


def ood_metrics(
    familiar: Any, unusual: Any, score: str | None = None, *, recall: float = 0.95
) -> dict[str, float]:
    """Measure how well a score tells unusual rows, the positives, from familiar ones.

    Parameters
    ----------
    familiar, unusual
        One model's predictives for the two kinds of row, or two arrays of scores.
    score
        As in `ood_score`.
    recall
        The share of unusual rows to catch, for `fpr`.

    Returns
    -------
    dict
        `auroc`; `aupr`, the average precision, whose chance level is the share of unusual rows; and
        `fpr`, the least share of familiar rows that is flagged when `recall` is reached.

    Examples
    --------
    >>> ood_metrics([0.1, 0.2, 0.3, 0.6], [0.5, 0.9])
    {'auroc': 0.875, 'aupr': 0.8333333333333333, 'fpr': 0.25}
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    check_level(recall, "recall")
    negative, positive = _paired_scores(familiar, unusual, score)
    ranks = stats.rankdata(np.concatenate([negative, positive]))  # scores may be infinite
    is_unusual = np.arange(len(ranks)) >= len(negative)
    caught = math.ceil(len(positive) * Fraction(str(recall)))
    return {
        "auroc": float(roc_auc_score(is_unusual, ranks)),
        "aupr": float(average_precision_score(is_unusual, ranks)),
        "fpr": float((negative >= np.sort(positive)[-caught]).mean()),
    }


def checked_score(score: str | None) -> str | None:
    """Give the name of a score, or None, and refuse anything else."""
    return check_choice(score, "score", [*SCORES, None])


def measure_of(pred: Predictive, score: str) -> dict[str, Any]:
    """Describe all that must stay the same for scores to be comparable."""
    classes = pred.classes if pred.is_classification else None
    return {"score": score, "draws": pred.draws, "classes": classes, "outputs": [*pred.shape[1:]]}


def measured(pred: Any, measure: dict[str, Any]) -> np.ndarray:
    """Score rows as earlier ones were scored, if they are predictions of the same kind."""
    pred = as_predictive(pred)
    for what, value in measure_of(pred, measure["score"]).items():
        if value != measure[what]:
            raise ValueError(
                f"Scores are comparable only for one model and one set of draws, but the earlier "
                f"rows had {what}={measure[what]}, and these have {what}={value}."
            )
    return ood_score(pred, measure["score"])


def unmasked_rows(pred: Predictive) -> np.ndarray:
    """Tell which rows have an output that counts, as far as is known without targets."""
    return counted(row_weight(weight_of(pred.terms, pred.shape)))


def as_scores(values: Any, name: str) -> np.ndarray:
    """Accept a user's own scores, one per row."""
    scores = to_floats(values, name).astype(np.float64)
    if scores.ndim == 0 or scores.size != len(scores):
        raise ValueError(
            f"{name} must hold one number per row, but has shape {scores.shape}. For class "
            "probabilities, use Predictive.from_probs."
        )
    return scores.ravel()


def usual_score(pred: Predictive) -> str:
    """Name the default score."""
    if not pred.is_classification:
        return "epistemic_variance"
    return "mutual_information" if pred.draws > 1 else "entropy"


def _paired_scores(familiar: Any, unusual: Any, score: str | None) -> tuple[np.ndarray, np.ndarray]:
    if not any(isinstance(rows, Predictive) or is_arviz(rows) for rows in (familiar, unusual)):
        if score is not None:
            raise ValueError("These are arrays of scores already: leave out score.")
        return as_scores(familiar, "familiar"), as_scores(unusual, "unusual")
    familiar, unusual = as_predictive(familiar), as_predictive(unusual)
    if not (len(familiar) and len(unusual)):
        raise ValueError("Both familiar and unusual need at least one row.")
    measure = measure_of(familiar, score or usual_score(familiar))
    negative, positive = (measured(p, measure)[unmasked_rows(p)] for p in (familiar, unusual))
    return negative, positive
