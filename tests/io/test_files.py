import errno
import os

import h5py
import numpy as np
import psutil
import pytest
import torch
import xarray as xr

from bayesnets.io import files, packing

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
    with pytest.raises(OSError, match=r"f\.nc: No space"):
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


def test_a_flipped_bit_is_noticed_anywhere(path):
    content = path.read_bytes()
    header = content.index(b'{"name"')
    ends = [*range(100), *range(len(content) - 100, len(content))]
    for place in [*ends, *range(header, header + 30), *range(0, len(content), 23)]:
        spoilt = bytearray(content)
        spoilt[place] ^= 1 << place % 8
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match="damaged"):
            files.read(path, "thing")


def test_other_programs_open_and_edit_a_file_in_spite_of_its_digest(path):
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        np.testing.assert_array_equal(tree["a/w"], VALUES)
    with h5py.File(path, "r+") as file:
        file["a"].attrs["note"] = "checked"
    assert files.read(path, "thing")[0]["a"].attrs == {"note": "checked"}


def test_reading_leaves_no_file_open(path):
    groups, _ = files.read(path, "thing")
    with pytest.raises(ValueError, match="holds a thing") as kept:
        files.read(path, "posterior")
    assert str(path) not in [file.path for file in psutil.Process().open_files()], (groups, kept)


def test_a_file_that_another_program_holds_is_waited_for_and_then_named(path, monkeypatch):
    def held(*paths):
        if next(refusals, False):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    replace, refusals = os.replace, iter([True] * 8)
    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(files, "_PAUSES", [0] * 5)
    before = path.read_bytes()
    with pytest.raises(PermissionError, match=r"f\.nc: .*open in a program"):
        files.write(path, "thing", {}, {})
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    files.write(path, "thing", {}, {"new": True})
    assert files.read(path, "thing")[1] == {"new": True}


def test_a_path_is_tried_without_leaving_a_trace(path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    before = path.read_bytes()
    files.check_writable(path)
    files.check_writable(path.with_name("new.nc"))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    with pytest.raises(IsADirectoryError, match="is a folder"):
        files.check_writable(path.parent)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        files.check_writable(path / "below.nc")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        with pytest.raises(OSError, match=r"f\.nc: Read-only"):
            files.check_writable(path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_number_survives_packing(dtype, path):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    tree = {"all": numbers, "one": [numbers[20_000]], "wide": torch.tensor([2**62 + 1])}
    files.write(path, "thing", {"packed": packing.pack(tree)}, {})
    found = packing.unpack(files.read(path, "thing")[0]["packed"])
    torch.testing.assert_close(found, tree, rtol=0, atol=0, equal_nan=True)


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
