"""The memory that a rank on a CPU plans with is capped by its cgroup's limit."""

import psutil
import pytest
import torch

from dalsegno.planning import host_memory
from dalsegno.planning.cluster import describe_cluster
from dalsegno.planning.machine import Machine

V1 = "cgroup cgroup rw,memory"
V2 = "cgroup2 cgroup2 rw,nsdelegate"
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "mounted", "source", "files", "expected"),
    [
        ("0::/", "/", V2, {"memory.max": 6000}, 6000),  # a container with its own cgroup namespace
        ("0::/job/step", "/", V2, {"job/memory.max": 4000, "job/step/memory.max": "max", "other/memory.max": 2}, 4000),
        ("0::/job", "/", V2, {"job/memory.max": "max"}, None),
        ("5:cpu:/a\n4:memory:/docker/c\n0::/", "/docker/c", V1, {"memory.limit_in_bytes": 8000}, 8000),
        ("4:memory:/job", "/", V1, {"memory.limit_in_bytes": V1_UNLIMITED, "job/memory.limit_in_bytes": 2000}, 2000),
        ("4:memory:/job", "/", V1, {"job/memory.limit_in_bytes": V1_UNLIMITED}, None),
        (None, None, None, {}, None),  # no /proc
    ],
)
def test_ranks_share_the_lowest_limit_above_them(tmp_path, monkeypatch, groups, mounted, source, files, expected):
    if groups:
        (tmp_path / "cgroup").write_text(groups + "\n")
        mounts = ["1 0 0:1 / / rw - overlay overlay rw", f"2 1 0:2 {mounted} {tmp_path}/fs ro shared:9 - {source}"]
        (tmp_path / "mountinfo").write_text("\n".join(mounts))
    for name, limit in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{limit}\n")
    monkeypatch.setattr(host_memory, "_PROC", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    share = (expected or psutil.virtual_memory().total) / 2
    assert Machine(torch.device("cpu"), "fp32", compile=False).memory == share
    assert describe_cluster("cpu", count=2, per_node=2, memory_gb=None, tflops=1).memory == share
