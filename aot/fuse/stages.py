"""One step for each stored tensor, and a home in memory for each."""

from aot.fuse.hazards import is_safe_in_place
from aot.fuse.products.find import rounded_products
from aot.fuse.storage import scatter_depths, stored_tensors
from aot.ir.control.recurrence import Recurred
from aot.ir.expr import TRUE, Expr, Load, Tensor, Unspecified, cast, load
from aot.ir.index import Axis
from aot.ir.kernel import ExternalCall, Kernel, Step, Store, filling, with_buffers
from aot.ir.node import find
from aot.ir.reduce import Component, Scan
from aot.ir.sort import KeySort
from aot.ir.tensor import (
    Buffer,
    Computed,
    Program,
    Returned,
    Role,
    Scattered,
    inputs_of,
    make_axes,
    positions,
    temporary,
)
from aot.passes.inline import Bodies, Inliner, load_from_homes
from aot.passes.narrow import narrow_float_of
from aot.passes.reindex import split_axes, store_kernel


def unfused_steps(program: Program) -> list[Step]:
    return _Stages(program).steps


def _whole(tensor: Tensor) -> Expr:
    return load(tensor, positions(make_axes("i", tensor.shape)))


def without_copies(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Computed) and isinstance(body := tensor.body, Load):
        if body.tensor.shape != tensor.shape or body is not _whole(body.tensor):
            break
        tensor = body.tensor
    return tensor


