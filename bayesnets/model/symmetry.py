"""Models whose sites the data cannot identify, because many values make one and the same model."""

from bayesnets.model.bound import BoundModel
from bayesnets.model.motifs import ACTIVATIONS, HIDDEN_LAYER, LOOKUP, STACK
from bayesnets.model.replay import Replay
from bayesnets.model.sites import Role, core_of

_FLAT_LAYERS = {"linear", "embedding"}
_SUMS = {"logsumexp", "logaddexp"}


def is_network(model: BoundModel) -> bool:
    """Tell whether predictions are all that counts: it is deep, or one wide layer."""
    weights = sum(site.start.numel() for site in model.sites.values() if site.is_weight)
    return is_deep(model) or (_counts(model)[1] > 0 and weights > 300)


def is_deep(model: BoundModel) -> bool:
    """Tell whether there are hidden layers, and with them many modes and long trajectories."""
    size, matrices = _counts(model)
    calls = model.structure.calls
    is_activated = not ACTIVATIONS.isdisjoint(calls)
    has_layer = HIDDEN_LAYER in calls or (is_activated and frozen_weights(model) > 0)
    # Several matrices are taken for a network unless they were seen to lie side by side.
    is_flat = bool(calls & _FLAT_LAYERS) and not (is_activated or STACK in calls)
    return size > 10 and (has_layer or (matrices > 1 and not is_flat))


def frozen_weights(model: BoundModel) -> int:
    """Count the entries of the modules' constant matrices. Buffers, as of a prior, are none."""
    names = model.constants.keys() & dict(model.modules.named_parameters())
    return sum(model.constants[name].numel() for name in names if model.constants[name].ndim > 1)


def has_group_effects(model: BoundModel) -> bool:
    """Tell whether rows look up their own entries of a latent, beside a site that may scale it."""
    own = [site for site in model.sites.values() if not (site.is_weight or site.is_builtin)]
    return LOOKUP in model.structure.calls and any(site.is_latent for site in own) and len(own) > 1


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
