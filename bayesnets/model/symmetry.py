"""Models whose sites the data cannot identify, because many values make one and the same model."""

from collections.abc import Collection

from bayesnets.model.bound import BoundModel
from bayesnets.model.provenance import ACTIVATIONS, HIDDEN_LAYER
from bayesnets.model.replay import Replay
from bayesnets.model.sites import Role, core_of, is_unconstrained

_SUMS = {"logsumexp", "logaddexp"}


def is_network(model: BoundModel) -> bool:
    """Tell whether predictions are all that counts: it is deep, or one wide layer."""
    weights = sum(site.start.numel() for site in model.sites.values() if site.is_weight)
    return is_deep(model) or (_counts(model)[1] > 0 and weights > 300)


def is_deep(model: BoundModel) -> bool:
    """Tell whether there are hidden layers, and with them many modes and long trajectories."""
    size, matrices = _counts(model)
    signs = {HIDDEN_LAYER, *(ACTIVATIONS if has_frozen_layers(model) else ())}
    return size > 10 and (matrices > 1 or not signs.isdisjoint(model.structure.calls))


def has_frozen_layers(model: BoundModel) -> bool:
    """Tell whether some of the modules' matrices are constants."""
    return any(tensor.ndim > 1 for tensor in model.constants.values())


def is_hierarchical(model: BoundModel, sites: Collection[str]) -> bool:
    """Tell whether, of these sites, a plate of latents may share a scale, as group effects do."""
    has_scale = not all(is_unconstrained(model.sites[name].support) for name in sites)
    return has_scale and not model.plates.keys().isdisjoint(sites)


def is_mixture(model: BoundModel, replay: Replay) -> bool:
    """Tell whether a run sums over components or states, whose labels may be exchanged."""
    kinds = [type(site.distribution).__name__ for site in replay.observations.values()]
    kinds += [type(core_of(site.distribution)).__name__ for site in replay.latents.values()]
    return (
        bool(getattr(model, "summed_out", None))
        or any("Mixture" in kind or kind == "DiscreteHMM" for kind in kinds)
        or not _SUMS.isdisjoint(model.structure.calls)
    )


def _counts(model: BoundModel) -> tuple[int, int]:
    """Return the numbers in all sites, and how many sites are a module's matrices."""
    sites = [site for site in model.sites.values() if site.role is not Role.INDEX]
    size = sum(site.start.numel() for site in sites)
    return size, sum(site.is_weight and len(site.shape) > 1 for site in sites)
