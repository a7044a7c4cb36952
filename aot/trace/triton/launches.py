"""Captures the launches of the author's own Triton kernels, with no GPU."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from aot.errors import AuthorError
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Parameter, Tensor, at_least, const
from aot.ir.index import ONE, Index, as_index
from aot.ir.launch import Candidate, Described, Pointer, TritonLaunch
from aot.ir.node import find
from aot.ir.printer import index_text
from aot.ir.tensor import LEADING, Call, Returned
from aot.manifest.table import suggestion
from aot.trace.capture.disguise import plain_number
from aot.trace.capture.methods import layout_of
from aot.trace.record.externs import in_memory
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.refusal import current_line, refuse
from aot.trace.sizes.conditions import solve, symbols_of
from aot.trace.sizes.numbers import SYMBOLIC, Number
from aot.trace.sizes.path import MAX_PINNED_VALUES, Path
from aot.trace.tensors.view import Storage, View
from aot.trace.triton.constexprs import may_vary
from aot.trace.triton.gpu import EXAMPLE_GPU, Gpu
from aot.trace.triton.stores import stored_parameters

# Triton's own limit on the elements of a block.
_LARGEST_BLOCK = 1 << 20
# The options that reach Triton's passes, the assembler or the launch.
_APPLIED_OPTIONS = frozenset(
    """
    num_warps num_ctas num_stages maxnreg debug sanitize_overflow enable_fp_fusion sched4reg
    enable_reflect_ftz extern_libs ptx_options launch_cooperative_grid launch_pdl
    default_dot_input_precision allowed_dot_input_precisions max_num_imprecise_acc_default
    supported_fp8_dtypes deprecated_fp8_dot_operand_dtypes
    """.split()  # noqa: SIM905
)


class Launches:
    def __init__(self, tracer: Tracer, gpu: Gpu) -> None:
        self._tracer = tracer
        self._gpu = gpu
        self._unseen_by_autograd: AuthorError | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        import triton
        from triton.runtime import Autotuner, JITFunction
        from triton.tools.tensor_descriptor import TensorDescriptor

        def check_descriptor(descriptor: Any, check: Any = TensorDescriptor.__post_init__) -> None:
            """All but the array's address, which only a call can check."""
            base = descriptor.base
            descriptor.base = SimpleNamespace(dtype=base.dtype, data_ptr=lambda: 0)
            check(descriptor)
            descriptor.base = base

        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
            if warmup:  # which only compiles
                return
            _Launch(self._tracer).record(kernel, grid, args, kwargs)
            if not _is_in_autograd_function():
                self._unseen_by_autograd = AuthorError(
                    "this launch is outside any autograd.Function",
                    "Move it into one, or give it one of its own.",
                    current_line(),
                )

        rounding = functools.partial(_next_power_of_2, self._tracer, triton.next_power_of_2.fn)
        with (
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(Autotuner, "run", launch),
            mock.patch.object(triton.next_power_of_2, "fn", rounding),
            mock.patch.object(TensorDescriptor, "__post_init__", check_descriptor),
            self._gpu.answering(),
        ):
            yield

    def check_differentiable(self) -> None:
        """Autograd would take what a bare launch stores for a constant."""
        if self._unseen_by_autograd:
            raise self._unseen_by_autograd


def _is_in_autograd_function() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is torch.autograd.Function.apply.__code__ for frame, _ in frames)


