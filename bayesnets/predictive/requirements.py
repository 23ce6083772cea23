"""Refuse a question that a predictive cannot answer, and say what could."""

from bayesnets.predictive.data import PredictiveData
from bayesnets.predictive.families import Samples


def require_regression(pred: PredictiveData, what: str) -> None:
    """Refuse classes."""
    if pred.is_classification:
        raise ValueError(
            f"{what} needs a regression predictive, but this one is for classification "
            f"({pred.family.name})."
        )


def require_likelihoods(pred: PredictiveData, what: str) -> None:
    """Refuse bare samples."""
    if isinstance(pred.family, Samples):
        raise ValueError(
            f"A predictive made from samples mixes noise into its draws, so it has no {what}. "
            "Build it from likelihood parameters, as in Predictive.from_gaussian."
        )


def require_draws(pred: PredictiveData, what: str) -> None:
    """Refuse a predictive that cannot tell the model's doubt from the noise."""
    require_likelihoods(pred, "separate epistemic part")
    if pred.draws == 1:
        raise ValueError(
            f"{what} needs several draws, but this predictive has only one draw, so its "
            "epistemic uncertainty is unknown, not zero. Either it is a point estimate (use a "
            "method such as 'laplace' or 'ensemble'), or a calibrator pooled its draws (use "
            "the predictive from before, or TemperatureScaling or ScaleRecalibration)."
        )
