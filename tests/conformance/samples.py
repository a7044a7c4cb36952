"""PyTorch's OpInfo samples for the ops in ops.txt, each as a function and an op table."""

import functools
import itertools
import random
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_OPINFOS = "torch.testing._internal.common_methods_invocations"
# A name for each dimension, one for all those of a size, or fixed sizes.
OWN_NAMES, SHARED_NAMES, NO_NAMES = range(3)


@functools.cache
def groups():
    """The ops' names, by the heading that they stand under."""
    blocks = (Path(__file__).parent / "ops.txt").read_text().split("# ")[1:]
    return {heading: names.split() for heading, _, names in (x.partition("\n") for x in blocks)}


@functools.cache
def infos():
    """Each op's OpInfos: one for every variant."""
    from torch.testing._internal.common_methods_invocations import op_db

    names = [name for group in groups().values() for name in group]
    return {name: [info for info in op_db if info.name == name] for name in names}


def dtypes_of(name):
    supported = {dtype for info in infos()[name] for dtype in info.supported_dtypes("cpu")}
    return [dtype for dtype in DTYPES if getattr(torch, dtype) in supported]


@dataclass
class Sample:
    op: str
    dtype: str
    # Its place among the op's samples of this dtype.
    number: int
    function: object
    arguments: dict

    def __str__(self):
        return f"{self.op}:{self.dtype}:{self.number}"

    def runs_eagerly(self):
        try:
            with warnings.catch_warnings(action="ignore"):
                self.function(*(x.clone() for x in self.arguments.values()))
        except Exception:
            return False
        return True

    def namings(self):
        """The ways to name its dimensions, the most general first."""
        return [OWN_NAMES] * (len(self.arguments) == 1) + [SHARED_NAMES, NO_NAMES]

    def table(self, naming, written=(), general=False):
        """Sizes 0 and 1 are fixed. Unless `general`, the others are required to be at least 2,
        which saves building variants that the sample does not run."""
        names = {}

        def dimension(at, size):
            if naming == NO_NAMES or size < 2:
                return str(size)
            return names.setdefault((size, at if naming == OWN_NAMES else 0), f"D{len(names)}")

        args = {
            name: f"{x.dtype}[{', '.join(itertools.starmap(dimension, enumerate(x.shape)))}]"
            + "!" * (name in written)
            for name, x in self.arguments.items()
        }
        return {
            "function": self.function,
            "args": args,
            "sizes": [{name: size for (size, _), name in names.items()}],
            "require": [] if general else [f"{name} >= 2" for name in names.values()],
        }


def samples_of(name, dtype):
    torch.manual_seed(0)
    random.seed(0)
    kind, found = getattr(torch, dtype), []
    with warnings.catch_warnings(action="ignore"):
        for info in infos()[name]:
            if kind in info.supported_dtypes("cpu"):
                found += [
                    _as_function(info.op, x)
                    for x in info.sample_inputs_func(info, "cpu", kind, False)
                ]
        return [
            Sample(name, dtype, number, function, arguments)
            for number, (function, arguments) in enumerate(found)
        ]


def _unseeded(operation, *args, **kwargs):
    return operation(*args, **kwargs)


def _as_function(operation, sample):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        # OpInfo seeds torch round each random op, and a built op takes its seed as an argument.
        with mock.patch(f"{_OPINFOS}.wrapper_set_seed", _unseeded):
            return operation(*args, **kwargs)

    return function, {f"t{n}": leaves[at].detach() for n, at in enumerate(places)}


def seeded(count, seed=0, dtypes=DTYPES, only=None):
    """About so many samples, spread evenly over the groups, and in each over its ops."""
    rng = random.Random(seed)
    queues = [rng.sample(names, len(names)) for names in groups().values()]
    order = sorted(((at + 0.5) / len(q), name) for q in queues for at, name in enumerate(q))
    order = [x for x in order if not only or x[1] in only]
    chosen = []
    for at in range(count):
        name = (
            order[at % len(order)][1] if count >= len(order) else order[at * len(order) // count][1]
        )
        possible = [dtype for dtype in dtypes_of(name) if dtype in dtypes]
        if possible and (candidates := samples_of(name, rng.choice(possible))):
            shuffled = rng.sample(candidates, len(candidates))
            chosen += itertools.islice(filter(Sample.runs_eagerly, shuffled), 1)
    return chosen
