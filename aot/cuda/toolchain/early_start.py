"""A pass over PTX that lets a kernel be launched while the one ahead of it still runs.

A launch takes about as long as a small kernel does. From sm_90 on the two can overlap: the kernel
first waits for the one ahead to end, and then lets the next one be launched. It touches no memory
before that, so the order of all accesses stays the same.
"""

import re

FIRST_CAPABILITY = 90
_TARGET = re.compile(r"^\.target sm_80$", re.MULTILINE)
_BODY = re.compile(r"\.entry [^{]*\{")


def with_early_start(ptx: str) -> str:
    handover = "\n\tgriddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;"
    ptx, entries = _BODY.subn(lambda heading: heading[0] + handover, ptx)
    assert entries == 1
    return _TARGET.sub(f".target sm_{FIRST_CAPABILITY}", ptx)
