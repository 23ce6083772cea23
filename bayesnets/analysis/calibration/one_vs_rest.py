"""Calibrators that fit one curve per class to the probabilities averaged over draws."""

from typing import cast

import numpy as np
from scipy import special

from bayesnets.analysis.calibration.base import Calibrator, State
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.families import Bernoulli, ClassFamily
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.targets import Targets

_SATURATED = 30.0  # log-odds beyond which probabilities run out of digits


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

    def _fit(self, pred: Predictive, targets: Targets) -> State:
        log_odds, y, weight = _examples(_log_odds(pred), targets)
        limit = _limit(log_odds)
        log_odds = log_odds.clip(-limit, limit)
        lines = [_logistic(log_odds[:, k], y == k, weight) for k in _fitted_classes(pred)]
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

    def _fit(self, pred: Predictive, targets: Targets) -> State:
        from sklearn.isotonic import IsotonicRegression

        log_odds = _examples(_log_odds(pred), targets)[0]
        is_saturated = np.abs(log_odds[np.isfinite(log_odds)]).max(initial=0) > _SATURATED
        scale = {"limit": np.array(_limit(log_odds))} if is_saturated else {}
        scores, y, weight = _examples(self._scores(pred, scale), targets)
        curves = [
            IsotonicRegression().fit(scores[:, k], (y == k).astype(float), weight)
            for k in _fitted_classes(pred)
        ]
        return scale | {
            "before": np.concatenate([curve.X_thresholds_ for curve in curves]),
            "after": np.concatenate([curve.y_thresholds_ for curve in curves]),
            "ends": np.cumsum([len(curve.X_thresholds_) for curve in curves]),
            "rows": np.array(y.size),
        }

    def _transform(self, pred: Predictive, state: State) -> Predictive:
        probs = self._scores(pred, state)
        before, after = (np.split(state[name], state["ends"]) for name in ("before", "after"))
        for curve, k in enumerate(_fitted_classes(pred)):
            probs[:, k] = np.interp(probs[:, k], before[curve], after[curve])
        if pred.classes == 2:
            probs[:, 0] = 1 - probs[:, 1]
        probs[~probs.any(1)] = 1
        probs /= probs.sum(1, keepdims=True)
        return _pooled(pred, np.log(state["rows"] * probs + 1 / pred.classes))

    @staticmethod
    def _scores(pred: Predictive, state: State) -> np.ndarray:
        """Give what the curves take: probabilities, or log-odds if the fit found those too big."""
        if "limit" in state:
            return _log_odds(pred).clip(-state["limit"], state["limit"])
        return pred.probs.reshape(-1, pred.classes)


def _examples(scores: np.ndarray, targets: Targets) -> tuple[np.ndarray, ...]:
    """Give the scores, classes and weights of the targets that count. Weights average 1."""
    weight = targets.weight.ravel()
    counts = weight != 0
    return scores[counts], targets.values.ravel()[counts], weight[counts] / weight[counts].mean()


def _limit(log_odds: np.ndarray) -> float:
    """Give a bound for log-odds. Exact zeros and ones count as a little beyond all others seen."""
    finite = np.isfinite(log_odds)
    largest = np.abs(log_odds[finite]).max(initial=0)
    return max(750.0, 20 * largest) if finite.all() else 1 + largest


def _fitted_classes(pred: Predictive) -> list[int]:
    return [1] if pred.classes == 2 else list(range(pred.classes))


def _log_odds(pred: Predictive) -> np.ndarray:
    """Give each class against the rest, `(obs * outputs, class)`, never leaving the log scale."""
    family = cast(ClassFamily, pred.family)
    logs = map_rows(pred, lambda p: special.logsumexp(family.log_probs(p), 0))
    logs = special.log_softmax(logs.reshape(-1, pred.classes), 1)
    # 1 - p loses its digits for the likeliest class, but the sum of the others does not.
    top = np.arange(pred.classes) == logs.argmax(1)[:, None]
    others = np.where(top, -np.inf, logs)
    return logs - np.where(top, special.logsumexp(others, 1)[:, None], np.log1p(-np.exp(others)))


def _logistic(x: np.ndarray, positive: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import minimize

    ones = weight @ positive
    target = np.where(positive, (ones + 1) / (ones + 2), 1 / (len(x) - ones + 2))
    centre, spread = x.mean(), x.std() if x.std() > 1e-9 else 1.0
    standard = (x - centre) / spread

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line[0] * standard + line[1]
        error = weight * (special.expit(logits) - target)
        value = np.mean(weight * (np.logaddexp(0, logits) - target * logits))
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
