"""The routes of a product, and of a chain that starts with one."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import product

from aot.cuda.fused import built_for, kernel_key
from aot.cuda.products import defaults
from aot.cuda.products.attention import Attend
from aot.cuda.products.chains import Attention
from aot.cuda.products.defaults import Choice
from aot.cuda.products.matmul import Matmul
from aot.cuda.products.prepare import Preparation, prepared
from aot.cuda.products.schedule import PARTS, STEPS, Dot, TileSchedule
from aot.cuda.routes import KernelDispatch, Route, Wanted
from aot.cuda.toolchain.compile import Compiler, TooLargeError
from aot.ir.expr import FALSE, TRUE, Expr, all_of, at_least
from aot.ir.index import Index, Symbol, as_index, ceil_divide, maximum, minimum, points_in
from aot.ir.kernel import Kernel, Plan
from aot.ir.tensor import Buffer
from aot.passes.address import addressed

# The fewest steps that are worth a block of their own, and the most parts of a split fold.
_FEWEST_STEPS, _MOST_PARTS = 4, 64


class TiledDispatch(KernelDispatch):
    @property
    def key(self) -> str:
        return kernel_key(*(addressed(kernel, self._plan, False) for kernel in self.steps))

    @abstractmethod
    def choices(self, targets: Sequence[str]) -> Iterator[Choice]: ...

    @abstractmethod
    def _route(self, schedule: TileSchedule, when: Expr, target: str | None) -> Route: ...

    def route(self, schedule: TileSchedule, when: Expr = TRUE, target: str | None = None) -> Route:
        route = self._route(schedule, when, target)
        if route.condition is FALSE and not schedule.wide:  # its sizes are known to be huge
            return self._route(replace(schedule, wide=True), when, target)
        return route

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        # For each target: the calls whose sizes suit an aligned route with packed operands.
        served: dict[str | None, Expr] = {}
        choices = list(self.choices(compiler.targets))
        for choice in choices[-1:] if self.is_rare else choices:
            schedule, when = choice.schedule, choice.when
            if schedule.packed and not schedule.aligned:
                # Otherwise every call would have to bring room for the packed copies.
                when &= ~served.get(choice.target, FALSE)
            if when is FALSE:
                continue
            route = self.route(schedule, when, choice.target)
            if schedule.packed and schedule.aligned and not route.scratch:
                served[choice.target] = served.get(choice.target, FALSE) | _sizes_fit(route)
            if route.condition is not FALSE and wanted(route):
                yield from self._fitting(route, replace(choice, when=when), compiler)
                if route.depends_on_sizes_alone and _sizes_fit(route) is TRUE:
                    return

    def _fitting(self, route: Route, choice: Choice, compiler: Compiler) -> Iterator[Route]:
        """The route, or one of fewer stages if it needs too much shared memory, or else none."""
        schedule = choice.schedule
        while True:
            try:
                for launch in route.launches:
                    compiler.compile(launch.source, launch.target)
            except TooLargeError:
                if schedule.stages == 1:
                    if choice.when is TRUE and schedule.wide:
                        raise
                    return
                stages = schedule.stages - (not schedule.tile_stores)
                schedule = replace(schedule, stages=stages, tile_stores=False)
                route = self.route(schedule, choice.when, choice.target)
            else:
                yield route
                return

    def _tuned(self, schedule: TileSchedule, when: Expr, target: str) -> list[Route]:
        if schedule.native and not any(x.name == target for x in defaults.NATIVE):
            return []
        route = self.route(schedule, when, target if schedule.native else None)
        return [built_for(target, route)]

    def _defaults(self) -> list[TileSchedule]:
        targets = [x.name or "sm_80" for x in (defaults.HOPPER, defaults.PORTABLE)]
        return [choice.schedule for choice in self.choices(targets)]


def _sizes_fit(route: Route) -> Expr:
    pairs = (pair for launch in route.launches for pair in launch.multiples.items())
    return route.condition & all_of(*(at_least(0, index % by) for index, by in pairs))


class MatmulDispatch(TiledDispatch):
    def __init__(
        self,
        position: int,
        kernels: Sequence[Kernel],
        private: Set[Buffer],
        plan: Plan,
        matmul: Matmul,
    ) -> None:
        super().__init__(position, kernels, private, plan)
        self.matmul = matmul

    @property
    def shape(self) -> tuple[Index, Index]:
        return points_in((*self.matmul.batch, *self.matmul.rows)), points_in(self.matmul.columns)

    def choices(self, targets: Sequence[str]) -> Iterator[Choice]:
        return defaults.default_dots(self.matmul, targets)

    def _route(self, schedule: TileSchedule, when: Expr, target: str | None) -> Route:
        assert isinstance(schedule, Dot)
        preparation = Preparation(self._plan, self.steps, schedule)
        flat = prepared(self.matmul, schedule, preparation)
        symbols: dict[Symbol, Index] = {}
        if schedule.split:  # by sizes alone, so that every GPU gives the same bits
            matmul = self.matmul.transposed if schedule.transposed else self.matmul
            tiles = defaults.tile_count(matmul, schedule.rows, schedule.columns)
            steps = ceil_divide(flat.depth.extent, schedule.depth * schedule.unroll)
            blocks = 2 * defaults.LARGE_BLOCKS if schedule.packed else defaults.SMALL_BLOCKS
            each = maximum(ceil_divide(steps * tiles, blocks), _FEWEST_STEPS)
            symbols = {STEPS: each, PARTS: ceil_divide(steps, each)}
        lowered = schedule.lower(flat, target, self._in_place)
        return preparation.route(lowered, when, symbols, self._in_place)

    def candidates(self, rows: int, length: int) -> list[str]:
        found = []
        for dot in self._defaults():
            assert isinstance(dot, Dot)
            found += [dot, replace(dot, depth=2 * dot.depth, stages=max(dot.stages - 1, 1))]
            if dot.packed and dot.columns >= 64:
                halved = replace(dot, columns=dot.columns // 2, warps=4, stages=3)
                found += [replace(halved, persistent=False), replace(dot, persistent=False)]
            if dot.transposed and not dot.packed:
                found.append(replace(dot, rows=2 * dot.rows, depth=dot.depth // 2))
        return [str(x) for x in dict.fromkeys(found) if not x.wide]

    def routes(self, schedule: str, when: Expr, target: str) -> list[Route]:
        return self._tuned(Dot.parse(schedule), when, target)


class AttentionDispatch(TiledDispatch):
    def __init__(
        self,
        position: int,
        kernels: Sequence[Kernel],
        private: Set[Buffer],
        plan: Plan,
        attention: Attention,
    ) -> None:
        super().__init__(position, kernels, private, plan)
        self.attention = attention

    @property
    def takes_every_call(self) -> bool:
        """It does not if a head's size is not known to fit a tile."""
        depth, width = defaults.head_sizes(self.attention)[-1]
        fits = at_least(depth, points_in(self.attention.scores.summed))
        return fits & at_least(width, points_in(self.attention.widths)) is TRUE

    @property
    def shape(self) -> tuple[Index, Index]:
        scores = self.attention.scores
        return points_in((*scores.batch, *scores.rows)), self.attention.key.extent

    def choices(self, targets: Sequence[str]) -> Iterator[Choice]:
        return defaults.default_attends(self.attention, targets)

    def _route(self, schedule: TileSchedule, when: Expr, target: str | None) -> Route:
        assert isinstance(schedule, Attend)
        preparation = Preparation(self._plan, self.steps, schedule)
        lowered = schedule.lower(self.attention, preparation, target, self._in_place)
        symbols: dict[Symbol, Index] = {}
        if schedule.split:
            scores, keys = self.attention.scores, self.attention.key.extent
            tiles = points_in(scores.batch) * ceil_divide(points_in(scores.rows), schedule.rows)
            wanted = as_index(defaults.SMALL_BLOCKS) // maximum(tiles, 1)
            most = minimum(keys // (_FEWEST_STEPS * schedule.columns), _MOST_PARTS)
            symbols = {PARTS: maximum(minimum(wanted, most), 1)}
        return preparation.route(lowered, when, symbols, self._in_place)

    def candidates(self, rows: int, length: int) -> list[str]:
        found = []
        for default in (x for x in self._defaults() if not x.wide):
            shapes = [(default.rows, 4)] if default.split else [(64, 4), (128, 8)]
            for (tile, warps), keys, stages in product(shapes, (32, 64, 128), (2, 3)):
                found.append(replace(default, rows=tile, columns=keys, warps=warps, stages=stages))
        return [str(x) for x in dict.fromkeys(found)]

    def routes(self, schedule: str, when: Expr, target: str) -> list[Route]:
        return self._tuned(Attend.parse(schedule), when, target)
