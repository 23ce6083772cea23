"""Take any distribution apart into JSON and tensors, and put it together again.

Classes of torch and Pyro are recorded by their constructor's arguments, which are stable across
releases. Other classes are recorded by their attributes, since their constructors may transform
what they are given. A class named in a file is looked up among the distributions, transforms and
constraints that the program has already defined; nothing is ever imported.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import pyro.distributions
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch.distributions import Distribution, Transform, constraints

_KINDS = (Distribution, Transform, constraints.Constraint)
_ATTRIBUTE_OF = {"base_distribution": "base_dist", "transform": "_inv"}
_SUPERSEDED_BY = {
    "probs": "logits",
    "gate": "gate_logits",
    "covariance_matrix": "scale_tril",
    "precision_matrix": "scale_tril",
}
_BOOKKEEPING = {
    "_batch_shape",
    "_event_shape",
    "_validate_args",
    "_cache_size",
    "_cached_x_y",
    "_inv",
}


@dataclass(frozen=True)
class Blueprint:
    """How to build a distribution from named tensors.

    `text` is JSON with the `root` object and a table of its `tensors`. `classes` pins the classes
    that were seen, so that redefining one in a notebook does not change an earlier prediction.
    """

    text: str
    classes: Mapping[str, type] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def plan(self) -> dict[str, Any]:
        """The parsed text."""
        return json.loads(self.text)

    @classmethod
    def from_plan(cls, plan: Mapping[str, Any]) -> "Blueprint":
        """Restore a stored plan, finding its classes among those already defined."""
        defined = {_name_of(found): found for kind in _KINDS for found in _descendants(kind)}
        for name in plan["classes"]:
            if name not in defined:
                raise ValueError(
                    f"This predictive needs the class {name}, which is not defined. Import or "
                    "define it first; loading never imports code."
                )
        return cls(json.dumps(plan), {name: defined[name] for name in plan["classes"]})

    def constraint(self, name: str) -> constraints.Constraint:
        """Give the constraint that a tensor's owner declares, or else the real line."""
        entry = self.plan["tensors"][name]
        declared = getattr(self.classes[entry["owner"]], "arg_constraints", None)
        found = declared.get(entry["argument"]) if isinstance(declared, dict) else None
        return constraints.real if found is None or constraints.is_dependent(found) else found

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Distribution:
        """Build the distribution, with validation off."""
        shapes = [
            tensors[name].shape[: tensors[name].dim() - entry["trailing"]]
            for name, entry in self.plan["tensors"].items()
        ]
        return self._build(self.plan["root"], tensors, torch.broadcast_shapes(*shapes))

    def _build(self, node: Any, tensors: Mapping[str, torch.Tensor], batch: torch.Size) -> Any:
        if isinstance(node, list):
            return [self._build(item, tensors, batch) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]]
        if "size" in node:
            return torch.Size(node["size"])
        parts = {key: self._build(part, tensors, batch) for key, part in node["parts"].items()}
        if "class" not in node:
            return parts
        cls: Any = self.classes[node["class"]]
        if node["by"] == "arguments":
            quiet = {"validate_args": False} if "validate_args" in _signature(cls) else {}
            return cls(**parts, **quiet)
        built = object.__new__(cls)
        if isinstance(built, Distribution):
            shapes = batch + torch.Size(node["batch"]), torch.Size(node["event"])
            Distribution.__init__(built, *shapes, validate_args=False)
        elif isinstance(built, Transform):
            Transform.__init__(built)
        vars(built).update(parts)
        return built


def take_apart(root: Distribution, batch: tuple[int, ...]) -> tuple[Blueprint, dict]:
    """Give a blueprint, and tensors that all start with the shape `batch`."""
    survey = _Walk(batch)
    node = survey.visit_object(root, (), batch)
    if not survey.tensors:
        raise ValueError(f"The observed {type(root).__name__} has no tensor parameters.")
    plan = {"root": node, "tensors": survey.table, "classes": list(survey.classes)}
    return Blueprint(json.dumps(plan), survey.classes), survey.tensors


