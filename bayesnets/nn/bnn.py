"""A short way to write a Pyro model: a network, a likelihood and a prior."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from bayesnets.model.replay import observe, param
from bayesnets.model.targets import TargetFormat, format_of
from bayesnets.nn.calling import NetworkCall
from bayesnets.nn.continual import EarlierPosterior
from bayesnets.nn.likelihoods import Categorical
from bayesnets.nn.priors import SPREAD, Centres, NormalPrior, Prior, Weight, is_centred_on_trained
from bayesnets.nn.selection import last_declared, matching, select_preferring
from bayesnets.posterior.binding import Binding, centred, prior_from
from bayesnets.posterior.draws import CENTRES

Choice = Prior | Distribution | None
Priors = Choice | Mapping[str, Choice] | Callable[[str, Tensor], Choice]

_UNSTATED = NormalPrior()  # told from an equal prior of the user's by its identity


class BNN(nn.Module):
    """A Pyro model ``model(x, y=None)`` over any torch module, which it never changes.

    Each Bayesian weight is a latent site under its name in ``net.named_parameters()``. Other
    trainable weights are ``pyro.param`` sites, and frozen ones stay as they are. The observed site
    is ``"y"``. Where a row has several targets, NaN marks one that is missing.

    Parameters
    ----------
    net
        Called as ``net(x)``, also when ``x`` is a dict. Its output has rows first.
    likelihood
        One from ``bayesnets.nn``, or any function from that tensor to a distribution.
    prior
        One from ``bayesnets.nn``, or a distribution for each entry; ``NormalPrior()`` by default.
        To vary it by parameter, give a dict from names to priors, or a function
        ``(name, parameter) -> prior``. A name may be a layer's, or hold ``*``; the first that
        matches counts, and the rest keep the default. A prior of None asks for a point estimate.
        ``Posterior.as_prior()`` gives one prior for the whole network.
    bayesian
        ``"all"``, ``"last"`` for the last declared layer that has a trainable matrix,
        or a list of names. A name that matches only frozen weights, such as those of an adapter
        that was loaded for inference, takes those.
    unpack
        Whether to call ``net(**x)``, as a Hugging Face model expects.
    output
        A key, an index or a function that picks one tensor from what the network returns.

    Examples
    --------
    >>> import bayesnets as bn
    >>> net = bn.nn.MLP(8, (50, 50), 1)
    >>> model = BNN(net, bn.nn.Gaussian(), prior={"*.bias": bn.nn.NormalPrior(0.1)})
    >>> last_layer_only = BNN(net, bn.nn.Gaussian(), bayesian="last")
    """

    call = NetworkCall()
    thawed: frozenset[str] = frozenset()  # frozen weights that are Bayesian all the same
    unstated: frozenset[str] = frozenset()  # weights under the default prior
    earlier: EarlierPosterior | None = None

    def __init__(
        self,
        net: nn.Module,
        likelihood: Callable[[Tensor], Distribution],
        prior: Priors = None,
        *,
        bayesian: str | Sequence[str] = "all",
        unpack: bool = False,
        output: str | int | Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, not {net!r}.")
        if isinstance(likelihood, type) or not callable(likelihood):
            raise TypeError(f"likelihood must be like bn.nn.Gaussian(), not {likelihood!r}.")
        self.net, self.likelihood, self.call = net, likelihood, NetworkCall(unpack, output)
        parameters = dict(net.named_parameters())
        trainable = [name for name, value in parameters.items() if value.requires_grad]
        if bayesian == "last":
            chosen = set(last_declared(net))
        elif bayesian == "all":
            chosen = set(parameters)
        else:
            chosen = select_preferring(trainable, list(parameters), bayesian)
            self.thawed = frozenset(chosen.difference(trainable))
        if isinstance(prior, EarlierPosterior):
            prior.check_chosen(chosen)
            self.earlier, chosen = prior, set(prior.places)
        priors = _assign(prior, parameters)
        self.priors = {name: priors[name] if name in chosen else None for name in parameters}
        self.unstated = frozenset(name for name in chosen if priors[name] is _UNSTATED)

    def forward(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Run the model under Pyro, and return the targets."""
        return observe_output(self, self.call(self.net, sample_weights(self), x), y)


def twin_of(model: BNN) -> BNN:
    """Return a BNN that shares this one's network, and whose attributes can be set freely."""
    twin = copy.copy(model)
    vars(twin).update({n: v.copy() for n, v in vars(model).items() if isinstance(v, dict | set)})
    return twin