def _next_power_of_2(tracer: Tracer, original: Any, number: Any) -> Any:
    """Forks at each power, so that each gets a variant."""
    size, path = tracer.numbers.lowered(number), tracer.path
    if not isinstance(size, Index):
        return original(size)
    if solve([*path.given, *path.guards, at_least(size, _LARGEST_BLOCK + 1)], path.sizes):
        name = symbols_of(size)[0].name
        raise refuse(
            f"next_power_of_2 needs a kernel for each of its values, and {name} has no bound",
            f'Add one of at most {_LARGEST_BLOCK}, as in require = ["{name} <= 65536"].',
        )
    power = original(path.example(size))
    path.holds(at_least(power, size))
    path.holds(at_least(size, power // 2 + 1))
    return power


def _configurations(
    kernel: Any, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The kernel under its decorators, with the keywords that they add."""
    from triton.runtime import Autotuner, Heuristics

    if isinstance(kernel, Autotuner):
        configs = kernel.configs
        if kernel.early_config_prune and len(configs) > 1:  # the others may be wrong at these sizes
            named = dict(zip(kernel.arg_names, args, strict=False))
            configs = kernel.early_config_prune(configs, named, **kwargs)
        if not configs:
            raise ValueError("early_config_prune leaves no config")
        for config in configs:
            if config.pre_hook:
                raise refuse(
                    "a config's pre_hook cannot be compiled", "Do its work in the launcher."
                )
            yield from _configurations(kernel.fn, args, {**kwargs, **config.all_kwargs()})
    elif isinstance(kernel, Heuristics):
        keywords = dict(kwargs)
        for name, heuristic in kernel.values.items():
            keywords[name] = heuristic(dict(zip(kernel.arg_names, args, strict=False)) | keywords)
        yield from _configurations(kernel.fn, args, keywords)
    else:
        yield kernel, dict(kwargs)


def _reference(kernel: Any) -> str:
    module = sys.modules[kernel.fn.__module__]
    for name, value in vars(module).items():
        while value is not kernel and type(value).__module__.startswith("triton.runtime"):
            value = getattr(value, "fn", None)
        if value is kernel:
            return f"{module.__name__}:{name}"
    raise refuse(
        f"the kernel {kernel.fn.__name__} cannot be imported",
        "Define it at its module's top level.",
    )


class _Launch:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # Each storage that the kernel is given, whole. One that it stores into is an output.
        self.read: dict[Storage, View] = {}
        self.written: dict[Storage, View] = {}
        self._recast: dict[tuple[Storage, object], Storage] = {}

    def record(self, decorated: Any, grid: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        configurations = list(_configurations(decorated, args, kwargs))
        kernel, keywords = configurations[0]
        for name, given in self._bound(kernel, args, keywords).items():
            value = self.tracer.adopt(given.base) if _is_descriptor(given) else given
            if isinstance(value, Traced) and name in stored_parameters(kernel):
                self._prepare_write(value.traced)
                if value.traced.bits:
                    cause = f"the kernel stores into {name}, which is a view as another dtype"
                    raise refuse(cause, "Pass the tensor itself, and bitcast in the kernel.")
                self.written[value.traced.storage] = _whole(value.traced)
        candidates = tuple(self._candidate(kernel, grid, args, x) for _, x in configurations)
        self.read |= {x: view for x, view in self.written.items() if x.tensor is not x.blank}
        initial = tuple([*self.read].index(x) if x in self.read else None for x in self.written)
        self.tracer.writes.note_reads(self.read.values())
        launch = TritonLaunch(_reference(kernel), kernel.cache_key, candidates, initial)
        call = Call(launch, tuple(map(in_memory, self.read.values())))
        forms = tuple(Tensor(view.dtype, view.shape) for view in self.written.values())
        for at, (storage, form) in enumerate(zip(self.written, forms, strict=True)):
            storage.tensor = Returned(form.dtype, form.shape, call, forms, at)
        self.tracer.note_origin(list(self.written.values()))

    def _prepare_write(self, view: View) -> None:
        tracer, home = self.tracer, view.storage.home
        # The launcher means to write into what `contiguous` gave it, at some sizes not a copy.
        if (
            home
            and home not in tracer.writes.writable
            and tracer.writes.aliasing.was_left_uncopied(view.storage)
        ):
            tracer.writes.expendable.add(home)
        tracer.writes.prepare(view)

    def _bound(self, kernel: Any, args: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: x for name, x in keywords.items() if name in kernel.arg_names}
        bound = inspect.signature(kernel.fn).bind(*args, **given)
        bound.apply_defaults()
        return {name: self.tracer.adopt(value) for name, value in bound.arguments.items()}

    def _candidate(
        self, kernel: Any, grid: Any, args: Any, keywords: Mapping[str, Any]
    ) -> Candidate:
        bound = self._bound(kernel, args, keywords)
        fixed = [x.name for x in kernel.params if x.is_constexpr or bound[x.name] is None]
        bound |= {name: _unwrapped(bound[name]) for name in fixed}
        fixed = [name for name in fixed if not _is_left_to_run_time(kernel, name, bound[name])]
        bound |= {name: _constant(kernel, name, bound[name]) for name in fixed}
        extents = [
            self.tracer.numbers.lowered(x) for x in (grid(bound) if callable(grid) else grid)
        ]
        if len(extents) > 3 or not all(isinstance(x, int | Index) for x in extents):
            raise refuse("a grid is not one to three integers", "Divide with triton.cdiv or //.")
        options = {name: x for name, x in keywords.items() if name not in bound}
        if kernel.debug:
            options["debug"] = True
        _check_options(kernel, options)
        return Candidate(
            (*map(as_index, extents), ONE, ONE)[:3],  # type: ignore[arg-type]
            tuple(
                (name, self._argument(name, x)) for name, x in bound.items() if name not in fixed
            ),
            tuple((name, bound[name]) for name in fixed),
            tuple((name, _constant(kernel, name, x)) for name, x in options.items()),
        )

    def _argument(self, name: str, value: Any) -> Pointer | Described | Index | Expr:
        if _is_descriptor(value):
            return self._described(name, value)
        if isinstance(value, Traced):
            storage = value.traced.storage
            if value.traced.bits:  # the kernel may be given the storage in its own dtype too
                storage = self._recast.setdefault((storage, value.traced.dtype), replace(storage))
            if storage not in self.written:
                self.read.setdefault(storage, _whole(value.traced))
            group = self.written if storage in self.written else self.read
            return Pointer(group is self.written, [*group].index(storage), layout_of(value)[0])
        match self.tracer.numbers.lowered(value):
            case bool(flag):
                return const(flag, DType.bool)
            case float(number):
                return const(number, DType.float64)
            case int(number):
                return as_index(number)
            case Index() | Expr() as number:
                return number
        raise refuse(
            f"the kernel's argument {name} is a {type(value).__name__}",
            "Pass tensors, numbers and None, or mark the parameter tl.constexpr.",
        )

    def _described(self, name: str, given: Any) -> Described:
        if getattr(given, "round_f32_to_tf32", False):
            cause = f"the descriptor {name} rounds to TF32, which cannot be applied ahead of time"
            raise refuse(cause, "Leave the option out.")
        base = self._argument(name, self.tracer.adopt(given.base))
        assert isinstance(base, Pointer)
        shape, strides = (
            tuple(as_index(self.tracer.numbers.lowered(x)) for x in numbers)  # type: ignore[arg-type]
            for numbers in (given.shape, given.strides)
        )
        tile = tuple(int(extent) for extent in given.block_shape)
        return Described(base, shape, strides, tile, given.padding == "nan")


def _is_descriptor(value: object) -> bool:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return isinstance(value, TensorDescriptor)


def _check_options(kernel: Any, options: Mapping[str, object]) -> None:
    from triton.backends.nvidia.compiler import CUDAOptions

    known = [*kernel.arg_names, *CUDAOptions.__dataclass_fields__]
    for name, value in options.items():
        if name not in known:
            cause = f"{kernel.fn.__name__} has no parameter or option `{name}`"
            raise refuse(cause, suggestion(name, known))
        if name not in _APPLIED_OPTIONS and value not in (None, getattr(CUDAOptions, name, None)):
            cause = f"the option {name} of {kernel.fn.__name__} cannot be applied ahead of time"
            raise refuse(cause, "Leave it out.")


def _whole(view: View) -> View:
    stored = view.bits[0] if view.bits else view.dtype
    return View(view.storage, stored, view.storage.tensor.shape).reinterpreted(view.dtype)


def _constant(kernel: Any, name: str, value: Any) -> object:
    """Each value that a size may give a constexpr is a path of its own."""
    value = _unwrapped(value)
    if isinstance(value, SYMBOLIC):
        try:
            return plain_number(value)
        except AuthorError:
            raise _too_many_values(kernel, name, value.node) from None
    if callable(value) or isinstance(value, torch.Tensor):
        raise refuse(
            f"the constexpr {name} of {kernel.fn.__name__} is not a plain value",
            "Pass a number or a string, and branch on it.",
        )
    return value


def _unwrapped(value: Any) -> Any:
    return getattr(value, "value", value) if type(value).__name__ == "constexpr" else value


def _too_many_values(kernel: Any, name: str, number: Number) -> AuthorError:
    kind = "constexpr" if name in kernel.arg_names else "option"
    subject = f"the {kind} {name} of {kernel.fn.__name__}"
    if reals := find(Parameter, number.value):
        return refuse(
            f"{subject} depends on the run-time float {reals[0].name}",
            f"Move {reals[0].name} from `args` to `constants`, with a list of its values.",
        )
    sizes = [x.name for x in symbols_of(number.value)]
    if unsettled := [x for x in sizes if x in EXAMPLE_GPU]:
        return refuse(
            f"{subject} depends on {unsettled[0]}, which is known only at run time",
            "Make it an ordinary parameter, or choose among a few values with `if`.",
        )
    if LEADING.name in sizes:
        first = "Name the dimensions of `...` in `args`, and list"
        sizes = ["M" if x == LEADING.name else x for x in sizes]
    else:
        first = "List"
    examples = {"M": number.path.sizes.get(LEADING.name)} | number.path.sizes
    listed = ", ".join(f'"{x} == {examples[x]}"' for x in sizes)
    value = f" is {index_text(number.value)}, and" if number.is_int() else ""
    return refuse(
        f"{subject}{value} takes more than {MAX_PINNED_VALUES} values, each a kernel of its own",
        f"{first} the sizes that you need, as in require = [{listed}], or with `in (...)`.",
    )


def _is_left_to_run_time(kernel: Any, name: str, value: Any) -> bool:
    """An integer constexpr is, if `require` allows it many values and the kernel cannot tell."""
    if not isinstance(value, torch.SymInt) or not may_vary(kernel, name):
        return False
    path = value.node.path
    try:
        Path(path.sizes, path.given, path.optimistic).pin(value.node.value)
    except AuthorError:
        return True
    return False
