"""Tell whether a file belongs to a model. Equal shapes do not make equal models."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesnets.posterior.binding import Binding
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor


def fingerprint_of(function: Callable, result: FitResult) -> dict[str, Any] | None:
    """Record what one draw predicts for invented rows."""
    if result.schema is None:  # adopted draws that have never seen an input
        return None
    try:
        return _first_draw_on_invented_rows(function, result)
    except (ValueError, RuntimeError, IndexError):  # the model accepts only real rows
        return None


def check_fingerprint(function: Callable, result: FitResult, saved: dict[str, Any]) -> None:
    """Refuse a model that does not repeat the saved predictions."""
    try:
        found = _first_draw_on_invented_rows(function, result)
    except ValueError as error:
        raise ValueError(f"The file is from another model. {error}") from error
    if found["family"] != saved["family"]:
        raise ValueError(
            f"The file is from another model: its likelihood is {saved['family']}, and this "
            f"model's is {found['family']}."
        )
    for name, value in saved["parameters"].items():
        then, now = value.numpy(), found["parameters"][name]
        slack = 2e-3 * np.abs(then[np.isfinite(then)]).max(initial=1e-3)
        if then.shape != now.shape or not np.allclose(now, then, 0, slack, equal_nan=True):
            raise ValueError(
                f"The file is from another model: with the same weights, this one gives another "
                f"{name!r}. Check the activations and the likelihood's settings."
            )


def _first_draw_on_invented_rows(function: Callable, result: FitResult) -> dict[str, Any]:
    assert result.schema is not None
    x = result.schema.invented_rows()
    model = Binding(function, result, None).model_for(x)  # afresh, as a loader will have to
    family, outputs = Predictor(model, result)([0], model.convert(x))
    return {"family": family.name, "parameters": outputs["parameters"]}