class _Stages:
    def __init__(self, program: Program) -> None:
        self._outputs = {out: without_copies(tensor) for out, tensor in program.outputs.items()}
        tensors = Program(program.interface, self._outputs).tensors()
        self._bodies = Bodies()
        stored = stored_tensors(tensors, list(self._outputs.values()), self._bodies)
        self._inline = Inliner(self._bodies, stored)
        self._homes: dict[Tensor, Buffer] = {}
        self._temporaries = 0
        self._rounded = rounded_products(program)
        # A scatter or a call takes over their memory, which must therefore have their own dtype.
        self._taken_whole = {
            source
            for x in tensors
            if not isinstance(x, Computed)
            for source in ([x.base] if isinstance(x, Scattered) else inputs_of(x))
        }
        self.steps: list[Step] = []

        # A scatter waits for all that can go before it, and so for the readers of its base.
        depths = scatter_depths(tensors)
        order = [tensor for tensor in tensors if tensor in stored]
        order.sort(key=lambda tensor: (depths[tensor], not isinstance(tensor, Scattered)))
        jobs = [(tensor, None) for tensor in order] + [(t, out) for out, t in self._outputs.items()]
        jobs.sort(key=lambda job: depths[job[0]])
        self._last_read = {
            source: at for at, job in enumerate(jobs) for source in self._sources(*job)
        }
        # An output that is already in its place has to stay there.
        self._last_read |= {
            t: len(jobs) for output, t in self._outputs.items() if t in stored or t is output
        }
        self._destinations = self._find_destinations(tensors)

        write_backs: list[Kernel] = []
        for self._now, (tensor, output) in enumerate(jobs):
            if output is None:
                self._materialize(tensor)
            elif self._homes.get(tensor, tensor) is output:
                continue
            elif output.role is Role.RESULT:
                self.steps.append(self._fill(output, _whole(tensor)))
            else:
                # Arguments change last, after every read of them. Merging removes the detour.
                staged = self._temporary(output)
                self.steps.append(self._fill(staged, _whole(tensor)))
                write_backs.append(_filled(output, _whole(staged)))
        self.steps += write_backs

    def _sources(self, tensor: Tensor, output: Buffer | None) -> list[Tensor]:
        """The tensors in memory that a job reads."""
        if output is not None:
            values = [_whole(tensor)]
        elif isinstance(tensor, Computed):
            values = [self._bodies.of(tensor)]
        elif isinstance(tensor, Scattered):
            values = [*find(Load, tensor), _whole(tensor.base)]
        elif isinstance(tensor, Recurred):
            values = [*find(Load, tensor)]
        else:
            return inputs_of(tensor)
        return [access.tensor for access in find(Load, *map(self._inline, values))]

    def _find_destinations(self, tensors: list[Tensor]) -> dict[Tensor, Buffer]:
        """The results that scatters and calls can write directly."""
        destinations = {
            tensor: output
            for output, tensor in self._outputs.items()
            if output.role is Role.RESULT and (tensor.dtype, tensor.shape) == output.fields[:2]
        }
        readers: dict[Tensor, int] = dict.fromkeys(self._outputs.values(), 1)
        for tensor in tensors:
            loaded = [x.tensor for x in find(Load, tensor)] if isinstance(tensor, Scattered) else []
            for source in inputs_of(tensor) + loaded:
                readers[source] = readers.get(source, 0) + 1
        for tensor in reversed(tensors):
            if (
                isinstance(tensor, Scattered)
                and tensor in destinations
                and readers[tensor.base] == 1
            ):
                destinations[tensor.base] = destinations[tensor]
        return {t: home for t, home in destinations.items() if not isinstance(t, Computed)}

    def _temporary(self, like: Tensor) -> Buffer:
        self._temporaries += 1
        return temporary(like.dtype, f"t{self._temporaries}", *like.shape)

    def _new_home(self, tensor: Tensor) -> Buffer:
        return self._destinations.get(tensor) or self._temporary(tensor)

    def _fill(self, buffer: Buffer, value: Expr) -> Kernel:
        return _filled(buffer, load_from_homes(self._inline(value), self._homes))

    def _materialize(self, tensor: Tensor) -> None:
        match tensor:
            case Computed(_, _, axes):
                value = load_from_homes(self._inline(self._bodies.of(tensor)), self._homes)
                dtype = self._rounded.get(tensor, tensor.dtype)
                if tensor not in self._taken_whole:
                    dtype = narrow_float_of(value) or dtype
                self._homes[tensor] = self._temporary(Tensor(dtype, tensor.shape))
                self.steps.append(_filled(self._homes[tensor], value, axes))
            case Scattered():
                self._scatter(tensor)
            case Recurred(_, _, kernel) if tensor not in self._homes:
                homes = {each: self._new_home(each) for each in tensor.siblings}
                kernel = with_buffers(kernel, dict(zip(kernel.writes, homes.values(), strict=True)))
                self.steps.append(split_axes(load_from_homes(self._inline(kernel), self._homes)))
                self._homes.update(homes.items())
            case Returned(_, _, call, outputs) if tensor not in self._homes:
                operands = tuple(
                    self._buffer(x) if isinstance(x, Tensor) else x for x in call.operands
                )
                returned = [
                    Returned(like.dtype, like.shape, call, outputs, position)
                    for position, like in enumerate(outputs)
                ]
                self._homes |= {each: self._new_home(each) for each in returned}
                if isinstance(call.callee, KeySort):
                    self._homes[tensor] = self._own_keys(inputs_of(tensor)[0])
                    operands = (self._homes[tensor], *operands[1:])
                writes = tuple(self._homes[each] for each in returned)
                self.steps.append(ExternalCall(call.callee, operands, writes))

    def _buffer(self, tensor: Tensor) -> Buffer:
        return tensor if isinstance(tensor, Buffer) else self._homes[tensor]

    def _own_keys(self, keys: Tensor) -> Buffer:
        """Memory that a sort may overwrite. Nothing else reads the keys that a call computes."""
        if not isinstance(keys, Buffer):
            return self._homes[keys]
        copy = self._temporary(keys)
        self.steps.append(_filled(copy, _whole(keys)))
        return copy

    def _scatter(self, tensor: Scattered) -> None:
        def write(home: Buffer, value: Expr) -> Kernel:
            how = tensor.mask, tensor.combine, tensor.parallel
            store = Store(home, (), tensor.index, value, *how)
            return store_kernel(load_from_homes(self._inline(store), self._homes), tensor.axes)

        home = self._reusable_home(tensor)
        if home is None or not is_safe_in_place(write(home, _placeholder(tensor))):
            home = self._new_home(tensor)
            if not isinstance(self._inline(_whole(tensor.base)), Unspecified):
                self.steps.append(self._fill(home, _whole(tensor.base)))
        kernel = write(home, tensor.value)
        if not is_safe_in_place(kernel):
            staged = self._temporary(Tensor(tensor.dtype, tuple(a.extent for a in tensor.axes)))
            value = load_from_homes(self._inline(tensor.value), self._homes)
            self.steps.append(_filled(staged, value, tensor.axes))
            kernel = write(home, load(staged, positions(tensor.axes)))
        self.steps.append(kernel)
        self._homes[tensor] = home

    def _reusable_home(self, tensor: Scattered) -> Buffer | None:
        """The base's memory, if it may be overwritten and nothing later reads it."""
        base = tensor.base
        home = base if isinstance(base, Buffer) else self._homes.get(base)
        if home is None or self._last_read[base] > self._now:
            return None
        if home.role is Role.RESULT:
            return home if self._destinations.get(tensor) is home else None
        return home if home.role is Role.TEMPORARY or home in self._outputs else None


def _placeholder(tensor: Scattered) -> Expr:
    return cast(TRUE, tensor.dtype)


def _filled(buffer: Buffer, value: Expr, axes: tuple[Axis, ...] | None = None) -> Kernel:
    """A kernel that stores the value at every element of the buffer."""
    axes = make_axes("i", buffer.shape) if axes is None else axes
    scanned = (
        value.fold.axes if isinstance(value, Component) and isinstance(value.fold, Scan) else ()
    )
    store = filling(buffer, scanned, positions(axes), cast(value, buffer.dtype))
    return store_kernel(store, [axis for axis in axes if axis not in scanned])
