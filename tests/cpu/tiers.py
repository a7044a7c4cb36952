"""The tiers whose code this processor can run."""

from pathlib import Path

from aot.cpu.tiers import TIERS

_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
RUNNABLE = [
    name for name, tier in TIERS.items() if _FLAGS.issuperset(tier.features) and not tier.has_amx
]
