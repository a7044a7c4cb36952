"""A pass over PTX that lets a kernel be launched while the one ahead of it still runs.

A launch takes about as long as a small kernel does, and from sm_90 on the two can overlap. The
kernel begins with a handover, before it touches memory. Triton's last parameter, which is for its
profiler, carries the bits of `Handover` in runtime/cuda_graphs.h.

It works on PTX because Triton compiles a kernel once for all architectures, and sm_80 has none of
these instructions. A function for each architecture would cost a call, since ptxas inlines none.
"""

import functools
import re
from pathlib import Path

FIRST_CAPABILITY = 90
HEADER = Path(__file__).parents[2] / "runtime" / "cuda_graphs.h"
_TARGET = re.compile(r"^\.target sm_80$", re.MULTILINE)
_HEADING = re.compile(r"\.entry \w+\([^)]*?(\w+)\s*\)[^{]*\{")
# A kernel that runs beside the one ahead has one more block, which only waits for that one. So
# whatever waits for this kernel has waited for both.
_HANDOVER = """
{{
    .reg .b64 bits, bit;
    .reg .b32 block, last;
    .reg .pred is_set, is_extra;
    ld.param.b64 bits, [{parameter}];
    setp.eq.b64 is_set, bits, 0;
    @is_set bra.uni handed_over;
    and.b64 bit, bits, {kWaits};
    setp.ne.b64 is_set, bit, 0;
    @is_set griddepcontrol.wait;
    and.b64 bit, bits, {kLetsNextStart};
    setp.ne.b64 is_set, bit, 0;
    @is_set griddepcontrol.launch_dependents;
    and.b64 bit, bits, {kLastBlockWaits};
    setp.ne.b64 is_set, bit, 0;
    mov.u32 block, %ctaid.x;
    mov.u32 last, %nctaid.x;
    sub.u32 last, last, 1;
    setp.eq.and.u32 is_extra, block, last, is_set;
    @!is_extra bra.uni handed_over;
    griddepcontrol.wait;
    ret;
handed_over:
}}
"""


def with_early_start(ptx: str) -> str:
    (heading,) = _HEADING.finditer(ptx)
    handover = _HANDOVER.format(parameter=heading[1], **_handover_bits())
    before, body = ptx[: heading.end()], ptx[heading.end() :]
    return _TARGET.sub(f".target sm_{FIRST_CAPABILITY}", before) + handover + body


@functools.cache
def _handover_bits() -> dict[str, str]:
    members = HEADER.read_text().partition("enum Handover")[2].partition("}")[0]
    return dict(re.findall(r"(\w+) = (\d+)", members))
