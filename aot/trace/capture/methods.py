"""The few torch functions that must be caught before they reach the dispatcher."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from aot.ir.index import ZERO, Axis, Index, ravel
from aot.ir.node import substitute
from aot.ir.tensor import LEADING
from aot.manifest.forms import LEADING_RANK
from aot.trace.capture.autograd import NeedsAutograd, trace_backward, trace_grad
from aot.trace.capture.combiners import trace_reduce, trace_scan
from aot.trace.capture.composites import (
    ADAPTIVE_MAX_POOLS,
    DIFFERENTIABLE_FORMS,
    adaptive_max_pool,
)
from aot.trace.capture.dataflow import Dataflow
from aot.trace.capture.layers import LAYERS
from aot.trace.capture.lists import (
    has_symbols,
    lists_tensors,
    numbers_in,
    tensor_of,
    with_lists_joined,
)
from aot.trace.capture.loops import LOOPS
from aot.trace.capture.quantiles import QUANTILES, quantile
from aot.trace.capture.queries import Queries
from aot.trace.capture.shapes import WatchedShape, hides_rank, unwatched
from aot.trace.capture.subscripts import assigned_as_copy, with_places_selected
from aot.trace.case import leading_dim
from aot.trace.counted.segments import segment_reduce
from aot.trace.eager import folds
from aot.trace.random.distributions import dropout
from aot.trace.record.arguments import leaves, mapped
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.record.unsupported import assigns_data, reads_a_value
from aot.trace.refusal import is_asked_by_torch, is_authors, refuse

_FOLDS: dict[object, Callable[..., Any]] = {folds.reduce: trace_reduce, folds.scan: trace_scan}
_LAYOUT = {"stride", "storage_offset", "data_ptr", "untyped_storage", "storage", "__dlpack__"}
_ON_GPU = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0)}
_CASTS = {"to", "type", "type_as", "bfloat16"}
# With the rank that each is for.
_CHANNELS_LAST = {torch.channels_last: 4, torch.channels_last_3d: 5}
_VALUES = {"tolist", "numpy", "__array__"}
# Torch reads the tensors in a list of numbers with no op that the tracer sees. It does so inside
# the first of these, and through the second in `torch.Tensor([x])` and its kin.
_TAKING_LISTS = {
    "tensor",
    "as_tensor",
    "asarray",
    "new_tensor",
    "new",
    "__getitem__",
    "__setitem__",
}
_READING = {"__float__", "__int__", "__index__", "__bool__", "data_ptr", "__dlpack__"}
_PRINTING = {"__repr__", "__format__"}

_DIFFERENTIATING: dict[object, Callable[..., Any]] = {
    torch.autograd.grad: trace_grad,
    torch.autograd.backward: trace_backward,
    torch.Tensor.backward: trace_backward,
}

_aten = torch.ops.aten


def _needs_autograd(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if function in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
        return all((*args[1:], *kwargs.values()))
    return function in _DIFFERENTIATING or bool(kwargs.get("requires_grad"))


def _is_authors_call(function: Any) -> bool:
    """Of the function that the mode has been handed."""
    handing_over = (handle_torch_function.__code__, getattr(function, "__code__", None))
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename != __file__ and frame.f_code not in handing_over:
            return is_authors(frame)
    return False


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _pool(op: Any, input: Any, *ordered: Any, return_indices: bool = False, **named: Any) -> Any:
    def fitted(name: str, value: Any) -> Any:
        if name not in ("kernel_size", "stride", "padding", "dilation"):
            return value
        return [] if value is None else numbers_in(value)

    names = [formal.name for formal in op._schema.arguments[1:]]
    settings = dict(zip(names, ordered, strict=False)) | named
    return op, (input,), {name: fitted(name, value) for name, value in settings.items()}


_FROM_NUMBERS: dict[object, Callable[..., torch.Tensor]] = {
    torch.tensor: tensor_of,
    torch.as_tensor: tensor_of,
    torch.asarray: tensor_of,
    torch.Tensor.new_tensor: lambda x, data, dtype=None, **_: tensor_of(data, dtype or x.dtype),
}

# Functions whose argument parser would pin a run-time number, as calls of their ATen ops.
_UNPARSED: dict[object, Callable[..., Any]] = {
    torch.linspace: lambda start, end, steps, **rest: (
        _aten.linspace.default,
        (start, end, steps),
        rest,
    ),
    **{
        getattr(F, name): functools.partial(_pool, getattr(_aten, name).default)
        for name in (f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3))
    },
    torch.Tensor.unfold: lambda *args, **kwargs: (_aten.unfold.default, args, kwargs),
    F.one_hot: lambda tensor, num_classes: (_aten.one_hot.default, (tensor, num_classes), {}),
    F.group_norm: lambda input, num_groups, weight, bias, eps: (
        _aten.group_norm.default,
        (input, num_groups, weight, bias, eps),
        {},
    ),
}


def _batched(left: torch.Tensor, right: torch.Tensor) -> list[torch.Tensor]:
    """Torch multiplies a matrix by a batch in one of two ways, by whether it requires grad."""
    return [
        left.expand(*right.shape[:-2], -1, -1).clone() if left.ndim == 2 < right.ndim else left,
        right,
    ]


class Methods(TorchFunctionMode):
    def __init__(self, tracer: Tracer, queries: Queries) -> None:
        super().__init__()
        self.tracer = tracer
        self.queries = queries
        self.dataflow = Dataflow()
        self.saw_combiner = self.saw_hook = self.saw_rank = False
        self.is_comparing_states = False
        # Whether a `...` is traced as one dimension, so that the ranks are not the real ones.
        self._is_flat = (
            LEADING.name in tracer.path.sizes and LEADING_RANK.name not in tracer.path.sizes
        )

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        args = [*map(unwatched, args)]
        kwargs = {key: unwatched(value) for key, value in (kwargs or {}).items()}
        self.tracer.numbers.has_open_loan = False
        try:
            found = self._call(function, args, kwargs)
        except Exception:  # which the author may catch, as from x.size(5)
            self._note_rank()
            raise
        if self._is_flat and hides_rank([*given, *tree_leaves(given)], tree_leaves(found)):
            self._note_rank()
        self.dataflow.note(function, (args, kwargs), found)
        return found

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in _TAKING_LISTS:
            *args, kwargs = map(self._with_weights_traced, (*args, kwargs))
        if name in _READING and not isinstance(args[0], Traced):
            self.tracer.weights.check_fixed(args[0])
        if name in _PRINTING and (shown := self._with_weights_traced(args[:1])[0]) is not args[0]:
            return getattr(shown, name)(*args[1:], **kwargs)
        if function in _FOLDS:
            self.saw_combiner = True
            with self:
                return _FOLDS[function](self.tracer, *args)
        if function in LOOPS:
            with self:
                return LOOPS[function](self.tracer, *args, **kwargs)
        if function in LAYERS:
            with self:
                return LAYERS[function](*args, **kwargs)
        if function is torch._assert_async:
            return self.tracer.check_at_call(args[0])
        if not self.tracer.has_autograd and _needs_autograd(function, args, kwargs):
            raise NeedsAutograd
        if function in _DIFFERENTIATING:
            with self:
                return _DIFFERENTIATING[function](self.tracer, *args, **kwargs)
        self.saw_hook |= name == "register_hook"
        given = [*args, *kwargs.values()]
        if isinstance(function, HigherOrderOperator):
            raise refuse(
                f"{name} is not supported", "Use torch.cond, aot.loop, aot.recur or aot.scan."
            )
        if name == "cuda" or any(map(_is_gpu, given if name == "to" else [kwargs.get("device")])):
            raise refuse("this names a device, and an op runs on any", "Write x.device.")
        if function in _FROM_NUMBERS and (has_symbols(given) or lists_tensors(*given)):
            return _FROM_NUMBERS[function](*args, **kwargs)
        if function is torch.segment_reduce and self._varies(given):
            return segment_reduce(*args, **kwargs)
        if function in QUANTILES and self._varies(given):
            return quantile(name == "nanquantile", *args, **kwargs)
        if function is F.dropout and has_symbols(given):
            return dropout(*args, **kwargs)
        if function in _UNPARSED and has_symbols(given):
            op, ordered, keywords = _UNPARSED[function](*args, **kwargs)
            if not any(isinstance(x, Traced) and x.requires_grad for x in ordered):
                with _disable_current_modes():
                    return self.tracer.__torch_dispatch__(op, (), ordered, keywords)
        if self.is_comparing_states and name in ("matmul", "__matmul__") and len(args) == 2:
            args = _batched(*args)
        if function in ADAPTIVE_MAX_POOLS:
            return adaptive_max_pool(self.tracer.__torch_dispatch__, name, *args, **kwargs)
        if function is F.pad and isinstance(kwargs.get("value"), torch.SymInt):
            kwargs = {**kwargs, "value": kwargs["value"].__sym_float__()}  # eager takes a double
        if name in _VALUES:
            if isinstance(value := args[0], Traced):
                if value.known is None:
                    raise reads_a_value(name)
                value = value.known.value
            self.tracer.weights.check_fixed(value)
            with _disable_current_modes():
                values = function(value, *args[1:], **kwargs)
            if isinstance(values, np.ndarray):
                values.flags.writeable = False  # the trace would miss a write into it
                if isinstance(args[0], Traced):
                    self.tracer.writes.arrays.note_export(values, args[0].traced.storage)
            return values
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise assigns_data()
        if args and isinstance(args[0], Traced):
            if name in _LAYOUT and not is_asked_by_torch():
                raise refuse(
                    f"{name} depends on memory layout, and arguments may have any",
                    "Leave the layout to the compiler: use shapes, and index the tensor.",
                )
            if name == "is_contiguous":
                return self._asked_if_contiguous(function, *args, **kwargs)
            if name in _CASTS:  # one that changes nothing never reaches the dispatcher
                self.tracer.roundings.ask_for(args[0].traced)
            if name == "contiguous":
                return self._contiguous(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            args = (
                *with_places_selected(self.tracer, args[0], with_lists_joined(args[1])),
                *args[2:],
            )
            if name == "__setitem__" and assigned_as_copy(*args):
                return None
        with self.tracer.running_torch() if inspect.isfunction(function) else nullcontext():
            if self.tracer.has_autograd:
                function = DIFFERENTIABLE_FORMS.get(function, function)
            count = self.tracer.op_count
            is_autocasting = torch.is_autocast_enabled("cpu")
            with self.tracer.autocasting(is_autocasting), self.tracer.path.calling(name):
                found = function(*args, **kwargs)
        if args and self._is_captured_itself(found, args[0]):
            return args[0]  # a module may store it again, as in `self.h = self.h.to(x.device)`
        ran_no_op = self.tracer.op_count == count
        return self._answer(function, args[0], found) if args and ran_no_op else found

    def _with_weights_traced(self, value: Any) -> Any:
        """A list with a stand-in for each weight in it that `load` replaces."""

        def is_weight(item: Any) -> bool:
            is_captured = isinstance(item, torch.Tensor) and not isinstance(item, Traced)
            return is_captured and bool(self.tracer.weights.names_of(item))

        if torch.is_tensor(value) or not any(map(is_weight, leaves(value))):
            return value
        return mapped(lambda item: self.tracer.adopt(item) if is_weight(item) else item, value)

    def _is_captured_itself(self, found: Any, subject: Any) -> bool:
        if not (isinstance(found, Traced) and torch.is_tensor(subject)) or isinstance(
            subject, Traced
        ):
            return False
        return any(alias() is self.tracer.adopt(subject) for alias in found.same_objects)

    def _varies(self, arguments: Sequence[Any]) -> bool:
        tensors = map(self.tracer.adopt, filter(torch.is_tensor, arguments))
        return has_symbols(arguments) or any(x.known is None for x in tensors)

    def _answer(self, function: Any, subject: Any, found: Any) -> Any:
        """A call that ran no op, and gives something else than its own tensors, is a query."""
        is_property = getattr(function, "__name__", "") == "__get__"
        is_value = found is not None and not any(map(torch.is_tensor, tree_leaves(found)))
        if not (
            isinstance(subject, Traced) and (is_property or is_value) and _is_authors_call(function)
        ):
            return found
        name = (function.__self__ if is_property else function).__name__
        found = self.queries.answer(name, found, subject.argument, subject.dtype.is_floating_point)
        shape = subject.traced.shape
        if not self._is_flat or ((dim := leading_dim(shape)) is None and subject.argument):
            return found
        if isinstance(found, torch.Size):
            return WatchedShape(found, 0 if dim is None else len(shape) - dim - 1, self._note_rank)
        self.saw_rank |= name in ("ndim", "dim", "ndimension", "names")
        return found

    def _note_rank(self) -> None:
        self.saw_rank = True

    def _asked_if_contiguous(
        self, function: Any, x: Traced, memory_format: Any = torch.contiguous_format
    ) -> bool:
        answer = self._is_contiguous(x, memory_format)
        order = [*range(x.traced.rank)]
        if _CHANNELS_LAST.get(memory_format) == len(order):
            order.append(order.pop(1))
        elif memory_format in _CHANNELS_LAST:
            return answer
        if _is_authors_call(function):
            self.tracer.writes.aliasing.rely_on_density(x.traced, order, answer)
        return answer

    def _is_contiguous(self, x: Traced, memory_format: Any) -> bool:
        if answer := x.example.is_contiguous(memory_format=memory_format):
            self.tracer.writes.aliasing.note(
                x.traced, x.traced, memory_format not in _CHANNELS_LAST
            )
        return answer

    def _contiguous(self, x: Traced, memory_format: Any = torch.contiguous_format) -> Traced:
        if self._is_contiguous(x, memory_format):
            return x
        copy = self.tracer.adopt(x.clone(memory_format=memory_format))
        self.tracer.writes.aliasing.note(x.traced, copy.traced, memory_format not in _CHANNELS_LAST)
        return copy  # type: ignore[no-any-return]


class GpuMethods(Methods):
    """For a launcher of Triton kernels, whose tensors seem to be on a GPU, and have strides."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if args and isinstance(args[0], Traced):
            if name == "__get__" and function.__self__.__name__ in _ON_GPU:  # type: ignore[attr-defined]
                return _ON_GPU[function.__self__.__name__]  # type: ignore[attr-defined]
            if name == "cuda":
                return args[0]
            if name == "stride":
                strides = tuple(map(self.tracer.numbers.integer, layout_of(args[0])[1]))
                dims = (*args[1:], *(kwargs or {}).values())
                return strides[dims[0]] if dims else strides
        keywords = {key: _off_gpu(value) for key, value in (kwargs or {}).items()}
        return super().__torch_function__(function, types, [*map(_off_gpu, args)], keywords)


def _off_gpu(value: Any) -> Any:
    return "cpu" if _is_gpu(value) else value


def layout_of(tensor: Traced) -> tuple[Index, list[Index]]:
    """The offset and strides in its storage, which is row-major."""
    view, example = tensor.traced, tensor.example
    tensor.tracer.writes.aliasing.rely_on_layout(view.storage)
    axes = [Axis(f"i{dim}", extent + 1) for dim, extent in enumerate(view.shape)]
    offset = ravel(view.locate(axes), view.storage.tensor.shape)
    strides = [stride for axis in axes if (stride := offset.stride(axis)) is not None]
    ours = [tensor.tracer.path.example(stride) for stride in strides]
    each = zip(ours, example.stride(), example.shape, strict=False)
    if len(ours) < view.rank or any(a != b and n > 1 and example.numel() for a, b, n in each):
        raise refuse(
            "this tensor's layout in memory is not that of a row-major array, nor of a view of one",
            "Call .contiguous() on it, or make it with torch.empty.",
        )
    return substitute(offset, dict.fromkeys(axes, ZERO)), strides
