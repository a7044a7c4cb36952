"""Custom ops that are bound to the author's C++."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._library.simple_registry import singleton
from torch._ops import OpOverload

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Tensor, cast
from aot.ir.tensor import Call, Returned, compute
from aot.trace import schema
from aot.trace.dtypes import convert
from aot.trace.refusal import refuse
from aot.trace.tensors.view import View

_SCALARS = {"int": DType.int64, "float": DType.float64, "bool": DType.bool}


def shape_function(op: OpOverload) -> Callable[..., Any]:
    """The op's fake implementation, which makes empty outputs."""
    name = schema.custom_name(op)
    fake: Callable[..., Any] | None = singleton.find(name).fake_impl.kernel
    if fake is None:
        raise refuse(
            f"nothing says what shapes {name} returns",
            "Give it a fake implementation, with torch.library.register_fake.",
        )
    return fake


def in_memory(view: View) -> Tensor:
    """The contents in their own dtype, however narrow, for code that is not ours."""
    tensor = view.as_tensor()
    if tensor.dtype is view.dtype:
        return tensor
    return compute(view.shape, lambda index: cast(view.load(index), view.dtype))


def call_extern(op: OpOverload, arguments: Sequence[Any], outputs: Sequence[View]) -> list[View]:
    name = schema.custom_name(op)

    def operand(formal: Any, value: Any) -> Tensor | Expr:
        if isinstance(value, View):
            return in_memory(value)
        if str(formal.type) not in _SCALARS:
            raise refuse(
                f"{name} takes {formal.name} as {formal.type}, which an extern cannot",
                "An extern takes tensors, int, float and bool.",
            )
        return convert(value, _SCALARS[str(formal.type)])

    call = Call(name, tuple(map(operand, op._schema.arguments, arguments)))
    forms = tuple(Tensor(output.dtype, output.shape) for output in outputs)
    return [View.of(Returned(x.dtype, x.shape, call, forms, at)) for at, x in enumerate(forms)]
