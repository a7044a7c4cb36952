"""Traces functions and runs their plans, route by route, without building a library."""

import functools
from dataclasses import dataclass

import torch

from aot.cuda.dispatches import dispatches_of
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.replay import Call
from aot.errors import Origin
from aot.fuse.plan import make_plan
from aot.manifest.load import parse_op
from aot.reference.check import Expected
from aot.trace.model import Returns
from aot.trace.ops import trace_op
from aot.trace.samples import sample_arguments, variant_sizes
from tests.cuda.routines import run_route


@dataclass
class Case:
    function: object
    args: dict
    sizes: tuple = ()
    samples: dict | None = None
    # Changes the drawn arguments in place.
    spoil: object = None
    allows_tf32: bool = False

    @functools.cached_property
    def traced(self):
        table = {"function": "cases:case", "args": self.args, "samples": self.samples or {}}
        return trace_op(parse_op("case", table, Origin("pyproject.toml", 1)), self.function)

    def at(self, wanted, device="cpu"):
        for variant in self.traced.variants:
            sizes = variant_sizes(self.traced, variant, wanted)
            if sizes and wanted.items() <= sizes.items():
                arguments = sample_arguments(self.traced, variant, sizes, device)
                if self.spoil:
                    self.spoil(**arguments)
                return Trial(self, variant, sizes, arguments, device)
        raise LookupError(wanted)


class Trial:
    def __init__(self, case, variant, sizes, arguments, device):
        self.case, self.variant, self.sizes = case, variant, sizes
        self.arguments, self.device = arguments, device
        self.plan = make_plan(variant.program)
        self.dispatches = list(dispatches_of(self.plan, case.allows_tf32))
        self.steps = [dispatch for dispatch in self.dispatches if not dispatch.skips]

    def call(self, arguments=None):
        captured = self.variant.program.constants
        return Call(self.plan, self.sizes, arguments or self.arguments, captured, self.device)

    @functools.cached_property
    def _expected(self):
        return Expected(self.case.traced, self.case.function, self.arguments)

    def default_routes(self, arguments=None):
        return [x for _, x in self.call(arguments).chosen(self.dispatches, Compiler([]))]

    def run(self, routes, start, arguments=None):
        """With no `start`, the routines run on the loop IR's interpreter."""
        call = self.call(arguments)
        for result in call.results:
            result.view(-1).view(torch.uint8).fill_(0x7B)
        for route in routes:
            assert call.fits(route)
            if start:
                call.prepare(route, start)()
            else:
                run_route(call, route, arguments or self.arguments)
        return (
            call.results[0] if self.case.traced.returns is Returns.ARRAY else call.results or None
        )

    def mismatch(self, routes, start):
        return self._expected.mismatch(lambda **arguments: self.run(routes, start, arguments))