def centres_of(model: BNN) -> dict[str, Tensor]:
    """Return what the priors of its weights have been centred on, by name."""
    centres = getattr(model, CENTRES, Centres({}))
    return {name: found for name in model.priors if (found := centres.of(name)) is not None}


def spread_of(model: BNN) -> Tensor | float:
    """Return the factor that a fit has put on the scales of its default prior."""
    spread = getattr(model, CENTRES, Centres({})).of(SPREAD)
    return 1.0 if spread is None else spread


def default_of(model: BNN, name: str, value: Tensor) -> Weight:
    """Return a weight with the centre and the scale that keep a signal alive."""
    return Weight.of(name, value, dict(model.net.named_modules())[name.rpartition(".")[0]])


def sample_weights(model: BNN) -> dict[str, Tensor]:
    """Make a statement for each trainable weight, and return the values by name."""
    weights: dict[str, Any] = {}
    gain = getattr(model.likelihood, "_gain", 2.0)
    centres, layers = getattr(model, CENTRES, None), dict(model.net.named_modules())
    held = model.earlier.points if model.earlier else {}
    joint: dict[str, Weight] = {}
    padded: list[tuple[str, Tensor, int]] = []
    for name, value in model.net.named_parameters():
        path, _, own_name = name.rpartition(".")
        layer, prior = layers[path], model.priors.get(name)
        if own_name in getattr(layer, "_log_variances", ()):
            weights[name] = None  # a Bayesian layer then acts as a plain one
        elif not (value.requires_grad or name in model.thawed or name in held):
            continue
        elif model.earlier:
            joint[name] = Weight.of(name, value, layer)
        elif prior is None:
            weights[name] = param(name, value)
        elif is_centred_on_trained(prior):  # a classifier's wider scale is for growing from zero
            weight = Weight.of(name, value, layer)
            if centres:
                weight = weight._replace(trained=centres.of(name), spread=centres.spread_of(name))
            weights[name] = cast(Prior, prior)(weight)
        else:
            weight = Weight.of(name, value, layer, gain)
            weights[name] = prior(weight) if isinstance(prior, Prior) else weight.sample(prior)
        if getattr(layer, "padding_idx", None) is not None:
            padded.append((name, value, cast(int, layer.padding_idx)))
    weights |= model.earlier.sample_all(joint) if model.earlier else {}
    for name, table, row in padded:
        # This row gets no gradient, so as a site it would stay as wide as its prior.
        is_padding = table.new_zeros(len(table), 1, dtype=torch.bool)
        is_padding[row] = True
        weights[name] = torch.where(is_padding, table.detach(), weights[name])
    return weights


def observe_output(model: BNN, output: Tensor, y: Tensor | None) -> Tensor:
    """Make the statement for the targets, given the network's output."""
    distribution = model.likelihood(output)
    if y is not None:
        distribution, y = _format_of(model).observed(distribution, y)
    return observe("y", distribution, y, len(output))


@format_of.register
def _format_of(model: BNN) -> TargetFormat:
    if not isinstance(likelihood := model.likelihood, Categorical):
        return TargetFormat()
    ignored = likelihood.ignore_index
    return TargetFormat(ignored if ignored is None else int(ignored), int(likelihood.axis))


@centred.register
def _(model: BNN, centres: Mapping[str, Tensor]) -> BNN:
    if not centres:
        return model
    twin = twin_of(model)
    twin.add_module(CENTRES, Centres(centres))
    twin.priors |= dict.fromkeys(model.unstated & centres.keys(), NormalPrior(centre="trained"))
    return twin


@prior_from.register
def _(model: BNN, fitted: Binding) -> EarlierPosterior:
    return EarlierPosterior.of(fitted, model.priors.keys(), model.earlier)


def _assign(prior: Priors, parameters: Mapping[str, Tensor]) -> dict[str, Choice]:
    priors: dict[str, Any]
    if isinstance(prior, Mapping):
        priors = dict.fromkeys(parameters, _UNSTATED)
        for pattern in reversed(list(prior)):
            priors |= dict.fromkeys(matching(pattern, parameters), prior[pattern])
    elif callable(prior) and not isinstance(prior, Prior | Distribution | type):
        priors = {name: prior(name, value) for name, value in parameters.items()}
    else:
        priors = dict.fromkeys(parameters, _UNSTATED if prior is None else prior)
    for name, choice in priors.items():
        if not isinstance(choice, Choice):
            raise TypeError(
                f"The prior of {name!r} must be like bn.nn.NormalPrior(), a distribution or None, "
                f"not {choice!r}."
            )
    return priors
