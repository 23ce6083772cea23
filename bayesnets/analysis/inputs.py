"""Turn what users pass to the analysis functions into a `Predictive`, or say why not."""

from collections.abc import Mapping
from typing import Any

from bayesnets.io.arviz_bridge import is_arviz
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.requirements import require_regression


def as_predictive(pred: Any) -> Predictive:
    """Accept a `Predictive` or an ArviZ object, whose new rows go before its training rows."""
    if isinstance(pred, Predictive):
        return pred
    if is_arviz(pred):
        return Predictive.from_arviz(pred)
    raise TypeError(
        f"Expected a Predictive or an ArviZ object; got {type(pred).__name__}. Use "
        "posterior.predict(x), or wrap arrays with Predictive.from_probs, from_logits, "
        "from_gaussian or from_samples."
    )


def by_name(preds: Any) -> dict[Any, Predictive]:
    """Accept one predictive, a list of them, or a mapping from their names."""
    if isinstance(preds, list | tuple):
        preds = dict(enumerate(preds))
    elif is_arviz(preds) or not isinstance(preds, Mapping):  # ArviZ objects are mappings too
        preds = {"model": preds}
    if not preds:
        raise ValueError("There are no predictives to compare.")
    return {name: as_predictive(pred) for name, pred in preds.items()}


def held_out(pred: Any) -> Predictive:
    """Accept what `as_predictive` does, unless the model was fitted on its rows."""
    pred = as_predictive(pred)
    if pred.training:
        raise ValueError(
            "These are the model's training rows, on which it looks better than it is, so "
            "calibrating on them guarantees nothing. Use posterior.predict on held-out rows."
        )
    return pred


def for_classes(pred: Any, tool: str) -> Predictive:
    """Accept a classification predictive on behalf of `tool`."""
    pred = as_predictive(pred)
    if not pred.is_classification:
        raise ValueError(
            f"{tool} needs a classification predictive, but this one is for regression "
            f"({pred.family.name})."
        )
    return pred


def for_numbers(pred: Any, tool: str) -> Predictive:
    """Accept a regression predictive on behalf of `tool`."""
    pred = as_predictive(pred)
    require_regression(pred, tool)
    return pred
