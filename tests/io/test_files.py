import errno
import os

import numpy as np
import pytest
import xarray as xr

from bayesnets.io import files

VALUES = np.random.default_rng(0).normal(size=500)
GROUPS = {
    "a": xr.Dataset({"w": ("i", VALUES), "flag": ("j", [True, False]), "n": 2**62 + 1}),
    "b": xr.Dataset(
        {"none": ("i", np.empty(0)), "odd": ("j", [np.nan, np.inf]), "s": ("k", ["é"])}
    ),
    "empty": xr.Dataset(),
}


@pytest.fixture
def path(tmp_path):
    files.write(tmp_path / "f.nc", "thing", GROUPS, {"name": "é/$", "none": None})
    return tmp_path / "f.nc"


def test_what_is_written_is_read_even_after_the_file_is_gone(path):
    groups, header = files.read(str(path), "thing")
    path.write_bytes(b"")
    assert header == {"name": "é/$", "none": None}
    for name, group in GROUPS.items():
        xr.testing.assert_identical(groups[name], group)
    assert groups["a"]["flag"].dtype == bool


def test_a_full_disk_leaves_the_earlier_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write(path, "thing", {}, {})
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_overwriting_keeps_permissions_and_links(path):
    path.chmod(0o600)
    link = path.with_name("link.nc")
    link.symlink_to(path)
    files.write(link, "thing", {}, {"new": True})
    assert files.read(path, "thing")[1] == {"new": True}
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1],
        lambda content: b"",
        lambda content: b"a,b\n1,2\n",
        lambda content: content.replace(VALUES[7].tobytes(), VALUES[8].tobytes()),
    ],
)
def test_a_damaged_file_says_so(path, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match="cut off, damaged"):
        files.read(path, "thing")


def test_other_files_are_told_apart(path, monkeypatch):
    with pytest.raises(ValueError, match="holds a thing, not a posterior"):
        files.read(path, "posterior")
    with pytest.raises(FileNotFoundError):
        files.read(path.with_name("missing.nc"), "thing")
    with monkeypatch.context() as future:
        future.setattr(files, "FORMAT_VERSION", 2)
        files.write(path, "thing", {}, {})
    with pytest.raises(ValueError, match="version 2, which is newer"):
        files.read(path, "thing")
    GROUPS["a"].to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="but not a bayesnets file"):
        files.read(path, "thing")
