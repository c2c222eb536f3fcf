"""This module reads the CPU quota that a container or a systemd unit sets through Linux control groups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the smallest CPU quota of this process's cgroup and its ancestors, rounded up, or None if there is none.

    `root` is the directory that contains `proc` and `sys`.
    """
    quotas = []
    for paths in _iter_quota_files(root):
        # A cgroup without a quota has no such file, or has "max" (v2) or -1 (v1) in it.
        with suppress(OSError, ValueError):
            quota_us, period_us = map(int, " ".join(path.read_text() for path in paths).split())
            if quota_us > 0:
                quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)


def _iter_quota_files(root: Path) -> Iterator[list[Path]]:
    """Yield the files that contain the quota and the period, for this process's cgroup and each ancestor.

    A container that shares the host's cgroup namespace lists its full path, but mounts its own cgroup as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        relative_path = PurePosixPath(cgroup.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            if not controllers:
                yield [root / "sys/fs/cgroup" / directory / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [root / "sys/fs/cgroup/cpu" / directory / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