def unwrap(distribution: Any) -> Any:
    """Strip wrappers that change only the batch shape or which rows were scored."""
    while isinstance(distribution, ExpandedDistribution | MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def acting_class(instance: object) -> type | None:
    """Give the torch or Pyro class that an object behaves as, or None if it has its own ways."""
    own: set[str] = set()
    for cls in type(instance).__mro__:
        if is_library(cls):
            changed = {key for key in own if not key.startswith("__") and hasattr(cls, key)}
            return None if changed - {"expand", "arg_constraints", "_abc_impl"} else cls
        own.update(vars(cls))
    return None


def is_library(cls: type) -> bool:
    """Tell whether torch or Pyro defines a class."""
    return cls.__module__.partition(".")[0] in (torch.__name__, pyro.__name__)


class _Walk:
    """One walk over a distribution, collecting its tensors and classes."""

    def __init__(self, batch: tuple[int, ...]):
        self.depth = len(batch)
        self.tensors: dict[str, torch.Tensor] = {}
        self.table: dict[str, dict] = {}
        self.classes: dict[str, type] = {}

    def visit_object(self, item: Any, path: tuple[str, ...], batch: tuple[int, ...]) -> dict:
        cls = acting_class(item)
        parts = None if cls is None else _arguments(item, cls)
        node: dict[str, Any] = {"by": "arguments"}
        if cls is None or parts is None:
            cls = type(item)
            parts = {key: value for key, value in vars(item).items() if key not in _BOOKKEEPING}
            node = {"by": "attributes"}
            if isinstance(item, Distribution):
                node |= {"batch": batch[self.depth :], "event": tuple(item.event_shape)}
        node["class"] = name = _name_of(cls)
        self.classes[name] = cls
        node["parts"] = {
            key: self.visit(value, (*path, key), batch, item, name) for key, value in parts.items()
        }
        return node

    def visit(self, item: Any, path: tuple, batch: tuple, owner: Any, owner_name: str) -> Any:
        if isinstance(item, torch.Tensor):
            name = ".".join(path)
            self.tensors[name] = tensor = _broadcast(item, batch, owner, path[-1])
            trailing = tensor.dim() - self.depth
            self.table[name] = {"trailing": trailing, "owner": owner_name, "argument": path[-1]}
            return {"tensor": name}
        if isinstance(item, Distribution):
            # A part may have more batch axes than its owner, as a mixture's components do.
            shared = len(owner.batch_shape) if isinstance(owner, Distribution) else len(batch)
            return self.visit_object(unwrap(item), path, batch + tuple(item.batch_shape[shared:]))
        if isinstance(item, _KINDS) and not isinstance(item, torch.nn.Module):
            event = tuple(owner.event_shape) if isinstance(owner, Distribution) else ()
            return self.visit_object(item, path, batch + event)
        if isinstance(item, torch.Size):
            return {"size": tuple(item)}
        if isinstance(item, list | tuple | dict):
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            parts = {k: self.visit(v, (*path, str(k)), batch, owner, owner_name) for k, v in pairs}
            return {"parts": parts} if isinstance(item, dict) else list(parts.values())
        if item is None or isinstance(item, bool | int | float | str):
            return item
        raise ValueError(
            f"The observed distribution keeps a {type(item).__name__} in {'.'.join(path)!r}, which "
            "cannot be stored with a prediction. Compute with it in the model, and give the "
            "distribution only tensors, numbers, distributions and transforms."
        )


def _arguments(item: Any, cls: type) -> dict[str, Any] | None:
    """Read a constructor's arguments back from an instance, if it kept them."""
    if isinstance(item, constraints.Constraint):
        return None
    signature, found = _signature(cls), {}
    for name, parameter in signature.items():
        if name in ("validate_args", "cache_size") or _SUPERSEDED_BY.get(name) in signature:
            continue
        attribute = name if hasattr(item, name) else _ATTRIBUTE_OF.get(name, name)
        if parameter.kind is parameter.VAR_KEYWORD or not hasattr(item, attribute):
            return None
        found[name] = getattr(item, attribute)
    return found


def _broadcast(tensor: torch.Tensor, batch: tuple, owner: Any, argument: str) -> torch.Tensor:
    event_dim = 0
    if isinstance(owner, Distribution):
        try:
            event_dim = owner.arg_constraints[argument].event_dim
        except (KeyError, NotImplementedError):
            event_dim = 0
        event_dim = max(event_dim, tensor.dim() - len(owner.batch_shape))
    shape = batch + tuple(tensor.shape[max(tensor.dim() - event_dim, 0) :])
    try:
        return tensor.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{type(owner).__name__}.{argument} has shape {tuple(tensor.shape)}, which does not "
            f"broadcast to the batch shape {batch}. If its last axes belong to one observation, "
            "say so in arg_constraints, for instance with constraints.real_vector."
        ) from None


@cache
def _signature(cls: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(cls.__init__).parameters.items())[1:])


def _name_of(cls: type) -> str:
    # Libraries move classes between their modules, so only the package is recorded.
    home = cls.__module__.partition(".")[0] if is_library(cls) else cls.__module__
    return f"{home}.{cls.__qualname__}"


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
