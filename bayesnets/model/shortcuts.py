"""Shortcuts, each taken only if it agrees with the model as Pyro runs it on all the rows.

The model is run on the rows, and again on a few of them, on a shuffled half, and on more than there
are, at several points of its latent space. A shortcut that changes any term is dropped. Values can
agree by chance, so a shortcut is dropped too if the first run's provenance speaks against it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bayesnets.model.discovery import Discovery
from bayesnets.model.inputs import Batch
from bayesnets.model.replay import Replay, Statement
from bayesnets.model.sites import Site, bounds_of, is_unconstrained
from bayesnets.model.structure import Structure
from bayesnets.process import DispatchMode

Point = Mapping[str, Tensor]
Run = Callable[[Point, Batch], Replay]

_REACHES = (1, 3, 10, 100)  # of the points that lie far from the start, in unconstrained space
FAILURES = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ArithmeticError)


@dataclass(frozen=True)
class Shortcuts:
    """What may stand in for the definition.

    Attributes
    ----------
    chunks
        Whether a row's prediction is the same whichever rows are beside it.
    minibatches
        Whether the density is a prior plus a sum over rows, as minibatches and padding assume.
    pooled_sites
        The deterministic sites and the rows' factors that need all rows at once.
    fixed_priors
        The priors that are the same at every point, and so are built once.
    mixes_rows
        Whether chunks were dropped because the model ran on other rows, and gave other answers.
    """

    chunks: bool
    minibatches: bool
    pooled_sites: frozenset[str]
    fixed_priors: dict[str, Distribution]
    mixes_rows: bool = False

    @classmethod
    def allowed_by(cls, first: Discovery, structure: Structure) -> "Shortcuts":
        """Return those that the provenance of the first run leaves open."""
        provenance = first.provenance

        def sources(statement: Statement) -> set[str]:
            unmarked = statement._replace(value=statement.value.detach())
            with provenance:
                return provenance.sources(unmarked.log_prob(), *_bounds(statement))

        priors = {name: sources(statement) for name, statement in first.latents.items()}
        rowless = [sources(s) for n, s in first.factors.items() if n not in structure.row_factors]
        doubtful = {n for n in first.after_branch & priors.keys() if not first.sites[n].is_builtin}
        return cls(
            chunks=True,
            minibatches=not any(found & {"x", "y"} for found in [*priors.values(), *rowless]),
            pooled_sites=frozenset(
                name
                for name, value in first.deterministics.items()
                if name not in structure.row_sites and provenance.sources(value) & {"x", "y"}
            ),
            fixed_priors={
                name: statement.distribution
                for name, statement in first.latents.items()
                if not priors[name] and name not in doubtful and statement.weight is None
            },
        )

    @torch.no_grad()
    def checked(
        self, run: Run, structure: Structure, rows: Batch, points: Iterable[Point]
    ) -> "Shortcuts":
        """Return those that agree with the definition at these points."""
        n, found = len(rows.y), self
        order = torch.randperm(n, device=rows.y.device)
        few = order[torch.arange(2 if n == 3 else 3) % n]
        more = [order[: max(2, n // 2)], torch.arange(max(32, n + n // 8 + 1)).to(order) % n]
        for point in points:
            try:
                whole = run(point, rows)
            except FAILURES:  # the model is not defined here
                continue
            fixed = {
                name: prior
                for name, prior in found.fixed_priors.items()
                if _same_statement(whole.latents[name], Statement(prior, whole.values[name], None))
            }
            found = replace(found, fixed_priors=fixed)
            for chosen in [few, *more]:
                if found.chunks:
                    found = _against(found, run, structure, rows, point, whole, chosen)
            more = []  # further sizes are tried once
        return found


def spread_points(sites: Mapping[str, Site], branches: bool) -> Iterator[Point]:
    """Yield a point near the start, then mirrored pairs of points ever farther from it.

    The library's own sites, a network's weights among them, go far only if Python ``branches``.
    """
    sizes, near = {}, {}
    for name, site in sites.items():  # at the start, a weight of zero could hide a dependence
        size = 0.1 * float(site.start.abs().mean().clamp(max=3.0)) or 0.1
        near[name] = site.start + max(size, site.spread) * torch.randn_like(site.start)
        if branches or not (site.is_weight or site.is_builtin):
            sizes[name] = size if site.is_weight else 1.0
    yield near
    for reach in _REACHES if sizes else ():
        offsets = {}
        for name, size in sizes.items():
            noise = torch.rand_like(near[name]) - 0.5
            farthest = reach if is_unconstrained(sites[name].support) else min(reach, 10)
            offsets[name] = size * farthest * (2 * noise + noise.sign() / 2)
        for sign in (1, -1):
            yield near | {name: near[name] + sign * offset for name, offset in offsets.items()}


def agree(a: Tensor, b: Tensor, noise: Tensor | None = None) -> bool:
    """Tell whether two results differ by no more than rounding, or than some known ``noise``."""
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    tolerance = max(1e-7, 5e-4 * (a.dtype != torch.float64), 8 * _precision(a))
    slack = tolerance * float(a.nan_to_num(0, 0, 0).abs().median())
    if noise is not None:
        slack += 8 * float(noise.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=tolerance, atol=slack, equal_nan=True)


class Derandomised(DispatchMode):
    """While active, random numbers are all one half, so that a noisy model can be compared."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor)
        return result.fill_(0.5) if is_random else result


