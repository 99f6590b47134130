"""The number of CPUs that this process may use. Does not import torch."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, at least 1.

    It is the minimum of ``os.process_cpu_count()``, which follows the CPU affinity or
    ``PYTHON_CPU_COUNT``, and the cgroup CPU quota that containers and job schedulers set.
    """
    return min([os.process_cpu_count() or 1, *read_cpu_quotas()])


@cache
def read_cpu_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the CPU quotas of this process's cgroup (v1 or v2) and its ancestors, rounded up.

    Args:
        root: The directory that contains ``proc`` and ``sys``.
    """
    quotas = []
    for directory in _find_cgroup_directories(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # Without a limit, the files are missing, or the quota is "max" (v2) or -1 (v1).
            with suppress(OSError, ValueError):
                fields = " ".join((directory / name).read_text() for name in names).split()
                quota, period = map(int, fields)
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return tuple(quotas)


def _find_cgroup_directories(root: Path) -> Iterator[Path]:
    """Yield the CPU cgroup and its ancestors. In a container, only the mount point may exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            path = PurePosixPath(cgroup.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (path, *path.parents))
