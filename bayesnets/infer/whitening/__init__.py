"""Coordinates in which a posterior looks like a standard normal.

In raw units, a model's unknowns may differ in scale a millionfold and be nearly collinear. No step
size then suits them all. Whitening is a linear change of variables, so it changes no density: a
poor one only slows a sampler. ``placing.py`` gives each chain one, from ``mode.py`` or, failing
that, from ``bulk.py``. ``matching.py`` improves them from draws.
"""

from bayesnets.infer.whitening.matching import rewhiten
from bayesnets.infer.whitening.placing import (
    FEWEST_STEPS,
    Whitening,
    suits_whitening,
    whiten,
    whiten_if_cheap,
)

__all__ = ["FEWEST_STEPS", "Whitening", "rewhiten", "suits_whitening", "whiten", "whiten_if_cheap"]
