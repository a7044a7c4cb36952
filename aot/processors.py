"""The processors that a build may use. The runtime's threads/cpus.cpp asks the same for calls."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

# Before torch is imported, whose OpenMP may bind this thread, and so its children, to one core.
_AT_START = os.sched_getaffinity(0)
_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def available_cpus() -> int:
    return min([len(_allowed()), *cpu_quotas(Path("/proc/self"))])


def unbind() -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, _allowed())


def _allowed() -> set[int]:
    return _AT_START if any(name in os.environ for name in _BINDINGS) else os.sched_getaffinity(0)


def cpu_quotas(process: Path) -> Iterator[int]:
    """In processors, of the process's cgroups and of all their ancestors that are mounted."""
    groups = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _text(process / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if (own := groups.get(system.partition(" ")[0])) is None or ".." in own.parts:
            continue
        root, point = (
            re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), x) for x in mount.split()[3:5]
        )
        below = own.relative_to(root) if own.is_relative_to(root) else None
        for folder in (below, *below.parents) if below else ():
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            words = " ".join(_text(point / folder / name) for name in names).split()[:2]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
