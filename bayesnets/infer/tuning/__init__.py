"""Settle what the user left open: the default prior's strength, and the noise.

``scope.py`` says which fits are tuned; for a larger table, a ``trial.py`` decides, and a
``sample.py`` of it shapes the prior. A ``loader.py`` may first become a table, whose ``weights.py``
are brought to about 1.

``scores.py`` says how rows count, with ``shaped.py`` for a noise of any shape, ``counts.py`` for a
dispersion, and ``balance.py`` for several targets. ``rehearsal.py`` cross-validates a method's own
training along a ``path.py``, and ``Tuning`` then trains for good, with any ``head.py`` for the
noise at its level. The folds also tell a Gaussian's ``width.py``.

For classes, ``prior.py`` first centres the prior on an ``anchor.py``, gives its ``slopes.py`` a
width by each column's ``relevance.py``, and settles a sampler's. For counts, it centres only the
output. For a regression that is nearly a ``plane.py``, it narrows the first ``layers.py``, and for
one that varies along a few ``columns.py``, it widens theirs. Weights that have no prior get a
``decay.py``, and are a sampler's ``points.py``. ``norms.py`` keeps a normalisation from undoing the
prior.

Where ``"auto"`` samples, it needs no folds, and learns the prior's ``scales.py`` with the weights.
"""

from bayesnets.infer.tuning.final import Tuning
from bayesnets.infer.tuning.points import mode_to_hold
from bayesnets.infer.tuning.scope import is_tunable

__all__ = ["Tuning", "is_tunable", "mode_to_hold"]
