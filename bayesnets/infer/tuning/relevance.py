"""Which columns of a table matter to its classes: automatic relevance determination.

Under one prior for all, the few columns that decide much are held back as hard as the many that are
noise. So a simple model of the labels gives each column a variance of its own, around a common one:
column j's slopes are Normal with variance v[j], whose prior is a scaled inverse chi-squared.

Least squares is the steadier model. But it cannot tell a column that splits the classes exactly
from those that only go along with it, so logistic regression takes over where it is steep.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torch.nn.functional import pad

# Degrees of freedom of the variances' prior: how many slopes the common one counts for.
_POOLING, _LOGISTIC_POOLING = 2.0, 1.0
# To the end, the common variance of a table with one useful column would reach zero.
_ROUNDS, _LOGISTIC_ROUNDS = 20, 30
_EXPLAINED, _LEAST_NOISE = 0.3, 0.01  # as shares of the labels' variance; the first is a start
_STEEP = 100.0  # the sum of the logistic variances at which the two models have an equal say
_MOST_SLOPES = 500  # of a logistic model, whose every round inverts a matrix for each class
_VAGUE = 1e3  # an intercept's variance


def relevances(columns: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """Return the variance of each column's slopes, over their mean.

    Parameters
    ----------
    columns
        Shape ``(rows, columns)``.
    labels, counts
        The share of each class in each row, and how much that counts: ``(rows, classes)``.
    """
    weights = counts.amax(1)
    x = columns - weights @ columns / weights.sum()
    x = x / (weights @ x.square() / weights.sum()).sqrt().clamp(min=1e-30)
    shares = (counts * labels).sum(0) / counts.sum(0).clamp(min=1e-30)
    linear = by_least_squares(x, (counts > 0) * (labels - shares), weights)
    if x.shape[1] * labels.shape[1] > _MOST_SLOPES:
        return linear / linear.mean()
    both = _STEEP * linear / linear.sum() + by_logistic_regression(x, labels.T, counts.T)
    return both / both.mean()


def by_least_squares(x: Tensor, residuals: Tensor, weights: Tensor) -> Tensor:
    """Return the variances for whitened residuals on standardised x. Each round is one of EM."""
    rows, root = weights.sum(), weights.sqrt()[:, None]
    directions, sizes, _ = torch.linalg.svd(root * residuals, full_matrices=False)
    x, y = root * x, directions[:, sizes > 1e-4 * sizes[0] + 1e-6] * rows.sqrt()
    variances, noise = torch.full_like(x[0], _EXPLAINED / x.shape[1]), 1 - _EXPLAINED
    if not (targets := y.shape[1]):
        return variances

    gram, pulls = x.T @ x, x.T @ y
    for _ in range(_ROUNDS):
        covariance = torch.linalg.inv(gram / noise + (1 / variances).diag())
        slopes = covariance @ pulls / noise
        misfit = (y - x @ slopes).square().sum() / targets + (gram * covariance).sum()
        noise = max(float(misfit / rows), _LEAST_NOISE)
        squares = slopes.square().sum(1) + targets * covariance.diagonal()
        variances = (_POOLING * _common(variances) + squares) / (_POOLING + targets)
    return variances


def by_logistic_regression(x: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """Return the variances for each class against the rest, from ``(classes, rows)`` labels.

    Each round is a damped Newton step, and then MacKay's (1992) update of the variances.
    """
    variances, x = torch.full_like(x[0], 1 / x.shape[1]), pad(x, (0, 1), value=1.0)
    intercepts = (((counts * labels).sum(1) + 0.5) / (counts.sum(1) + 1)).logit()
    slopes = pad(intercepts[:, None], (len(variances), 0))
    lengths = x.new_tensor([1, 0.5, 0.2, 0.05])[:, None, None]
    for _ in range(_LOGISTIC_ROUNDS):
        precisions, probs = 1 / pad(variances, (0, 1), value=_VAGUE), (slopes @ x.T).sigmoid()
        curvature = (x.T * (counts * probs * (1 - probs))[:, None]) @ x + precisions.diag()
        covariance = torch.linalg.inv(curvature)
        pulls = (counts * (labels - probs)) @ x - precisions * slopes
        tried = slopes + lengths * (covariance @ pulls[..., None])[..., 0]
        misfits = log_loss(tried @ x.T, labels.expand(len(tried), -1, -1), counts, reduction="none")
        best = (misfits.sum(-1) + tried.square() @ precisions / 2).argmin(0)
        slopes = tried.take_along_dim(best[None, :, None], 0)[0]
        determined = (1 - precisions * covariance.diagonal(dim1=1, dim2=2)).sum(0)[:-1]
        squares = _LOGISTIC_POOLING * _common(variances) + slopes.square().sum(0)[:-1]
        variances = squares / (_LOGISTIC_POOLING + determined)
    return variances


def _common(variances: Tensor) -> Tensor:
    return 1 / (1 / variances).mean()
