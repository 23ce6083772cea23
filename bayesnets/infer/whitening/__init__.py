"""Coordinates in which a posterior looks like a standard normal.

In raw units, a model's unknowns may differ in scale a millionfold and be nearly collinear. No step
size then suits them all. Whitening is a linear change of variables, so it changes no density: a
poor one only slows a sampler. ``scope.py`` says which fits get one. ``placing.py`` gives each
chain its own, from a ``survey.py`` of what ``mode.py`` finds or, failing that, from ``bulk.py``.
``many_rows.py`` spares a large table that search, and ``matching.py`` improves them from draws.
"""

from bayesnets.infer.whitening.matching import rewhiten
from bayesnets.infer.whitening.placing import Whitening
from bayesnets.infer.whitening.scope import (
    FEWEST_STEPS,
    OTHER_MODES,
    place,
    suits_whitening,
    whiten_if_cheap,
)

__all__ = [
    "FEWEST_STEPS",
    "OTHER_MODES",
    "Whitening",
    "place",
    "rewhiten",
    "suits_whitening",
    "whiten_if_cheap",
]
