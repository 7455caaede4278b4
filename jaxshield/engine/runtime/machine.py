"""The memory and cores that this process may use, under its own limits and its container's."""

import math
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil

from jaxshield.modes import forked, free_on_device

_MOST_BY_DEFAULT = 4 * 2**30
"""Bytes of working memory."""
_ADDRESSES_FOR_JAX = 2**31
"""Bytes of address space that JAX's threads reserve. They abort the process if they cannot."""
_ADDRESSES_A_THREAD = 2**27
"""Bytes of address space that each further thread reserves, for its stack and its heap."""
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Machine(NamedTuple):
    """What a route may count on.

    Attributes:
        free: the bytes that the process can still take.
        compiles: whether JAX can run in it.
        platform: the device for compiled code, and `device_memory` its share for one query.
    """

    cores: int
    free: float
    compiles: bool
    platform: str = "cpu"
    device_memory: float = 0.0

    @property
    def memory(self) -> float:
        """A query's working memory by default: half of what is free, and at most 4 GiB."""
        return min(self.free / 2, _MOST_BY_DEFAULT)

    def on(self, platform: str, share: float = 0.5) -> "Machine":
        """This with a platform's devices, of whose free memory a query may take a `share`."""
        if platform == "cpu":
            return self
        return self._replace(platform=platform, device_memory=share * free_on_device(platform))


def this_machine() -> Machine:
    """The CPU as it is now. Its free memory is read again at most once a second."""
    return _read(_address_limit(), forked(), int(time.monotonic()))


def default_limit() -> float:
    """The `memory_limit` of a call that gives none."""
    return this_machine().memory


@lru_cache(maxsize=1)
def _read(address_limit: float, forked: bool, second: int) -> Machine:
    """Ask the system. `second` is not read: it only makes the cached answer expire."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, room = _container()
    addresses = address_limit
    if addresses < math.inf:
        addresses -= psutil.Process().memory_info().vms
    cores = min(cores or 1, quota, addresses / _ADDRESSES_A_THREAD / 2)
    free = max(min(psutil.virtual_memory().available, room, addresses), 2**20)
    return Machine(max(1, math.ceil(cores)), free, not forked and addresses > _ADDRESSES_FOR_JAX)


def _address_limit() -> float:
    """The bytes of address space that `ulimit -v` allows."""
    if os.name != "posix":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _container() -> tuple[float, float]:
    """The cores and the free bytes that Linux's control groups allow, version 1 or 2."""
    cores = room = math.inf
    for folder in _cgroup_folders(CGROUPS, OWN_CGROUPS):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # No such file, or "max" in place of a number.
                quota, period = map(int, _words(folder, *names))
                cores = min(cores, quota / period) if quota > 0 else cores
        for names in (
            ["memory.max", "memory.current"],
            ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        ):
            with suppress(OSError, ValueError):
                limit, used, *stat = _words(folder, *names, "memory.stat")
                # Cached files count as used, but the system gives them up.
                cached = dict(zip(stat[::2], stat[1::2], strict=False)).get("inactive_file", 0)
                room = min(room, int(limit) - int(used) + int(cached))
    return cores, room


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in (folder / name).read_text().split()]


@lru_cache(maxsize=1)
def _cgroup_folders(root: Path, listing: Path) -> list[Path]:
    """The process's groups and those above them, whose limits hold too."""
    folders: set[Path] = set()
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            inner = Path(path.lstrip("/"))
            folders.update(root / controllers / part for part in (inner, *inner.parents))
    return [folder for folder in folders if folder.is_dir()]
