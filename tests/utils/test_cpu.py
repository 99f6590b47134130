import os

import pytest

from uw_d2.utils import cpu

V1_QUOTA, V1_PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("4:cpu,cpuacct:/docker/3fa", {V1_QUOTA: "300000", V1_PERIOD: "100000"}, 3),
        ("1:cpu:/\n0::/", {V1_QUOTA: "-1", V1_PERIOD: "100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        (None, {}, 64),
    ],
)
def test_cpu_count_follows_cgroup_quota(cgroup, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    quotas = cpu.read_cpu_quotas(tmp_path)
    monkeypatch.setattr(cpu, "read_cpu_quotas", lambda: quotas)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cpu.get_cpu_count() == expected
