"""Calls to the author's own C++."""

from aot.cpu.tiers import Tier
from aot.emit.cxx import FrameLayout
from aot.emit.writer import Writer
from aot.ir.kernel import ExternalCall
from aot.manifest.model import Extern


def write_extern_call(
    declarations: Writer,
    run: Writer,
    call: ExternalCall,
    extern: Extern,
    frame: FrameLayout,
    tier: Tier,
) -> None:
    raise NotImplementedError
