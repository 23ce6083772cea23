"""The file format: one netCDF file of xarray groups, with a JSON header. Nothing is pickled."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr

FORMAT_VERSION = 1


def write(
    path: str | os.PathLike, kind: str, groups: Mapping[str, xr.Dataset], header: dict[str, Any]
) -> None:
    """Write a file atomically: after any failure, an earlier file at `path` is still whole.

    Parameters
    ----------
    path
        Where to write.
    kind
        What the file holds, such as "posterior"; `read` checks it.
    groups
        The arrays, as netCDF groups that ArviZ can open.
    header
        Everything else, in JSON's types.
    """
    attrs = {
        "bayesnets_format": FORMAT_VERSION,
        "bayesnets_kind": kind,
        "bayesnets_header": json.dumps(header),
    }
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
    checksums = {
        f"/{name}": {
            key: {"fletcher32": True}
            for key, array in group.data_vars.items()
            if array.ndim and array.size and array.dtype.kind in "biuf"
        }
        for name, group in groups.items()
    }
    # HDF5 recovers badly from a failed write, so it never meets the disk.
    content = io.BytesIO()
    tree.to_netcdf(content, engine="h5netcdf", encoding=checksums)
    _replace(Path(path).expanduser().resolve(), content.getbuffer())


def read(path: str | os.PathLike, kind: str) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
    """Load all groups and the header of a file that `write` made, and close it."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                _check(tree.attrs, path, kind)
                groups = {name: node.to_dataset().load() for name, node in tree.children.items()}
                header = json.loads(tree.attrs["bayesnets_header"])
        except _WrongFileError as error:
            raise ValueError(str(error)) from None
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{path} is cut off, damaged or not a bayesnets file, and cannot be read."
            ) from error
    return {name: group.drop_encoding() for name, group in groups.items()}, header


class _WrongFileError(Exception):
    """The file is sound, but is not what was asked for."""


def _check(attrs: Mapping, path: str | os.PathLike, kind: str) -> None:
    if "bayesnets_format" not in attrs:
        raise _WrongFileError(
            f"{path} is a netCDF file, but not a bayesnets file. Open it with ArviZ or xarray."
        )
    if attrs["bayesnets_format"] > FORMAT_VERSION:
        raise _WrongFileError(
            f"{path} has format version {attrs['bayesnets_format']}, which is newer than this "
            f"release reads ({FORMAT_VERSION}). Upgrade bayesnets."
        )
    if attrs["bayesnets_kind"] != kind:
        raise _WrongFileError(f"{path} holds a {attrs['bayesnets_kind']}, not a {kind}.")


def _replace(path: Path, content: memoryview) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    temporary = path.with_name(f".bayesnets-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
