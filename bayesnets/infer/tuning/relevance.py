"""Which columns of a table matter to its classes: automatic relevance determination.

Under one prior for all, the few columns that decide much are held back as hard as the many that are
noise. So a linear model of the labels gives each column a variance of its own, around a common one.
"""

import torch
from torch import Tensor

_POOLING = (
    2.0  # degrees of freedom of the variances' prior: how many slopes the common one counts for
)
_ROUNDS = 20  # to the end, the common variance of a table with one useful column would reach zero
_EXPLAINED, _LEAST_NOISE = 0.3, 0.01  # as shares of the labels' variance; the first is a start


def relevances(columns: Tensor, residuals: Tensor, weights: Tensor) -> Tensor:
    """Return the variance of each column's slopes, over their mean.

    The residuals, whitened, are regressed on the standardised columns. Column j's slopes are Normal
    with variance v[j], whose prior is a scaled inverse chi-squared. Each round is one of EM.

    Parameters
    ----------
    columns, residuals, weights
        Shapes ``(rows, columns)``, ``(rows, classes)`` and ``(rows,)``.
    """
    rows, root = weights.sum(), weights.sqrt()[:, None]

    def centred(values: Tensor) -> Tensor:
        return values - weights @ values / rows

    sds = (weights @ centred(columns).square() / rows).sqrt()
    x = root * centred(columns) / sds.clamp(min=1e-30)
    directions, sizes, _ = torch.linalg.svd(root * centred(residuals), full_matrices=False)
    y = directions[:, sizes > 1e-4 * sizes[0] + 1e-6] * rows.sqrt()
    if not (targets := y.shape[1]):
        return torch.ones_like(sds)

    gram, pulls = x.T @ x, x.T @ y
    variances, noise = torch.full_like(sds, _EXPLAINED / len(sds)), 1 - _EXPLAINED
    for _ in range(_ROUNDS):
        covariance = torch.linalg.inv(gram / noise + (1 / variances).diag())
        slopes = covariance @ pulls / noise
        misfit = (y - x @ slopes).square().sum() / targets + (gram * covariance).sum()
        noise = max(float(misfit / rows), _LEAST_NOISE)
        squares = slopes.square().sum(1) + targets * covariance.diagonal()
        common = 1 / (1 / variances).mean()
        variances = (_POOLING * common + squares) / (_POOLING + targets)
    return variances / variances.mean()
