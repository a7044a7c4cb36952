"""Finds the routes of a model's equal layers once, over stand-ins for their buffers."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from aot.cuda.arguments import Argument, Offset, buffers_of
from aot.cuda.dispatches import chain_dispatch, kernel_dispatch
from aot.cuda.nodes import Descriptor
from aot.cuda.products.formats import Precision
from aot.cuda.routes import Dispatch, KernelDispatch, Launch, Route, Wanted
from aot.cuda.toolchain.compile import Compiler
from aot.ir.derived import rebound
from aot.ir.index import Index, Symbol, as_index
from aot.ir.kernel import Chain, Kernel, Plan
from aot.ir.tensor import Buffer
from aot.passes.stand_ins import with_stand_ins


class Layers:
    def __init__(self, plan: Plan, allows_tf32: bool, compiler: Compiler, wanted: Wanted) -> None:
        self._plan, self._compiler, self._wanted = plan, compiler, wanted
        self._precision = Precision.of(plan, allows_tf32)
        self._routes = functools.cache(self._find_routes)

    def default_routes(self, dispatch: Dispatch) -> list[Route]:
        if not isinstance(dispatch, KernelDispatch):
            return list(dispatch.default_routes(self._compiler, self._wanted))
        stand_ins = with_stand_ins(dispatch.steps)
        private, unrounded = (
            frozenset(new for old, new in stand_ins.buffers.items() if old in buffers)
            for buffers in (dispatch.private, self._precision.unrounded)
        )
        precision = replace(self._precision, unrounded=unrounded)
        actual = {new: old for old, new in stand_ins.buffers.items()}
        layers: dict[Symbol, Index] = {
            size: as_index(layer) for size, layer in stand_ins.layers.items()
        }
        return [
            replace(
                route,
                launches=tuple(_given(launch, actual) for launch in route.launches),
                symbols={**route.symbols, **layers},
            )
            for route in self._routes(stand_ins.kernels, private, precision, dispatch.is_rare)
        ]

    def _find_routes(
        self,
        steps: tuple[Kernel, ...],
        private: frozenset[Buffer],
        precision: Precision,
        is_rare: bool,
    ) -> list[Route]:
        dispatch = (
            kernel_dispatch(0, steps[0], self._plan, precision)
            if len(steps) == 1
            else chain_dispatch(
                Chain(0, steps[0].outer[:-1], steps, private), self._plan, precision
            )
        )
        assert dispatch
        dispatch.is_rare = is_rare
        return list(dispatch.default_routes(self._compiler, self._wanted))


def _given(launch: Launch, actual: Mapping[Buffer, Buffer]) -> Launch:
    def given(argument: Argument) -> Argument:
        match argument:
            case Buffer():
                return rebound(argument, actual)
            case Offset(buffer, elements):
                return Offset(rebound(buffer, actual), elements)
            case Descriptor(buffer):
                return Descriptor(rebound(buffer, actual), *argument.fields[1:])
        return argument

    stood_for: dict[Buffer | Symbol, Buffer | Index] = {
        buffer: rebound(buffer, actual) for buffer in buffers_of(launch.arguments)
    }
    return replace(launch, arguments=tuple(map(given, launch.arguments)), stood_for=stood_for)
