"""Temperature scaling (Guo et al., 2017), fitted to the mixture over draws."""

import numpy as np

from bayesnets.analysis.calibration.base import Calibrator, State, best_factor
from bayesnets.errors import warn
from bayesnets.predictive.arrays import compact
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.targets import Targets
from bayesnets.predictive.terms import row_weight


class TemperatureScaling(Calibrator):
    """Divide every draw's logits by one temperature, which minimises the mixture's log loss.

    The draws are kept, so `decompose` and joint predictions still work. A probability of exactly
    zero stays zero.

    If every calibration row is classified correctly, the loss would fall for ever as the
    temperature goes to zero. Sharpening then stops at a confidence of (n + 1) / (n + 2), which is
    what n successes can vouch for.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.9] * 4)
    >>> scaling = TemperatureScaling().fit(pred, [1, 1, 1, 0])
    >>> round(scaling.temperature_, 3), scaling.transform(pred).probs[0].round(3)
    (2.0, array([0.25, 0.75]))
    """

    _kind = "temperature scaling"
    _for_classes = True

    @property
    def temperature_(self) -> float:
        """The fitted temperature; above 1, the model was overconfident."""
        return float(self._state["temperature"])

    def _fit(self, pred: Predictive, targets: Targets) -> State:
        # A row's scale weighs its loss. Inside the mixture it would be a power of each draw's
        # likelihood, and scaling all rows alike would change the temperature.
        y, weight = targets.values, row_weight(targets.weight)
        if "weight" in targets.terms:
            within = targets.weight / weight.reshape(-1, *[1] * (y.ndim - 1))
            targets = Targets(y, {"weight": within[None]})

        def log_probs(temperature: float) -> np.ndarray:
            def of_chunk(p: State, some: Targets) -> np.ndarray:
                return some.log_prob(pred.family, {"logits": p["logits"] / temperature})

            return map_rows(pred, of_chunk, targets)

        possible = np.isfinite(log_probs(1.0))
        if not possible.all():
            message = (
                f"{(~possible).sum()} of {len(y)} rows give their true class a probability of "
                "exactly 0, which no temperature can mend. PlattScaling can."
            )
            if not possible.any():
                raise ValueError(message)
            warn(f"{message} These rows are left out.")

        def loss(temperature: float) -> float:
            return -np.average(log_probs(temperature)[possible], weights=weight[possible])

        rough = _size_of_logits(pred)
        if ((pred.probs.argmax(-1) != y) & (targets.weight != 0))[possible].any():
            return {"temperature": np.array(best_factor(loss, rough))}
        vouched = np.log1p(1 / (possible.sum() + 1))
        if loss(1) <= vouched:
            return {"temperature": np.array(1.0)}
        return {"temperature": np.array(best_factor(lambda t: (loss(t) - vouched) ** 2, rough))}

    def _transform(self, pred: Predictive, state: State) -> Predictive:
        logits = pred.arrays["logits"]
        scaled = compact(logits) / state["temperature"]
        return pred._replace(parameters={"logits": np.broadcast_to(scaled, logits.shape)})


def _size_of_logits(pred: Predictive) -> float:
    """Give the typical gap between the likeliest class and another, in the first draw."""
    gaps = pred.arrays["logits"][0].astype(np.float64)
    gaps = np.abs(gaps - gaps.max(-1, keepdims=True) if pred.family.class_axes else gaps)
    gaps = gaps[np.isfinite(gaps) & (gaps > 0)]
    return float(np.median(gaps)) if gaps.size else 1.0
