"""What a simple model makes of a table: kernel ridge regression, scored by leaving each row out."""

import math

import torch
from torch import Tensor
from torch.distributions import StudentT

# Of the kernel, in typical distances between rows. The last is all but a linear model.
_WIDTHS = (0.15, 0.4, 1.0, 2.5, 15.0)
_WIDTHS_OF_FEW, _LAGS = (0.25, 0.7), 5
_CLEARLY = 0.85  # of a squared error; columns picked on these rows gain a little by chance
_BENT = 0.2  # share of the variance that a curve in one column explains, and a line does not
_RIDGES = 10.0 ** torch.arange(-9, 2.1, 0.5, dtype=torch.float64, device="cpu")


def left_out_errors(x: Tensor, y: Tensor) -> Tensor:
    """Return each target's error when it is predicted from the other rows, ``(rows, targets)``.

    ``x`` has shape ``(rows, columns)``. Both are float64.
    """
    x, y = _standardised(x), y - y.mean(0)
    errors = _on_all_columns(x, y)
    few = _on_few_columns(x, y, errors)
    return errors if few is None else few


def shares_of_wiggles(x: Tensor, y: Tensor) -> Tensor:
    """Return what each column explains, if a few clearly do better than all; otherwise zeros."""
    x, y = _standardised(x), y - y.mean(0)
    shares = _explained_by_each(x, y)
    by_lines = (x.T @ y).square().sum(1) / len(x) / y.square().sum()
    if x.shape[1] < 2 or not (shares - by_lines > _BENT).any():  # which saves most tables the time
        return torch.zeros_like(shares)
    return shares * (_on_few_columns(x, y, _on_all_columns(x, y)) is not None)


def gain_from_tails(errors: Tensor) -> Tensor:
    """Return the nats a row by which Student's t of 3 degrees beats a normal, for each target.

    Each is centred on zero, and has the scale that suits ``errors`` best.
    """
    errors = errors / errors.square().mean(0).sqrt()
    scales = torch.linspace(-6, 0, 40).to(errors).exp().view(-1, 1, 1)
    heavy = StudentT(3.0, 0.0, scales).log_prob(errors).mean(1).amax(0)
    return heavy + math.log(2 * math.pi * math.e) / 2


def _standardised(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0).clamp(min=1e-12)


def _on_few_columns(x: Tensor, y: Tensor, others: Tensor) -> Tensor | None:
    """Return errors that clearly beat the ``others``, as a wiggle is lost among idle columns."""
    shares, least = _explained_by_each(x, y), _CLEARLY * others.square().sum()
    if x.shape[1] < 2 or not shares.any() or (1 - shares.max()) * y.square().sum() >= least:
        return None
    x = x * (shares / shares.sum()).sqrt()
    errors = min((_ridge(x / width, y)[0] for width in _WIDTHS_OF_FEW), key=torch.norm)
    return errors if errors.square().sum() < least else None


def _explained_by_each(x: Tensor, y: Tensor) -> Tensor:
    """Return the correlation of targets that are neighbours in a column, or 0 if it may be chance.

    That estimates the share of their variance which a smooth function of the column explains.
    """
    ordered = y[x.argsort(dim=0, stable=True)]
    products = [(ordered[lag:] * ordered[:-lag]).sum((0, 2)) for lag in range(1, _LAGS + 1)]
    shares = torch.stack(products).mean(0) / y.square().sum()
    return shares.where(shares > 3 / math.sqrt(_LAGS * len(y)), 0)


def _on_all_columns(x: Tensor, y: Tensor) -> Tensor:
    x = x / math.sqrt(x.shape[1])
    fits = {width: _ridge(x / width, y) for width in _WIDTHS}
    width = min(fits, key=lambda width: fits[width][0].square().sum())
    errors, kernel, weights = fits[width]
    if x.shape[1] > 1:  # try again, with each column weighed by its slope in that fit
        pulls = (kernel * weights.T[:8, None]).transpose(1, 2)
        slopes = pulls.transpose(1, 2) @ x - pulls.sum(1)[..., None] * x
        relevance = slopes.square().mean((0, 1)).clamp(min=1e-30)
        x = x * (relevance / relevance.mean()).sqrt()
        others = [_ridge(x / (factor * width), y)[0] for factor in (0.6, 1.5)]
        errors = min([errors, *others], key=lambda errors: errors.square().sum())
    return errors


def _ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the errors at the best ridge, the kernel matrix, and the rows' weights."""
    kernel = (-torch.cdist(x, x).square() / 2).exp()
    eigenvalues, vectors = torch.linalg.eigh(kernel)
    inverses = 1 / (eigenvalues.clamp(min=0) + _RIDGES[:, None])
    weights = vectors @ (inverses[..., None] * (vectors.T @ y))
    errors = weights / (inverses @ vectors.square().T)[..., None]
    best = errors.square().sum((1, 2)).argmin()
    return errors[best], kernel, weights[best]
