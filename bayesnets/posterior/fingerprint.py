"""Tell whether a file belongs to a model. Equal shapes do not make equal models."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from bayesnets.posterior.posterior import Posterior


def fingerprint_of(posterior: "Posterior") -> dict[str, Any] | None:
    """Record what one draw predicts for invented rows."""
    if posterior._schema is None:  # adopted draws that have never seen an input
        return None
    try:
        # A fresh inspection, as a loader will have to make.
        return _first_draw_on_invented_rows(replace(posterior, _inspected=None))
    except (ValueError, RuntimeError, IndexError):  # the model accepts only real rows
        return None


def check_fingerprint(posterior: "Posterior", saved: dict[str, Any]) -> None:
    """Refuse a model that does not repeat the saved predictions."""
    try:
        found = _first_draw_on_invented_rows(posterior)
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


def _first_draw_on_invented_rows(posterior: "Posterior") -> dict[str, Any]:
    assert posterior._schema is not None
    x = posterior._schema.invented_rows()
    model = posterior._inspect(x)
    family, outputs = posterior._evaluate(model, model.convert(x), [0])
    return {"family": family.name, "parameters": outputs["parameters"]}
