"""The names of CPU tiers and GPU architectures, however people spell them."""

import re

from aot.errors import AuthorError
from aot.manifest.table import listed, suggestion

# In the order of the runtime's `Target`.
CPU_TIERS = ("baseline", "avx2", "avx512", "amx")
DEFAULT_CUDA = ("sm_80", "sm_90", "sm_100", "sm_120")
_CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


def parse_cpu(value: object) -> tuple[str, ...]:
    """From a list or a comma-separated string. The baseline is always there; amx brings avx512."""
    chosen = {"baseline"}
    for word in _words(value):
        name = re.sub(r"[-_]", "", word.lower())
        if name not in CPU_TIERS:
            raise AuthorError(f"`{word}` is not a CPU tier", suggestion(name, CPU_TIERS))
        chosen |= {name, "avx512"} if name == "amx" else {name}
    return tuple(tier for tier in CPU_TIERS if tier in chosen)


def parse_cuda(value: object) -> tuple[str, ...]:
    """`sm_90`, `SM_90`, `sm90a` and `9.0` are one architecture."""
    capabilities = set()
    for word in _words(value):
        digits = re.fullmatch(r"(?:sm|compute)?[-_]?(\d\d?)\.?(\d)a?", word.lower())
        capability = int(digits[1] + digits[2]) if digits else None
        if capability not in _CAPABILITIES:
            known = ", ".join(f"sm_{known}" for known in _CAPABILITIES)
            raise AuthorError(f"`{word}` is not a supported GPU architecture", f"Use {known}.")
        capabilities.add(capability)
    return tuple(f"sm_{capability}" for capability in sorted(capabilities))


def _words(value: object) -> list[str]:
    words = [word for item in listed(value) for word in re.findall(r"[^\s,;]+", str(item))]
    return [word for word in words if word.lower() != "none"]
