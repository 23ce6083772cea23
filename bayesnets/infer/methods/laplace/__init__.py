"""The Laplace approximation (MacKay, 1992), with linearised prediction (Immer et al., 2021).

Around the mode θ*, the posterior is taken to be Gaussian, with the precision

    H = Σₙ Jₙᵀ Λₙ Jₙ + P.

Jₙ is the Jacobian of the likelihood's parameters for row n, Λₙ their Fisher information
(``fisher``), and P the prior's curvature (``prior``). ``anatomy`` finds the layers through
``taps``, and ``plan`` cuts H into ``blocks``; ``curvature`` fills them in one sweep; ``newton``
polishes the mode; ``evidence`` tunes the prior and the noise, above a ``prior_floor``; and
``method`` puts the steps in order. A model without rows takes its exact Hessian instead: ``dense``.
"""

from bayesnets.infer.methods.laplace.method import Laplace

__all__ = ["Laplace"]