def _against(
    found: Shortcuts,
    run: Run,
    structure: Structure,
    rows: Batch,
    point: Point,
    whole: Replay,
    some: Tensor,
) -> Shortcuts:
    """Drop whatever differs between the run on all rows and one on some of them."""
    try:
        part = run(point, rows.take(some))
        ours, theirs = (_row_terms(replay, structure) for replay in (whole, part))
    except FAILURES:  # the model takes only these rows
        return replace(found, chunks=False, minibatches=False)
    differing = {
        key
        for key in ours.keys() | theirs.keys()
        if key not in ours or key not in theirs or not agree(ours[key][some], theirs[key])
    }
    if differing:  # rounding depends on the batch's size, and a model may magnify it
        rounded = _row_terms(run(_rounded(point), rows), structure)
        differing -= {
            key
            for key in differing & ours.keys() & theirs.keys() & rounded.keys()
            if agree(ours[key][some], theirs[key], noise=rounded[key] - ours[key])
        }
    kinds = {kind for kind, _ in differing}
    rowless = [_rowless(replay, structure) for replay in (whole, part)]
    pooled = {name for kind, name in differing if kind in ("deterministic", "factor")} | {
        name
        for name, value in whole.deterministics.items()
        if name not in structure.row_sites
        and not agree(value, part.deterministics.get(name, value))
    }
    mixes_rows = bool(kinds & {"observation", "weighted"})
    return replace(
        found,
        chunks=not mixes_rows,
        mixes_rows=mixes_rows,
        minibatches=found.minibatches
        and kinds <= {"deterministic"}
        and rowless[0].keys() == rowless[1].keys()
        and all(_same_statement(s, rowless[1][name]) for name, s in rowless[0].items()),
        pooled_sites=found.pooled_sites | pooled,
    )


def _row_terms(replay: Replay, structure: Structure) -> dict[tuple[str, str], Tensor]:
    """Return all that a run says of each row, by kind and name."""
    terms = {}
    for name, observation in replay.observations.items():
        # Less one, so that a probability near 1 is not held to more digits than it has.
        terms["observation", name] = observation._replace(weight=None).by_row() - 1
        if observation.weight is not None:
            terms["weighted", name] = observation.weight.reshape(replay.rows, -1)
    for name in replay.factors.keys() & structure.row_factors.keys():
        terms["factor", name] = replay.factor_by_row(name)
    for name in replay.deterministics.keys() & structure.row_sites:
        terms["deterministic", name] = replay.deterministics[name].reshape(replay.rows, -1)
    return terms


def _rowless(replay: Replay, structure: Structure) -> dict[str, Statement]:
    factors = {n: s for n, s in replay.factors.items() if n not in structure.row_factors}
    return replay.latents | factors


def _same_statement(a: Statement, b: Statement) -> bool:
    """The same arithmetic on the same numbers leaves next to no room for rounding."""
    if a.distribution is b.distribution and a.weight is b.weight:
        return True
    ours, theirs = [a.log_prob(), *_bounds(a)], [b.log_prob(), *_bounds(b)]
    close = 16 * torch.finfo(ours[0].dtype).eps
    return [t.shape for t in ours] == [t.shape for t in theirs] and all(
        torch.allclose(one, other.to(one), close, 0, equal_nan=True)
        for one, other in zip(ours, theirs, strict=True)
    )


def _bounds(statement: Statement) -> list[Tensor]:
    """A flat prior's density is the same everywhere, so only these show that its range moves."""
    return list(map(torch.as_tensor, bounds_of(statement.distribution.support)))


def _rounded(point: Point) -> Point:
    return {
        name: value + 2 * _precision(value) * value * torch.randn_like(value)
        for name, value in point.items()
        if value.is_floating_point()
    }


def _precision(tensor: Tensor) -> float:
    """A GPU may multiply float32 as TF32, which has the digits of float16."""
    is_tf32 = tensor.is_cuda and tensor.dtype == torch.float32
    return torch.finfo(torch.float16 if is_tf32 else tensor.dtype).eps
