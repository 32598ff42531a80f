"""How many cores this process can really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def available_cores() -> int:
    """The affinity mask, cut down by a container's or a job's CPU quota."""
    return max(1, min([len(os.sched_getaffinity(0)), *cpu_quotas(cgroup_folders("cpu"))]))


def cgroup_folders(controller: str) -> list[Path]:
    """This process's control group and those above it, since each can set a limit."""
    folders = []
    # A kernel without control groups has no such file.
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [CGROUP_ROOT / controllers / part for part in (group, *group.parents)]
    return folders


def cpu_quotas(folders: list[Path]) -> Iterator[int]:
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if (folder / names[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))
