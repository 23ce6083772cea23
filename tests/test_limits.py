import psutil
import pytest

from bayesnets import limits

GB = 10**9
V1 = "5:cpu,cpuacct:/other\n4:memory:/jobs/7\n0::/\n"


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/\n", {"memory.max": GB}),
        ("0::/jobs/7\n", {"jobs/7/memory.max": GB, "jobs/memory.max": "max"}),
        ("0::/jobs/7\n", {"jobs/7/memory.max": 2 * GB, "jobs/memory.max": GB, "a/memory.max": 1}),
        (V1, {"memory/memory.limit_in_bytes": GB}),
        (V1, {"memory/jobs/7/memory.limit_in_bytes": GB, "memory/memory.limit_in_bytes": 2**63}),
    ],
)
def test_a_containers_limit_counts(memberships, files, tmp_path, monkeypatch):
    for name, content in (files | {"memberships": memberships.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    limits.check_fits(0.49 * GB, "This", "Ask for less.")
    with pytest.raises(MemoryError, match=r"container's memory, 0\.5 GB\. Ask for less"):
        limits.check_fits(0.51 * GB, "This", "Ask for less.")


def test_without_control_groups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "missing")
    limits.check_fits(0.49 * psutil.virtual_memory().total, "This", "")
    with pytest.raises(MemoryError, match="this machine's memory"):
        limits.check_fits(0.51 * psutil.virtual_memory().total, "This", "")


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_is_left_of_the_address_space_counts(name, field):
    process, kind = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), field) + GB, before[1]))
    try:
        limits.check_fits(0.4 * GB, "This", "")
        with pytest.raises(MemoryError, match="address space"):
            limits.check_fits(0.6 * GB, "This", "")
    finally:
        process.rlimit(kind, before)
