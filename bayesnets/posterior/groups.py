"""A posterior as ArviZ groups, in memory and in a file.

``posterior`` and ``sample_stats`` are ArviZ's own. ``bayesnets`` holds whatever else prediction
needs, as numbered arrays that a JSON description names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import numpy as np
import torch
import xarray as xr

from bayesnets.io import arviz_bridge
from bayesnets.io.packing import copied, pack, unpack
from bayesnets.limits import check_fits
from bayesnets.model.inputs import Field, Schema, as_targets, count_rows, take_rows
from bayesnets.posterior.draws import Draws, FactoredNormal, Mixture, Rotation
from bayesnets.posterior.fingerprint import check_fingerprint, fingerprint_of
from bayesnets.predictive.groups import predictive_groups

if TYPE_CHECKING:
    from bayesnets.posterior.posterior import Posterior

_TABLES = ("points", "_constants", "_linearised_at", "_centre", "_state")
_PLAIN = ("chains", "method", "engine", "info", "_extension")


def to_arviz(
    posterior: "Posterior",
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
    draws = posterior.draws
    names = (
        list(draws)
        if var_names is None
        else [var_names]
        if isinstance(var_names, str)
        else var_names
    )
    computed = [name for name in names if name not in draws]
    if computed and x is None:
        raise ValueError(f"{computed} are not among {list(draws)}. Deterministic sites need x.")
    size = draws.count * sum(math.prod(draws.shapes.get(name, ())) for name in names)
    check_fits(8 * size, "The table of draws", "Choose sites with var_names.")
    values = {name: copied(draws[name]) for name in names if name in draws}

    groups = {}
    if x is not None:
        pred = posterior.predict(x, sites=computed)._replace(training=True)
        values |= {name: np.asarray(pred.sites[name]) for name in computed}
        observed = _escaped(posterior._inspect(x).observed)
        groups = predictive_groups(pred, y, name=observed, log_likelihood=log_likelihood)
        if "log_likelihood" in groups and not posterior._inspect(x).structure.has_plain_likelihood:
            table = groups["log_likelihood"][observed]
            table.values = _terms_of_rows(posterior, x, y).reshape(table.shape)
    groups = _own_groups(posterior, values, dims, with_mixture=False) | groups
    for name, group in groups.items():
        groups[name] = group.assign_coords(
            {d: list(c) for d, c in coords.items() if d in group.dims}
        )
    return arviz_bridge.assemble(groups)


@torch.no_grad()
def _terms_of_rows(posterior: "Posterior", x: Any, y: Any) -> np.ndarray:
    """Score rows as the fit did, with their masks, scales and factors: ``(draws, rows)``."""
    model = posterior._inspect(x)
    inputs, fixed = model.convert(x), posterior._constants | posterior.points
    targets = as_targets(y, count_rows(inputs), model.dtype, model.device)
    chunks = torch.arange(len(targets)).split(min(len(targets), model.rows_per_pass()))

    def terms(number: int) -> np.ndarray:
        values = model.placed(fixed | {n: v[0] for n, v in posterior.draws.take([number]).items()})
        replays = (model.run(values, take_rows(inputs, rows), targets[rows]) for rows in chunks)
        return copied(torch.cat([model.row_terms(replay) for replay in replays]))

    return np.stack([terms(number) for number in range(posterior.draws.count)])


def from_arviz(cls: type["Posterior"], idata: Any, model: Callable) -> "Posterior":
    """Do the work of ``Posterior.from_arviz``."""
    groups = arviz_bridge.groups_of(idata)
    if "posterior" not in groups:
        raise ValueError(f"This ArviZ object has no posterior group, only {list(groups)}.")
    return from_groups(cls, groups, model)


def file_groups(posterior: "Posterior") -> dict[str, xr.Dataset]:
    """Return the groups that a file holds."""
    stored = {name: copied(value) for name, value in posterior.draws.stored.items()}
    return _own_groups(posterior, stored, {}, with_mixture=True)


def _own_groups(
    posterior: "Posterior",
    values: Mapping[str, np.ndarray],
    dims: Mapping[str, Sequence[str]],
    with_mixture: bool,
) -> dict[str, xr.Dataset]:
    """Return the groups that hold the posterior, with ``values`` as its table of draws."""
    if unknown := [name for name in dims if name not in values]:
        raise ValueError(f"dims names {unknown}, which are not among {list(values)}.")
    chains, variables = posterior.chains, {}
    for name, value in values.items():
        key = _escaped(name)
        own = dims.get(name, [f"{key}_dim_{axis}" for axis in range(value.ndim - 1)])
        if len(own) != value.ndim - 1:
            raise ValueError(f"{name!r} has shape {value.shape[1:]}, so it cannot have dims {own}.")
        variables[key] = (("chain", "draw", *own), value.reshape(chains, -1, *value.shape[1:]))
    grid = {"chain": np.arange(chains), "draw": np.arange(posterior.draws.count // chains)}
    table = xr.Dataset(
        variables, grid, {"inference_library": "bayesnets", "method": posterior.method}
    )
    groups = {"posterior": table.assign_coords({d: np.arange(n) for d, n in table.sizes.items()})}
    if posterior.stats:
        stats = {name: (("chain", "draw"), value) for name, value in posterior.stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, grid)

    mixture = posterior.draws.mixture if with_mixture else None
    rest = {name.lstrip("_"): getattr(posterior, name) for name in (*_TABLES, *_PLAIN, "history")}
    rest["mixture"] = mixture and asdict(mixture)
    rest["schema"] = posterior._schema and asdict(posterior._schema)["fields"]
    rest["fingerprint"] = fingerprint_of(posterior) if with_mixture else None
    return groups | {"bayesnets": pack(rest)}


def from_groups(
    cls: type["Posterior"], groups: Mapping[str, xr.Dataset], model: Callable
) -> "Posterior":
    """Return the posterior that these groups hold, or adopt another library's draws."""
    table = groups["posterior"]
    table = table.expand_dims([dim for dim in ("chain", "draw") if dim not in table.dims])
    chains, count = table.sizes["chain"], table.sizes["chain"] * table.sizes["draw"]
    stored = {}
    for key, variable in table.data_vars.items():
        value = variable.transpose("chain", "draw", ...).to_numpy()
        stored[unquote(str(key))] = torch.tensor(value.reshape(count, *value.shape[2:]))
    if "bayesnets" not in groups:
        return cls.from_draws(model, stored, chains=chains)

    rest = unpack(groups["bayesnets"])
    fields = {name: rest[name.lstrip("_")] for name in (*_TABLES, *_PLAIN)}
    fields["chains"] = chains
    stats = groups.get("sample_stats", xr.Dataset()).data_vars
    posterior = cls(
        model,
        Draws(count, stored, rest["mixture"] and _mixture(**rest["mixture"])),
        stats={str(name): value.to_numpy() for name, value in stats.items()},
        history={name: value.numpy() for name, value in rest["history"].items()},
        _schema=rest["schema"] and Schema({k: _field(**f) for k, f in rest["schema"].items()}),
        **fields,
    )
    if rest["fingerprint"]:
        check_fingerprint(posterior, rest["fingerprint"])
    return posterior


def _mixture(components: list[dict], seed: int, places: dict[str, list]) -> Mixture:
    for parts in components:
        parts["rotations"] = [Rotation(*rotation) for rotation in parts["rotations"]]
    gaussians = [FactoredNormal(**parts) for parts in components]
    return Mixture(
        gaussians, seed, {name: (at, tuple(shape)) for name, (at, shape) in places.items()}
    )


def _field(shape: list[int], kind: str, columns: list[str] | None) -> Field:
    return Field(tuple(shape), kind, None if columns is None else tuple(columns))


def _escaped(name: str) -> str:
    """NetCDF forbids a slash in a name, and ArviZ has taken two names for its axes."""
    name = name.replace("%", quote("%")).replace("/", quote("/", safe=""))
    return f"%{ord(name[0]):02X}{name[1:]}" if name in ("chain", "draw") else name
