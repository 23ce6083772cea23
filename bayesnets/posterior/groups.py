"""A posterior as ArviZ groups, in memory and in a file.

``posterior`` and ``sample_stats`` are ArviZ's own. ``bayesnets`` holds whatever else prediction
needs, as numbered arrays that a JSON description names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
import xarray as xr

from bayesnets.io import arviz_bridge
from bayesnets.io.packing import copied, pack, unpack
from bayesnets.limits import check_fits
from bayesnets.model.inputs import Field, Schema
from bayesnets.posterior.binding import Binding
from bayesnets.posterior.draws import Draws, FactoredNormal, FitResult, Mixture, Rotation
from bayesnets.posterior.fingerprint import check_fingerprints, fingerprints_of
from bayesnets.predictive.groups import escaped, predictive_groups

_PLAIN = ("method", "engine", "info", "extension")
_TABLES = ("points", "constants", "linearised_at", "centre", "state")


def to_arviz(
    binding: Binding,
    x: Any,
    y: Any,
    var_names: Sequence[str] | None,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
    log_likelihood: bool,
) -> Any:
    """Do the work of ``Posterior.to_arviz``."""
    if x is None and y is not None:
        raise ValueError("y needs the training rows x beside it.")
    draws = binding.result.draws
    names = [var_names] if isinstance(var_names, str) else draws if var_names is None else var_names
    computed = [name for name in names if name not in draws]
    if computed and x is None:
        raise ValueError(f"{computed} are not among {list(draws)}. Deterministic sites need x.")
    size = draws.count * sum(math.prod(draws.shapes.get(name, ())) for name in names)
    check_fits(8 * size, "The table of draws", "Choose sites with var_names.")
    values = {name: copied(draws[name]) for name in names if name in draws}

    groups = {}
    if x is not None:
        model = binding.model_for(x)
        pred = binding.predict(model, model.convert(x), sites=computed)._replace(training=True)
        values |= {name: np.asarray(pred.sites[name]) for name in computed}
        groups = predictive_groups(pred, y, name=model.observed, log_likelihood=log_likelihood)
    groups = _own_groups(binding, values, dims, with_mixture=False) | groups
    for name, group in groups.items():
        groups[name] = group.assign_coords(
            {d: list(c) for d, c in coords.items() if d in group.dims}
        )
    return arviz_bridge.assemble(groups)


def from_arviz(idata: Any, model: Callable) -> FitResult:
    """Do the work of ``Posterior.from_arviz``."""
    groups = arviz_bridge.groups_of(idata)
    if "posterior" not in groups:
        raise ValueError(f"This ArviZ object has no posterior group, only {list(groups)}.")
    return from_groups(groups, model)


def file_groups(binding: Binding) -> dict[str, xr.Dataset]:
    """Return the groups that a file holds."""
    stored = {name: copied(value) for name, value in binding.result.draws.stored.items()}
    return _own_groups(binding, stored, {}, with_mixture=True)


def _own_groups(
    binding: Binding,
    values: Mapping[str, np.ndarray],
    dims: Mapping[str, Sequence[str]],
    with_mixture: bool,
) -> dict[str, xr.Dataset]:
    """Return the groups that hold the posterior, with ``values`` as its table of draws."""
    if unknown := [name for name in dims if name not in values]:
        raise ValueError(f"dims names {unknown}, which are not among {list(values)}.")
    result = replace(binding.result, schema=binding.schema)
    chains, variables = result.chains, {}
    for name, value in values.items():
        key = escaped(name)
        own = dims.get(name, [f"{key}_dim_{axis}" for axis in range(value.ndim - 1)])
        if len(own) != value.ndim - 1:
            raise ValueError(f"{name!r} has shape {value.shape[1:]}, so it cannot have dims {own}.")
        variables[key] = (("chain", "draw", *own), value.reshape(chains, -1, *value.shape[1:]))
    grid = {"chain": np.arange(chains), "draw": np.arange(result.draws.count // chains)}
    table = xr.Dataset(variables, grid, {"inference_library": "bayesnets", "method": result.method})
    groups = {"posterior": table.assign_coords({d: np.arange(n) for d, n in table.sizes.items()})}
    if result.stats:
        stats = {name: (("chain", "draw"), value) for name, value in result.stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, grid)

    mixture = result.draws.mixture if with_mixture else None
    rest = {name: getattr(result, name) for name in (*_TABLES, *_PLAIN, "chains", "history")}
    rest["mixture"] = mixture and asdict(mixture)
    rest["schema"] = result.schema and asdict(result.schema)["fields"]
    rest["extent"] = result.extent
    rest |= fingerprints_of(binding.function, result) if with_mixture else {"fingerprint": None}
    return groups | {"bayesnets": pack(rest)}


def from_groups(groups: Mapping[str, xr.Dataset], model: Callable) -> FitResult:
    """Return the result that these groups hold for this model, or another library's draws."""
    table = groups["posterior"]
    table = table.expand_dims([dim for dim in ("chain", "draw") if dim not in table.dims])
    chains, count = table.sizes["chain"], table.sizes["chain"] * table.sizes["draw"]
    stored = {}
    for key, variable in table.data_vars.items():
        value = variable.transpose("chain", "draw", ...).to_numpy()
        stored[unquote(str(key))] = torch.tensor(value.reshape(count, *value.shape[2:]))
    if "bayesnets" not in groups:
        return FitResult(Draws(count, stored), chains=chains)

    rest, stats = unpack(groups["bayesnets"]), groups.get("sample_stats", xr.Dataset()).data_vars
    result = FitResult(
        Draws(count, stored, rest["mixture"] and _mixture(**rest["mixture"])),
        chains=chains,
        stats={str(name): value.to_numpy() for name, value in stats.items()},
        history={name: value.numpy() for name, value in rest["history"].items()},
        schema=rest["schema"] and Schema({k: _field(**f) for k, f in rest["schema"].items()}),
        extent=rest.get("extent"),
        **{name: rest[name] for name in (*_TABLES, *_PLAIN)},
    )
    check_fingerprints(model, result, rest)
    return result


def _mixture(components: list[dict], seed: int, places: dict[str, list]) -> Mixture:
    for parts in components:
        parts["rotations"] = [Rotation(*rotation) for rotation in parts["rotations"]]
    gaussians = [FactoredNormal(**parts) for parts in components]
    return Mixture(
        gaussians, seed, {name: (at, tuple(shape)) for name, (at, shape) in places.items()}
    )


def _field(shape: list[int], kind: str, columns: list[str] | None) -> Field:
    return Field(tuple(shape), kind, None if columns is None else tuple(columns))
