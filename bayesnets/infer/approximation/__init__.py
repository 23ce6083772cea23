"""How far a Gaussian or a guide is from the posterior of a model that is no network.

``checks.py`` picks the test that a fit can afford: ``importance.py`` for a small model, and
``newton.py`` for one with more latents or rows.
"""

from bayesnets.infer.approximation.checks import check_approximation, check_guide, check_members
from bayesnets.infer.approximation.importance import PARETO_K
from bayesnets.infer.approximation.newton import MISS

__all__ = ["MISS", "PARETO_K", "check_approximation", "check_guide", "check_members"]
