"""Calls to the author's own C++."""

from collections.abc import Mapping

from aot.cpu.emit.types import element_type
from aot.cpu.target import Target
from aot.emit.cxx import FrameLayout
from aot.emit.writer import Writer
from aot.ir.dtypes import DType, Kind
from aot.ir.expr import TRUE, Expr, Load, load
from aot.ir.index import ONE, ZERO
from aot.ir.kernel import ExternalCall, Kernel, Step, Store
from aot.ir.tensor import Buffer, temporary
from aot.manifest.model import Extern

_TYPE_CODES = {
    Kind.BOOL: "kDLBool",
    Kind.SIGNED: "kDLInt",
    Kind.UNSIGNED: "kDLUInt",
    Kind.FLOAT: "kDLFloat",
}
_NARROW_CODES = {
    DType.bfloat16: "kDLBfloat",
    DType.float8_e4m3fn: "kDLFloat8_e4m3fn",
    DType.float8_e5m2: "kDLFloat8_e5m2",
}


def with_scalars_computed(call: ExternalCall, tag: str) -> list[Step]:
    """The call, after a kernel that works out its scalar operands. It loads them from there."""
    operands: list[Buffer | Expr] = []
    stores = []
    for at, operand in enumerate(call.operands):
        if isinstance(operand, Expr):
            cell = temporary(operand.dtype, f"{tag}.scalar{at}", ONE)
            stores.append(Store(cell, (), (ZERO,), operand, TRUE, None))
            operand = load(cell, (0,))
        operands.append(operand)
    loading = ExternalCall(call.callee, tuple(operands), call.writes)
    return [Kernel((), tuple(stores)), loading] if stores else [call]


def write_extern_call(
    declarations: Writer,
    run: Writer,
    call: ExternalCall,
    externs: Mapping[str, Extern],
    frame: FrameLayout,
    target: Target,
) -> None:
    assert isinstance(call.callee, str), "only a GPU's program launches Triton kernels"
    extern = externs[call.callee]
    types, arguments = [], []
    with run.block():
        for at, operand in enumerate((*call.operands, *call.writes)):
            if isinstance(operand, Buffer):
                shape = ", ".join(map(frame.index, operand.shape))
                run.line(f"Contiguous<{len(operand.shape)}> array{at}{{{{{shape}}}}};")
                dtype = operand.dtype
                code = _NARROW_CODES.get(dtype, _TYPE_CODES[dtype.kind])
                types.append("const DLTensor*" if at < len(call.operands) else "DLTensor*")
                arguments.append(
                    f"array{at}.describe({frame.pointer(operand)}, {{{code}, {dtype.bits}, 1}})"
                )
            else:
                assert isinstance(operand, Load) and isinstance(operand.tensor, Buffer)
                types.append("bool" if operand.dtype is DType.bool else element_type(operand.dtype))
                arguments.append(f"*static_cast<{types[-1]}*>({frame.pointer(operand.tensor)})")
        function = f"{extern.symbol}_{target.name}"
        declarations.line(f'extern "C" int {function}({", ".join(types)}, const aot_call*);')
        with run.block("const auto call = [&](const aot_call* context)", "};"):
            run.line(f"return {function}({', '.join(arguments)}, context);")
        run.line(f'if (uint32_t faults = call_extern("{extern.symbol}", call)) return faults;')
