"""The file format: one netCDF file of xarray groups, with a JSON header. Nothing is pickled.

HDF5 checksums only arrays, so a digest of all its bytes follows them, where other readers do not
look. A file that ends with HDF5's last byte has no digest, and is read without one.
"""

import hashlib
import io
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xarray as xr

FORMAT_VERSION = 1

_DIGEST_LABEL = b"\nbayesnets sha256 "
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8)  # seconds to wait for another program to close the file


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
    digest = hashlib.sha256(content.getbuffer()).hexdigest()
    with _beside(path) as (temporary, destination):
        with temporary.open("wb") as file:
            if destination.exists():
                shutil.copymode(destination, temporary)
            file.write(content.getbuffer())
            file.write(_DIGEST_LABEL + digest.encode())
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, destination)


def check_writable(path: str | os.PathLike) -> None:
    """Raise an OSError that says why, if `write` could not make this file. Nothing is changed."""
    with _beside(path):
        pass


def read(path: str | os.PathLike, kind: str) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
    """Load all groups and the header of a file that `write` made, and close it."""
    with Path(path).expanduser().open("rb") as file:
        try:
            _check_digest(file)  # first, as damage can make HDF5 hang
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


def _check_digest(file: BinaryIO) -> None:
    superblock = file.read(9)
    if len(superblock) < 9 or not superblock.startswith(b"\x89HDF"):
        raise ValueError("This is not HDF5.")
    place = {0: 40, 1: 44}.get(superblock[8], 28)  # of HDF5's own length, by the block's version
    file.seek(place)
    length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    if length > size:
        raise ValueError("The file is shorter than it says.")
    file.seek(0)
    if length < size:
        digest = hashlib.sha256()
        while block := file.read(min(2**20, length - file.tell())):
            digest.update(block)
        if file.read(2**10) != _DIGEST_LABEL + digest.hexdigest().encode():
            raise ValueError("The file does not match its digest.")
        file.seek(0)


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


@contextmanager
def _beside(path: str | os.PathLike) -> Iterator[tuple[Path, Path]]:
    """Lend an empty file in the destination's folder, and name the destination in any failure."""
    destination = Path(path).expanduser().resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"The folder {destination.parent} does not exist.")
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Name a file in it.")
    temporary = destination.with_name(f".bayesnets-{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        try:
            yield temporary, destination
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        reason = f"Cannot write {destination}: {error.strerror or error}. Nothing was changed."
        raise (type(error)(error.errno, reason) if error.errno else type(error)(reason)) from error


def _replace(temporary: Path, destination: Path) -> None:
    """Windows refuses while the destination is open, as it briefly is to a virus scanner."""
    for pause in (*_PAUSES, None):
        try:
            return os.replace(temporary, destination)
        except PermissionError as error:
            if pause is None:
                reason = "it is protected, or open in a program; close it, or choose another path"
                raise PermissionError(error.errno, reason) from error
            time.sleep(pause)
