"""Learn what depends on what in a model, by running it on other rows and at other values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from bayesnets.model.discovery import Site, Survey
from bayesnets.model.inputs import Inputs, count_rows, take_rows
from bayesnets.model.layers import mask_name
from bayesnets.model.replay import Replay, Statement

# A model is tried on this many rows, and again on a few of them. What changes belongs to the rows.
TRIAL_ROWS, _FEW = 11, [9, 2, 5]


class Mask(NamedTuple):
    """A use of dropout, as a site.

    ``shape`` has size 1 on ``row_axis``, where the layer's input has ``per_row`` entries for each
    row. ``feeds`` names the weight that reads the result.
    """

    name: str
    rate: float
    shape: tuple[int, ...]
    row_axis: int | None
    per_row: int
    feeds: str | None


@dataclass(frozen=True)
class Structure:
    """What a model does with its rows.

    Attributes
    ----------
    is_repeatable
        False if the model draws random numbers outside ``pyro.sample``.
    is_row_wise
        False if a row's output depends on other rows.
    is_additive
        False unless the log density is a prior plus a sum over rows, as minibatches assume.
    has_plain_likelihood
        False if a mask, a scale or a factor changes the rows' terms.
    row_factors
        The row axis of each factor that has one.
    row_sites, pooled_sites
        The deterministic sites that have rows first, and the others that depend on the rows.
    fixed_priors
        The priors that depend neither on other sites nor on the data.
    masks
        The uses of dropout, in order.
    width
        Numbers per row in the largest activation.
    convolves
        Whether the model has a convolution.
    """

    is_repeatable: bool
    is_row_wise: bool
    is_additive: bool
    has_plain_likelihood: bool
    row_factors: dict[str, int]
    row_sites: set[str]
    pooled_sites: set[str]
    fixed_priors: dict[str, Distribution]
    masks: list[Mask]
    width: int
    convolves: bool


@torch.no_grad()
def find_structure(
    run: Callable[..., Replay], survey: Survey, x: Inputs, y: Tensor, all_x: Inputs
) -> Structure:
    """Compare a model's first run with a few more, given its ``run`` method and trial rows."""
    watcher, free = survey.watcher, {name: _nudged(site) for name, site in survey.sites.items()}
    width = max([1, *(n // TRIAL_ROWS for n, _ in watcher.activations if n % TRIAL_ROWS == 0)])
    generators = _generator_states(y.device)
    every = run({}, x, y, free=free)
    is_repeatable = generators == _generator_states(y.device)
    few = run({}, take_rows(x, torch.tensor(_FEW)), y[_FEW], free=free)

    seen, blind = every.observation, run({}, x, None, free=free).observation
    unseen = seen._replace(distribution=blind.distribution)
    if is_repeatable and not _agree(seen.log_prob(), unseen.log_prob()):
        raise ValueError(
            "The observed site's distribution depends on y, which is unknown at prediction. "
            "Use y only as obs=y, or in a pyro.factor."
        )
    is_row_wise = not is_repeatable or (
        _same_terms(seen, few.observation, 0)
        and _agree(seen.by_row(TRIAL_ROWS), _among_others(run, free, x, y, all_x, 2**20 // width))
    )

    def sources(statement: Statement) -> set[str]:
        """Values can agree by chance, so follow what the first run computed them from."""
        with watcher:
            return watcher.sources(statement.log_prob())

    priors = {n: sources(s._replace(value=few.latents[n].value)) for n, s in survey.latents.items()}
    axes = {
        name: _row_axis(factor.log_prob().shape, few.factors[name].log_prob().shape)
        for name, factor in every.factors.items()
    }
    row_factors = {name: axis for name, axis in axes.items() if axis is not None}
    rowless = [
        *priors.values(),
        *(sources(survey.factors[n]) for n in axes.keys() - row_factors.keys()),
    ]
    row_sites = {
        name
        for name, value in every.deterministics.items()
        if _row_axis(value.shape, few.deterministics[name].shape) == 0
    }
    return Structure(
        is_repeatable=is_repeatable,
        is_row_wise=is_row_wise,
        is_additive=is_row_wise
        and not any("data" in found for found in rowless)
        and all(
            not is_repeatable or _same_terms(every.factors[n], few.factors[n], axis)
            for n, axis in row_factors.items()
        ),
        has_plain_likelihood=_is_plain(seen) and not row_factors,
        row_factors=row_factors,
        row_sites=row_sites,
        pooled_sites={n for n, v in survey.deterministics.items() if "data" in watcher.sources(v)}
        - row_sites,
        fixed_priors={
            name: again.distribution
            for name, again in few.latents.items()
            if not priors[name] and _is_fixed(survey.latents[name], again)
        },
        masks=_find_masks(survey, few),
        width=width,
        convolves=watcher.convolves,
    )


def _among_others(
    run: Callable[..., Replay],
    free: dict[str, Tensor],
    x: Inputs,
    y: Tensor,
    all_x: Inputs,
    most: int,
) -> Tensor:
    """Return the trial rows' terms when many more rows, such as their groups' others, are there."""
    others = take_rows(all_x, slice(min(max(most, 1), 2048)))
    crowd = tree_map(lambda own, rest: torch.cat([own, rest]), x, others)
    rows = count_rows(crowd)
    replay = run({}, crowd, y[torch.arange(rows) % TRIAL_ROWS], free=free)
    return replay.observation.by_row(rows)[:TRIAL_ROWS]


def _generator_states(device: torch.device) -> list[list[int]]:
    cards = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *cards)]


def _nudged(site: Site) -> Tensor:
    """Move off the start, where a weight of zero could hide a dependence."""
    size = 0.1 * float(site.start.abs().mean().clamp(max=3.0)) or 0.1
    return site.start + max(size, site.spread) * torch.randn_like(site.start)


def _row_axis(on_every: Sequence[int], on_few: Sequence[int]) -> int | None:
    sizes = enumerate(zip(on_every, on_few, strict=True))
    return next((axis for axis, (a, b) in sizes if a * len(_FEW) == b * TRIAL_ROWS), None)


def _agree(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=5e-4, atol=1e-4, equal_nan=True)


def _same_terms(every: Statement, few: Statement, axis: int) -> bool:
    """Tell whether a statement gives the same terms whichever other rows are present."""
    return _agree(every.by_row(TRIAL_ROWS, axis)[_FEW], few.by_row(len(_FEW), axis))


def _is_plain(statement: Statement) -> bool:
    scale = statement.scale
    return statement.mask is None and not isinstance(scale, Tensor) and scale == 1


def _is_fixed(first: Statement, again: Statement) -> bool:
    """Compare values too: what passes through Python numbers leaves no mark."""
    then = first._replace(value=again.value).log_prob()
    return _is_plain(again) and torch.equal(then, again.log_prob())


def _find_masks(survey: Survey, few: Replay) -> list[Mask]:
    watcher = survey.watcher
    matrices = {id(value): name for name, value in survey.values.items() if value.ndim > 1}
    masks = []
    for call, (rate, shape) in enumerate(watcher.dropouts):
        later = watcher.reads[watcher.reads_before_dropout[call] :]
        feeds = next((matrices[id(read)] for read in later if id(read) in matrices), None)
        axis, per_row = _row_axis(shape, few.dropouts[call].shape), 1
        if axis is not None:
            shape, per_row = (*shape[:axis], 1, *shape[axis + 1 :]), shape[axis] // TRIAL_ROWS
        masks.append(Mask(mask_name(call), rate, shape, axis, per_row, feeds))
    return masks
