"""Student's distribution function for many rows at once, several times faster than SciPy's.

With x = ν / (ν + t²), the tail beyond |t| is x^((ν - 1) / 2) M(|t|) / (|t| + 3), where M is smooth
and bounded all the way to infinity. A draw usually has one ν for all rows, so one polynomial in
v = (|t| - 3) / (|t| + 3), which interpolates M at Chebyshev nodes, serves them all.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy import special

_PIVOT, _TERMS = 3.0, 32
_LEAST_DF, _MOST_DF = 1.0, 1000.0  # between these, the relative error is below 1e-10


def student_cdf(df: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Give P(T ≤ t) for arrays of shape `(draw, obs, ...)`."""
    first = df[:, :1]
    is_shared = t.ndim > 1 and t.shape == df.shape and t.shape[1] >= _TERMS and (df == first).all()
    if not (is_shared and _LEAST_DF <= first.min() <= first.max() <= _MOST_DF):
        return special.stdtr(df, t)
    nu, signed = torch.from_numpy(first.astype(np.float64)), torch.from_numpy(t).double()
    size = signed.abs().clamp_(max=1e150)
    inverse = (size + _PIVOT).reciprocal_()
    v, tail = (size - _PIVOT).mul_(inverse), torch.zeros_like(size)
    for coefficient in _polynomials(nu.numpy().tobytes()):
        torch.addcmul(coefficient.view(nu.shape), tail, v, out=tail)
    tail *= size.square_().div_(nu).log1p_().mul_((1 - nu) / 2).exp_().mul_(inverse)
    return torch.where(signed > 0, 1 - tail, tail).numpy()


@lru_cache(maxsize=4)  # a search for a quantile asks for the same draws again and again
def _polynomials(df: bytes) -> torch.Tensor:
    """Give M's coefficients for each ν, highest power first: `(terms, len(ν))`."""
    nu, nodes = np.frombuffer(df), np.polynomial.chebyshev.chebpts1(_TERMS)
    t = (_PIVOT * (1 + nodes) / (1 - nodes))[:, None]
    x, a = nu / (nu + t**2), nu / 2
    near = special.stdtr(nu, -t) / np.maximum(x, 0.5) ** (a - 0.5)
    # Far out the tail underflows, so the power is cancelled by hand (DLMF 8.17.8).
    series = special.hyp2f1(a + 0.5, 1, a + 1, np.minimum(x, 0.5))
    far = x * t / np.sqrt(nu) * series / (nu * special.beta(a, 0.5))
    values = (t + _PIVOT) * np.where(x > 0.5, near, far)
    return torch.from_numpy(np.linalg.solve(np.vander(nodes), values))
