"""A predictive as ArviZ groups, and back.

Beside the standard groups, a predictive stores its family and per-draw parameters in
`predictions_parameters` (new rows) or `posterior_predictive_parameters` (training rows).
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayesnets.io.arviz_bridge import arviz, groups_of
from bayesnets.predictive import conversion, families
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.families.base import output_dims
from bayesnets.predictive.targets import labels_from_json, labels_to_json, targets_of

if TYPE_CHECKING:
    from bayesnets.predictive.predictive import Predictive

NEW_ROWS, TRAINING_ROWS = "predictions", "posterior_predictive"


def predictive_groups(
    pred: "Predictive",
    y: Any = None,
    *,
    name: str = "y",
    log_likelihood: bool = True,
    seed: int = 0,
) -> dict[str, xr.Dataset]:
    """Give the ArviZ groups of a predictive, with dimensions `(chain, draw, obs, ...)`.

    Parameters
    ----------
    pred
        Its training rows go to `posterior_predictive`, new rows to `predictions`.
    y
        Targets, for `observed_data` and `log_likelihood`. Classes are stored as codes.
    name
        What to call the target.
    log_likelihood
        Whether to include that group. A predictive made from samples has none.
    seed
        For the simulated targets, one per draw, which never depend on `y`.
    """
    observed = None if y is None else targets_of(pred, y)
    group = TRAINING_ROWS if pred.training else NEW_ROWS
    dims = ("obs", *output_dims(len(pred.shape) - 1))
    rng = np.random.default_rng(seed)
    simulated = map_rows(pred, lambda p: pred.family.sample(p, rng), axis=1)
    groups = {
        group: _by_chain({name: (dims, simulated)}, pred.chains),
        f"{group}_parameters": _parameter_group(pred),
    }
    if observed is not None:
        groups["observed_data"] = _indexed(xr.Dataset({name: (dims, observed)}))
        if log_likelihood and not isinstance(pred.family, families.Samples):
            pointwise = map_rows(pred, pred.family.log_prob, observed, axis=1)
            groups["log_likelihood"] = _by_chain({name: (("obs",), pointwise)}, pred.chains)
    return groups


def predictive_arguments(idata: Any) -> dict[str, Any]:
    """Give the arguments of the `Predictive` that an ArviZ object holds."""
    groups = groups_of(idata)
    for group in (NEW_ROWS, TRAINING_ROWS):
        if f"{group}_parameters" in groups:
            arguments = _read_parameters(groups[f"{group}_parameters"])
        elif group in groups:
            arguments = _read_samples(groups[group], group)
        else:
            continue
        return arguments | {"training": group == TRAINING_ROWS}
    raise ValueError(
        f"This ArviZ object holds no predictions, only the groups {list(groups)}. Make it with "
        "posterior.predict(x).to_arviz() or posterior.to_arviz(x, y)."
    )


def diagnostics(pred: "Predictive") -> xr.Dataset:
    """Give ArviZ's effective sample sizes and R-hat of what each draw predicts."""
    az = arviz()
    dims = ("obs", *output_dims(len(pred.shape) - 1), *("class",) * pred.is_classification)
    values = pred.draw_probs if pred.is_classification else pred.draw_means
    draws = _by_chain({"prediction": (dims, values)}, pred.chains)
    found = {
        "ess_bulk": az.ess(draws, method="bulk"),
        "ess_tail": az.ess(draws, method="tail", prob=(0.05, 0.95)),
    }
    if pred.chains > 1:
        found["r_hat"] = az.rhat(draws)
    table = xr.Dataset({name: result["prediction"] for name, result in found.items()})
    return table if pred.labels is None else table.assign_coords({"class": pred.labels})


def _parameter_group(pred: "Predictive") -> xr.Dataset:
    variables = {
        name: (("obs", *pred.family.dims(name, pred.arrays)), value)
        for name, value in pred.arrays.items()
    }
    header: dict[str, Any] = {
        "family": pred.family.to_dict(),
        "labels": labels_to_json(pred.labels),
        "parameters": {name: name for name in pred.arrays},
    }
    for kind, sites, rows in [
        ("sites", pred._row_sites, ("obs",)),
        ("global_sites", pred._global_sites, ()),
    ]:
        header[kind] = {}
        for site, value in sites.items():
            # netCDF forbids "/" in a name; the header keeps the true one.
            key = "site." + site.replace("%", "%25").replace("/", "%2F")
            own = tuple(f"{key}_dim_{axis}" for axis in range(value.ndim - 1 - len(rows)))
            variables[key], header[kind][site] = (rows + own, value), key
    return _by_chain(variables, pred.chains).assign_attrs(bayesnets=json.dumps(header))


def _read_parameters(group: xr.Dataset) -> dict[str, Any]:
    header = json.loads(group.attrs["bayesnets"])
    group = _with_dims(group, "obs", "draw", "chain")
    tables = {
        kind: {name: _pooled(group[key]) for name, key in header[kind].items()}
        for kind in ("parameters", "sites", "global_sites")
    }
    return tables | {
        "family": families.from_dict(header["family"]),
        "labels": labels_from_json(header["labels"]),
        "chains": group.sizes["chain"],
    }


def _read_samples(group: xr.Dataset, name: str) -> dict[str, Any]:
    if len(group.data_vars) != 1:
        raise ValueError(
            f"The {name} group holds {list(group.data_vars)}, so the target is ambiguous. Pass "
            "the one you mean to Predictive.from_samples."
        )
    group = _with_dims(group, "draw", "chain")
    family, parameters = conversion.samples(_pooled(next(iter(group.data_vars.values()))))
    return {"family": family, "parameters": parameters, "chains": group.sizes["chain"]}


def _with_dims(group: xr.Dataset, *dims: str) -> xr.Dataset:
    """Bring back axes that selecting a single chain, draw or row has dropped."""
    for dim in dims:
        group = group if dim in group.dims else group.expand_dims(dim)
    return group


def _by_chain(variables: Mapping[str, tuple[tuple, np.ndarray]], chains: int) -> xr.Dataset:
    split = {
        name: (("chain", "draw", *dims), a.reshape(chains, len(a) // chains, *a.shape[1:]))
        for name, (dims, a) in variables.items()
    }
    return _indexed(xr.Dataset(split))


def _indexed(group: xr.Dataset) -> xr.Dataset:
    return group.assign_coords({dim: np.arange(size) for dim, size in group.sizes.items()})


def _pooled(variable: xr.DataArray) -> np.ndarray:
    values = variable.transpose("chain", "draw", ...).to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
