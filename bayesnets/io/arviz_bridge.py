"""To and from ArviZ. Only this module knows that ArviZ 0.x and 1.x differ."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import xarray as xr


def arviz() -> ModuleType:
    """Import ArviZ, without the notice of its coming release that 0.23 prints once a day."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz


def assemble(groups: Mapping[str, xr.Dataset]) -> Any:
    """Give an `InferenceData` on ArviZ 0.x, and an `xarray.DataTree` on later releases."""
    az = arviz()
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(dict(groups))


def is_arviz(candidate: Any) -> bool:
    """Tell whether an object is of either ArviZ line, without importing ArviZ."""
    ancestors = (cls.__name__ for cls in type(candidate).__mro__)
    return isinstance(candidate, xr.DataTree) or "InferenceData" in ancestors


def groups_of(idata: Any) -> dict[str, xr.Dataset]:
    """Give the groups of an ArviZ object of either line."""
    if not is_arviz(idata):
        raise TypeError(f"Expected an ArviZ InferenceData or DataTree; got {type(idata).__name__}.")
    if isinstance(idata, xr.DataTree):
        return {name: node.to_dataset() for name, node in idata.children.items()}
    return {name: idata[name] for name in idata.groups()}
