"""Matrix products, factorisations and solves. A factorisation that fails gives NaN."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_solve

from bayesnets.compiler.lowering.registry import Out, broadcast, operand, require, rule


@rule("mm mv dot bmm")
def _product(out: Out, a: Array, b: Array) -> Array:
    batch = tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (len(batch),)), (batch, batch)))


@rule("addmm addmv baddbmm")
def _add_product(
    out: Out, bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1
) -> Array:
    product = _product(out, a, b)
    product = product if alpha == 1 else alpha * product
    if beta == 0:  # torch then ignores the bias, NaN and all
        return product
    return lax.add(product, operand(bias if beta == 1 else beta * bias, out))


@rule("linalg_cholesky_ex")
def _cholesky(
    out: Out, a: Array, *, upper: bool = False, check_errors: bool = False
) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(a.mT if upper else a, symmetrize_input=False)
    return factor.mT if upper else factor, jnp.isnan(factor).any((-2, -1))


@rule("linalg_solve_triangular")
def _solve_triangular(
    out: Out, a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = broadcast(a, out.shape[:-2] + a.shape[-2:]), broadcast(b, out.shape)
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@rule("cholesky_solve")
def _cholesky_solve(out: Out, b: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.mT if upper else factor
    halfway = _solve_triangular(out, lower, b, upper=False)
    return _solve_triangular(out, lower.mT, halfway, upper=True)


@rule("linalg_inv_ex")
def _inverse(out: Out, a: Array, *, check_errors: bool = False) -> tuple[Array, Any]:
    inverse = jnp.linalg.inv(a)
    return inverse, ~jnp.isfinite(inverse).all((-2, -1))


@rule("cholesky_inverse")
def _cholesky_inverse(out: Out, factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(out, jnp.eye(out.shape[-1], dtype=out.dtype), factor, upper)


# The determinant has no rule: torch factorises the matrix or its transpose, by its layout in
# memory, and the backward pass must know which.


@rule("_linalg_solve_ex")
def _solve(
    out: Out, a: Array, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array, ...]:
    factors, pivots, _ = lax.linalg.lu(a)
    pivots += 1  # torch counts from one
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    solution = _lu_solve(out, factors, pivots, b[..., None] if is_vector else b, left=left)
    return solution, factors, pivots, (jnp.diagonal(factors, 0, -2, -1) == 0).any(-1)


@rule("linalg_lu_solve")
def _lu_solve(
    out: Out, factors: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _lu_solve(out, factors, pivots, b.mT, adjoint=not adjoint).mT
    solve = jnp.vectorize(
        lambda lu, order, rhs: lu_solve((lu, order), rhs, trans=int(adjoint)),
        signature="(n,n),(n),(n,k)->(n,k)",
    )
    return solve(factors, pivots - 1, b)


@rule("_cdist_forward")
def _distances(out: Out, a: Array, b: Array, p: Any, compute_mode: Any) -> Array:
    return jnp.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


@rule("_cdist_backward")
def _distances_backward(
    out: Out, grad: Array, a: Array, b: Array, p: float, distances: Array
) -> Array:
    require(p in (1, 2), f"the gradient of cdist with p={p}")
    gaps = a[..., :, None, :] - b[..., None, :, :]
    slopes = jnp.sign(gaps) if p == 1 else jnp.where(gaps == 0, 0, gaps / distances[..., None])
    return (grad[..., None] * slopes).sum(-2)
