"""Blocks on the diagonal of the precision: diagonal, dense, low-rank or Kronecker-factored.

Each sums its share of the data's curvature, in double precision, and then finds a basis in which
that and the prior's are both diagonal. Rescaling either then costs nothing, as tuning needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bayesnets.posterior.draws import Rotation

_ROWS_IN_A_PRODUCT = 512  # with fewer, the time goes to reading and writing the sum


class Subspace(NamedTuple):
    """Orthonormal ``axes``, shape ``(size, rank)``, in units of the prior's ``spread``."""

    spread: Tensor
    axes: Tensor


class Spectrum(NamedTuple):
    """A block whose precision is ``data + prior`` along the axes of its ``basis``.

    ``index`` places it in the flat vector, and has the shape of ``data`` and ``prior``. The axes
    are not of unit length: ``log_det`` is what they add to the precision's log determinant. A
    subspace holds only the first axes; along all others, the precision is the last one.
    """

    index: Tensor  # type: ignore[assignment]  # it hides tuple.index
    data: Tensor
    prior: Tensor
    basis: Rotation | Subspace | None
    log_det: float

    def solve(self, values: Tensor) -> Tensor:
        """Multiply values in the shape of ``index`` by the block's covariance."""
        precision = self.data + self.prior
        if isinstance(self.basis, Rotation):
            _, left, right = self.basis
            return left @ (left.T @ values @ right / precision) @ right.T
        if isinstance(self.basis, Subspace):
            spread, axes = self.basis
            explained = (values * spread) @ axes * (1 - 1 / precision[: axes.shape[1]])
            return spread * (values * spread - axes @ explained)
        return values / precision


class Diagonal:
    """Entries taken as independent. ``index`` has shape ``(size,)``."""

    def __init__(self, index: Tensor) -> None:
        self.index = index
        self._sum = torch.zeros_like(index, dtype=torch.float64)

    def add(self, gradients: Tensor) -> None:
        """Add the squares of gradients of shape ``(count, size)``."""
        self._sum += gradients.square().sum(0)

    def spectrum(self, precision: Tensor) -> Spectrum:
        """Join the data's curvature to the prior's, which is given for the whole vector."""
        return Spectrum(self.index, self._sum, precision[self.index].double(), None, 0.0)


class Dense:
    """Entries that are all correlated. ``index`` has shape ``(size,)``.

    Attributes
    ----------
    data, prior
        Shape ``(size, size)``. ``prior`` holds any curvature besides the diagonal precision.
    """

    def __init__(self, index: Tensor) -> None:
        self.index = index
        self.data = index.new_zeros(len(index), len(index), dtype=torch.float64)
        self.prior = torch.zeros_like(self.data)

    def add(self, gradients: Tensor) -> None:
        """Add the outer products of gradients of shape ``(count, size)``."""
        gradients = gradients.double()
        self.data.addmm_(gradients.T, gradients)

    def spectrum(self, precision: Tensor) -> Spectrum:
        """Whiten by the whole precision L Lᵀ; the two parts then share their eigenvectors."""
        prior = self.prior + precision[self.index].double().diag()
        lower, failure = torch.linalg.cholesky_ex(self.data + prior)
        if failure:
            raise ValueError(
                "The posterior is flat in some direction, so no Gaussian fits it. Give every "
                "unknown a proper prior that is not vague, and standardise x and y."
            )
        half = torch.linalg.solve_triangular(lower, prior, upper=False)
        shares, axes = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.T, upper=False))
        basis = torch.linalg.solve_triangular(lower.T, axes, upper=True)
        index, shares = self.index[None], shares.clamp(0, 1)[None]
        rotation = Rotation(index, basis.new_ones(1, 1), basis)
        return Spectrum(index, 1 - shares, shares, rotation, 2 * float(lower.diag().log().sum()))


class LowRank:
    """A dense block with fewer gradients than entries, which it keeps in place of their square."""

    def __init__(self, index: Tensor) -> None:
        self.index = index
        self._rows = [index.new_zeros(0, len(index), dtype=torch.float64)]

    def add(self, gradients: Tensor) -> None:
        """Add gradients of shape ``(count, size)``."""
        self._rows.append(gradients[gradients.any(1)])

    def spectrum(self, precision: Tensor) -> Spectrum:
        """G Gᵀ is small, and has the same nonzero eigenvalues as the curvature Gᵀ G."""
        spread = precision[self.index].double().rsqrt()
        whitened = torch.cat(self._rows).mul_(spread)
        values, vectors = torch.linalg.eigh(whitened @ whitened.T)
        kept = values > 1e-13 * values.sum() + 1e-12
        axes = whitened.T @ (vectors[:, kept] * values[kept].rsqrt())
        data = torch.nn.functional.pad(values[kept], (0, len(spread) - axes.shape[1]))
        log_det = -2 * float(spread.log().sum())
        return Spectrum(self.index, data, torch.ones_like(data), Subspace(spread, axes), log_det)


class Kronecker:
    """A layer's curvature as Σ g gᵀ ⊗ mean(a aᵀ) (Martens and Grosse, 2015).

    ``a`` is an input and ``g`` a gradient at the output. Each position of a convolution or of a
    sequence counts as a row. ``index`` has shape ``(outputs, inputs)``; a bias is the last input.
    """

    def __init__(self, index: Tensor) -> None:
        self.index, self._positions = index, 0.0
        self._waiting: list[Tensor] = []
        self._outputs, self._inputs = (
            index.new_zeros(size, size, dtype=torch.float64) for size in index.shape
        )

    def add_inputs(self, patches: Tensor, weight: Tensor) -> None:
        """Add inputs of shape ``(..., inputs)``; ``weight`` broadcasts to the leading axes."""
        missing = self.index.shape[1] - patches.shape[-1]
        patches = torch.nn.functional.pad(patches, (0, missing), value=1.0).double()
        rows = (patches * weight[..., None].sqrt()).reshape(-1, patches.shape[-1])
        self._inputs.addmm_(rows.T, rows)
        self._positions += float(weight.expand(patches.shape[:-1]).sum())

    def add_gradients(self, gradients: Tensor) -> None:
        """Add gradients of shape ``(..., outputs)``."""
        self._waiting.append(gradients.reshape(-1, len(self.index)))
        if sum(map(len, self._waiting)) >= _ROWS_IN_A_PRODUCT:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows = torch.cat(self._waiting)
            self._outputs += rows.T @ rows
        self._waiting.clear()

    def spectrum(self, precision: Tensor) -> Spectrum:
        """Whiten the inputs by the prior, which must be the same for every output."""
        self._flush()
        spread = precision[self.index[0]].double().rsqrt()
        inputs = spread[:, None] * self._inputs * spread / (self._positions or 1.0)
        (of_outputs, left), (of_inputs, right) = map(torch.linalg.eigh, (self._outputs, inputs))
        data = of_outputs.clamp(min=0).outer(of_inputs.clamp(min=0))
        rotation = Rotation(self.index, left, spread[:, None] * right)
        log_det = -2 * len(self.index) * float(spread.log().sum())
        return Spectrum(self.index, data, torch.ones_like(data), rotation, log_det)
