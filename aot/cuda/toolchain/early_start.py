"""A pass over PTX that lets a kernel be launched while the one ahead of it still runs.

A launch takes about as long as a small kernel does, and from sm_90 on the two can overlap. The
kernel begins with a handover, before it touches memory. Triton's last parameter, which is for its
profiler, carries the bits of `Handover` in runtime/cuda_graphs.h.
"""

import re

FIRST_CAPABILITY = 90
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
    and.b64 bit, bits, 1;
    setp.ne.b64 is_set, bit, 0;
    @is_set griddepcontrol.wait;
    and.b64 bit, bits, 2;
    setp.ne.b64 is_set, bit, 0;
    @is_set griddepcontrol.launch_dependents;
    and.b64 bit, bits, 4;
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
    ptx, entries = _HEADING.subn(lambda x: x[0] + _HANDOVER.format(parameter=x[1]), ptx)
    assert entries == 1
    return _TARGET.sub(f".target sm_{FIRST_CAPABILITY}", ptx)
