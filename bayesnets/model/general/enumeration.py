"""Sum discrete latents out, and draw them back, with Pyro's own variable elimination.

The method is that of Obermeyer et al. (2019), as Pyro's NUTS uses it.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.ops import packed
from pyro.ops.contract import contract_to_tensor
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from bayesnets.model.general.replay import GeneralReplay
from bayesnets.model.layers import Unchecked, validation_set_to
from bayesnets.model.replay import Message

_IN_PARALLEL = {"enumerate": "parallel", "expand": False, "num_samples": None}


class SummingReplay(GeneralReplay):
    """A replay in which each of the sites ``summed_out`` takes all its values at once.

    Attributes
    ----------
    summed_out
        Their names.
    nesting
        How many batch axes the model uses. Their values lie along further ones.
    """

    summed_out: Collection[str] = ()
    nesting = 0
    _aligns_columns = False

    def __enter__(self) -> "SummingReplay":
        super().__enter__()
        self._tracer, self._inner = TraceMessenger(), _Enumerating(self.summed_out, self.nesting)
        self._tracer.__enter__()
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)
        self._tracer.__exit__(*error)
        super().__exit__(*error)
        if error[0] is None:
            with Unchecked():
                self._eliminate()

    def by_plate(self, name: str) -> Tensor | None:
        """Return a site's log-likelihood, if each target has discrete latents of its own."""
        nodes = self._trace.nodes
        ordinals = {self._ordinal(nodes[other]) for other in self._dependent}
        is_alone = [other for other in self._dependent if other in self.observations] == [name]
        if not is_alone or len(ordinals) > 1 or not (ordinal := ordinals.pop()):
            return None
        terms = [nodes[other]["packed"]["log_prob"] for other in self._dependent]
        total = contract_to_tensor(OrderedDict({ordinal: terms}), self._summed_axes, ordinal)
        return packed.unpack(total, self._trace.symbol_to_dim)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.summed_out:
            msg["stop"] = True
        else:
            super()._pyro_sample(msg)

    def _check_shape(self, name: str, prior: Any, value: Tensor) -> None:
        """A prior that depends on a discrete site has an axis for its values."""

    def _eliminate(self) -> None:
        """Move every term that depends on a discrete site into ``marginal``."""
        self._trace = trace = prune_subsample_sites(self._tracer.trace)
        trace.compute_log_prob()
        trace.pack_tensors()
        self._summed_axes = set(trace.symbol_to_dim) - set(trace.plate_to_symbol.values())
        self._dependent, terms = [], OrderedDict[frozenset, list[Tensor]]()
        nodes: Any = trace.nodes
        tables: list[Any] = [self.latents, self.factors, self.observations]
        for name, site in nodes.items():
            if site["type"] != "sample":
                continue
            if self._summed_axes & set((term := site["packed"]["log_prob"])._pyro_dims):
                self._dependent.append(name)
                terms.setdefault(self._ordinal(site), []).append(term)
                for table in tables:
                    if name in table:
                        table[name] = table[name]._replace(weight=torch.zeros(()))
        self._dependent = [name for name in self._dependent if name not in self.deterministics]
        self.marginal = contract_to_tensor(terms, self._summed_axes) if terms else 0.0

    def _ordinal(self, site: Message) -> frozenset:
        plates = [plate.name for plate in site["cond_indep_stack"] if plate.vectorized]
        return frozenset(self._trace.plate_to_symbol[name] for name in plates)


class RecoveringReplay(GeneralReplay):
    """A replay that passes its statements on, with only the discrete latents left unobserved."""

    summed_out: Collection[str] = ()

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.summed_out:
            msg["infer"] = msg["infer"] | _IN_PARALLEL
        elif msg["name"] in self.values and not msg["is_observed"]:
            msg["value"], msg["is_observed"] = self.values[msg["name"]], True


def recovered(run: Callable[[], Any], names: Collection[str], nesting: int) -> dict[str, Tensor]:
    """Draw discrete sites from their posterior, given a run under a ``RecoveringReplay``."""
    sample = infer_discrete(run, first_available_dim=-1 - nesting, temperature=1)
    with validation_set_to(False), poutine.block(), Unchecked():
        nodes = poutine.trace(sample).get_trace().nodes
    return {name: nodes[name]["value"] for name in names}


class _Enumerating(EnumMessenger):
    def __init__(self, names: Collection[str], nesting: int) -> None:
        super().__init__(first_available_dim=-1 - nesting)
        self._names = names

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self._names:
            msg["infer"] = msg["infer"] | _IN_PARALLEL
        super()._pyro_sample(msg)
