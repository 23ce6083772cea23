"""Decide which sites are uncertain, and how their precision is cut into blocks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bayesnets.infer.methods.laplace.anatomy import Anatomy, sites_of
from bayesnets.infer.methods.laplace.taps import Layer
from bayesnets.limits import check_fits
from bayesnets.nn.selection import select_weights

# Defaults stay within these limits.
_DENSE_SIDE, _DENSE_NUMBERS, _DENSE_WORK = 2048, 2**24, 2e11  # for the full curvature
_FACTOR_SIDE = 4096  # for a Kronecker factor
_ALL_WEIGHTS = 2**18  # for a network that is uncertain throughout
_ROW_GRADIENTS = 2**26  # targets times the weights that have no Kronecker factors


def choose_sites(
    anatomy: Anatomy, weights: str | Sequence[str], structure: str, rows: int, may_go_deep: bool
) -> list[str]:
    """Return the uncertain sites. The likelihood's own, such as the noise, always are.

    Without ``may_go_deep``, the default for a network that is not small is its last layer.
    """
    sites = anatomy.density.sites
    of_modules = [name for name, site in sites.items() if site.is_weight]
    if weights == "all" or (weights == "auto" and not of_modules):
        return list(sites)
    if weights == "auto":
        chosen = _default_sites(anatomy, structure, rows, may_go_deep)
    else:
        chosen = anatomy.last if weights == "last" else select_weights(list(sites), weights)
    return [name for name in sites if name in chosen or (of_modules and name not in of_modules)]


def _default_sites(
    anatomy: Anatomy, structure: str, rows: int, may_go_deep: bool
) -> Collection[str]:
    """Take as many as will serve, since a last layer shows little of the doubt about a mean."""
    density = anatomy.density
    if density.size <= _DENSE_SIDE or structure in ("full", "diagonal"):
        most = _ALL_WEIGHTS if structure == "diagonal" else 2 * _DENSE_SIDE
        return density.sites if density.size <= most else anatomy.last
    if density.size > _ALL_WEIGHTS or not may_go_deep:
        return anatomy.last
    factored = {name for layer in _modest(anatomy) for name in sites_of(layer)}
    matrices = density.names(lambda site: site.is_weight and len(site.shape) > 1)
    if not (others := anatomy.count(set(matrices) - factored)):
        return density.sites
    # A diagonal alone is far too vague, and recurrent layers' derivatives take slow kernels.
    if not factored or density.model.modules.is_recurrent:
        return anatomy.last
    is_cheap = rows * anatomy.fisher.weight.shape[1] * others <= _ROW_GRADIENTS
    can_take_all = is_cheap and anatomy.count(anatomy.coupled) <= _DENSE_SIDE
    return density.sites if can_take_all else factored.union(anatomy.last)


def _modest(anatomy: Anatomy) -> list[Layer]:
    return [layer for layer in anatomy.layers if max(anatomy.sides(layer)) <= _FACTOR_SIDE]


@dataclass(frozen=True)
class Plan:
    """The sites in each kind of block. Those ``apart`` form a dense block that is not tuned."""

    structure: str
    dense: list[str]
    layers: list[Layer]
    diagonal: list[str]
    apart: list[str]
    is_low_rank: bool


def make_plan(anatomy: Anatomy, structure: str, apart: list[str], gradients: int) -> Plan:
    """Cut the sites into blocks, and refuse those that cannot fit. ``gradients`` will be summed."""
    names = [name for name in anatomy.free if name not in apart]
    size, is_default = anatomy.count(names), structure == "auto"
    is_low_rank = gradients < size and set(names).isdisjoint(anatomy.coupled + anatomy.correlated)
    side = gradients if is_low_rank else size  # of the matrix that a full structure decomposes
    if is_default:
        is_cheap = gradients * size * side <= _DENSE_WORK and size * side <= _DENSE_NUMBERS
        is_small = size <= 256 or (side <= _DENSE_SIDE and is_cheap)
        structure = "full" if is_small else "kronecker" if _modest(anatomy) else "diagonal"
    # A larger joint prior still shapes the mode, but gives the curvature only its diagonal.
    tied = {*anatomy.coupled, *anatomy.correlated}
    tied = tied if is_default and anatomy.count(tied) <= _DENSE_SIDE else set(anatomy.coupled)
    dense = [name for name in names if structure == "full" or name in tied]
    if structure != "full" and anatomy.count(dense) > _DENSE_SIDE:
        raise ValueError(
            f"A factor or a dependent prior ties together the {anatomy.count(dense):,} numbers in "
            f"{dense}. Choose fewer with bayesian=, or pass structure='full'."
        )
    layers = []
    if structure == "kronecker":
        layers = _modest(anatomy) if is_default else anatomy.layers
        layers = [layer for layer in layers if layer.weight in names and layer.weight not in dense]
    if structure == "kronecker" and not layers and not is_default:
        raise ValueError(
            f"None of {names} has Kronecker factors, which need a linear or convolutional layer "
            "with untied weights and a plain prior. Pass structure='full' or 'diagonal'."
        )
    covered = {*dense, *(name for layer in layers for name in sites_of(layer))}

    if structure == "full":
        numbers, what = 3 * size * side + 6 * side**2, f"Full curvature over {size:,} weights"
        cheaper = "Pass structure='kronecker', or bayesian='last'."
    else:
        sides = {layer.weight: max(anatomy.sides(layer)) for layer in layers} or {names[0]: 0}
        largest = max(sides, key=sides.__getitem__)
        numbers = 4 * sum(side**2 for side in sides.values()) + 3 * sides[largest] ** 2 + 8 * size
        what = f"Curvature over {size:,} weights, among them {largest!r},"
        cheaper = "Choose fewer with bayesian=, or pass structure='diagonal'."
    check_fits(8 * (numbers + 9 * anatomy.count(apart) ** 2), what, cheaper)
    diagonal = [name for name in names if name not in covered]
    return Plan(structure, dense, layers, diagonal, apart, is_low_rank and structure == "full")
