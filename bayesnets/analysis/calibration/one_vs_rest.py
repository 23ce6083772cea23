"""Calibrators that fit one curve per class to the probabilities averaged over draws."""

import numpy as np
from scipy import special

from bayesnets.analysis.calibration.base import Calibrator, State
from bayesnets.predictive.families import Bernoulli
from bayesnets.predictive.predictive import Predictive


class PlattScaling(Calibrator):
    """Fit sigmoid(a * log-odds + b) to each class against the rest (Platt, 1999), and normalise.

    Targets are smoothed as Platt proposed, so separable data and absent classes give finite
    results. The curve acts on the average over draws, so the result has one draw and cannot be
    decomposed; `TemperatureScaling` keeps the draws.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.99] * 100)
    >>> PlattScaling().fit(pred, [0, 1] * 50).transform(pred).probs[0].round(2)
    array([0.5, 0.5])
    """

    _kind = "Platt scaling"
    _for_classes = True

    def _fit(self, pred: Predictive, y: np.ndarray) -> State:
        log_odds, codes = _log_odds(pred), _fitted_classes(pred)
        # Exact zeros and ones count as a little more extreme than anything else that was seen.
        finite = np.isfinite(log_odds)
        limit = 750.0 if finite.all() else 1 + np.abs(log_odds[finite]).max(initial=0)
        lines = [_logistic(log_odds[:, k].clip(-limit, limit), y.ravel() == k) for k in codes]
        slope, intercept = np.array(lines).T
        return {"slope": slope, "intercept": intercept, "limit": np.array(limit)}

    def _transform(self, pred: Predictive, state: State) -> Predictive:
        log_odds = _log_odds(pred)[:, _fitted_classes(pred)].clip(-state["limit"], state["limit"])
        fitted = state["slope"] * log_odds + state["intercept"]
        both = np.hstack([-fitted, fitted]) if pred.classes == 2 else fitted
        return _pooled(pred, special.log_expit(both))


class IsotonicCalibration(Calibrator):
    """Fit an increasing curve to each class against the rest (Zadrozny and Elkan, 2002).

    It assumes the least and needs the most rows: about a thousand. Outside the fitted range the
    curve is flat. No class gets a probability of zero: after normalising, 1 / (n + 1) of the mass
    is spread evenly. The result has one draw and cannot be decomposed.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.1] * 200 + [0.99] * 200)
    >>> y = [0, 0, 0, 1] * 50 + [0, 1] * 100
    >>> IsotonicCalibration().fit(pred, y).transform(pred[[0, -1]]).probs[:, 1].round(2)
    array([0.25, 0.5 ])
    """

    _kind = "isotonic calibration"
    _for_classes = True

    def _fit(self, pred: Predictive, y: np.ndarray) -> State:
        from sklearn.isotonic import IsotonicRegression

        probs = pred.probs.reshape(-1, pred.classes)
        curves = [
            IsotonicRegression().fit(probs[:, k], (y.ravel() == k).astype(float))
            for k in _fitted_classes(pred)
        ]
        return {
            "before": np.concatenate([curve.X_thresholds_ for curve in curves]),
            "after": np.concatenate([curve.y_thresholds_ for curve in curves]),
            "ends": np.cumsum([len(curve.X_thresholds_) for curve in curves]),
            "rows": np.array(y.size),
        }

    def _transform(self, pred: Predictive, state: State) -> Predictive:
        probs = pred.probs.reshape(-1, pred.classes)
        before, after = (np.split(state[name], state["ends"]) for name in ("before", "after"))
        for curve, k in enumerate(_fitted_classes(pred)):
            probs[:, k] = np.interp(probs[:, k], before[curve], after[curve])
        if pred.classes == 2:
            probs[:, 0] = 1 - probs[:, 1]
        probs[~probs.any(1)] = 1
        probs /= probs.sum(1, keepdims=True)
        return _pooled(pred, np.log(state["rows"] * probs + 1 / pred.classes))


def _fitted_classes(pred: Predictive) -> list[int]:
    return [1] if pred.classes == 2 else list(range(pred.classes))


def _log_odds(pred: Predictive) -> np.ndarray:
    probs = pred.probs.reshape(-1, pred.classes)
    # 1 - p loses its digits for a confident class, but the sum of the others does not.
    top = probs > 0.5
    rest = np.where(top, np.where(top, 0, probs).sum(1, keepdims=True), 1 - probs)
    rest[top.sum(1) > 1] = 1 - probs[top.sum(1) > 1]  # an even split, rounded up twice
    with np.errstate(divide="ignore"):
        return np.log(probs) - np.log(rest)


def _logistic(x: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import minimize

    ones = positive.sum()
    target = np.where(positive, (ones + 1) / (ones + 2), 1 / (len(x) - ones + 2))
    centre, spread = x.mean(), x.std() if x.std() > 1e-9 else 1.0
    standard = (x - centre) / spread

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line[0] * standard + line[1]
        error = special.expit(logits) - target
        value = np.mean(np.logaddexp(0, logits) - target * logits)
        return value, np.array([np.mean(error * standard), error.mean()])

    start = [0.0, special.logit(target.mean())]
    slope, intercept = minimize(loss, start, jac=True, method="BFGS", options={"gtol": 1e-9}).x
    return slope / spread, intercept - slope * centre / spread


def _pooled(pred: Predictive, logits: np.ndarray) -> Predictive:
    """Give a one-draw predictive like `pred`, from logits `(obs * outputs, class)`."""
    logits = logits.reshape(1, *pred.shape, pred.classes)
    if isinstance(pred.family, Bernoulli):
        logits = logits[..., 1] - logits[..., 0]
    return Predictive(pred.family, {"logits": logits}, labels=pred.labels, training=pred.training)
