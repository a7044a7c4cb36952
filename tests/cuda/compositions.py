"""Every composition of up to three integer primitives, on a GPU, by each of Triton's assemblers.

    python -m tests.cuda.compositions compile FOLDER --architecture sm_90
    python -m tests.cuda.compositions run FOLDER

Compiling needs no GPU and running needs no assembler, so the two may be on different machines.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import json
import lzma
import random
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from aot.cuda.emit.source import Source
from aot.cuda.toolchain.compile import PTX, Compiled, Compiler, assemble, assemblers_for
from aot.cuda.toolchain.workers import in_workers
from aot.cuda.tune.device import Device
from aot.store.cache import Cache, default_cache_folder


def _divisor(b):
    """Neither 0 nor -1."""
    return (b | 3) ^ 2


def _count(b):
    return b & (8 * b.itemsize - 1)


def _remainder(a, b):
    return np.fmod(a, _divisor(b))


# Each one's Triton, and its NumPy.
PRIMITIVES = {
    "neg": ("-{0}", lambda a: -a),
    "abs": ("tl.abs({0})", lambda a: abs(a)),
    "not": ("~{0}", lambda a: ~a),
    "add": ("{0} + {1}", lambda a, b: a + b),
    "sub": ("{0} - {1}", lambda a, b: a - b),
    "mul": ("{0} * {1}", lambda a, b: a * b),
    "min": ("tl.minimum({0}, {1})", lambda a, b: np.minimum(a, b)),
    "max": ("tl.maximum({0}, {1})", lambda a, b: np.maximum(a, b)),
    "and": ("{0} & {1}", lambda a, b: a & b),
    "or": ("{0} | {1}", lambda a, b: a | b),
    "xor": ("{0} ^ {1}", lambda a, b: a ^ b),
    "shl": ("{0} << ({1} & last_bit)", lambda a, b: a << _count(b)),
    "shr": ("{0} >> ({1} & last_bit)", lambda a, b: a >> _count(b)),
    "div": ("{0} // (({1} | three) ^ two)", lambda a, b: (a - _remainder(a, b)) // _divisor(b)),
    "rem": ("{0} % (({1} | three) ^ two)", _remainder),
    "eq": ("({0} == {1}).to({type})", lambda a, b: (a == b).astype(a.dtype)),
    "ne": ("({0} != {1}).to({type})", lambda a, b: (a != b).astype(a.dtype)),
    "lt": ("({0} < {1}).to({type})", lambda a, b: (a < b).astype(a.dtype)),
    "le": ("({0} <= {1}).to({type})", lambda a, b: (a <= b).astype(a.dtype)),
    "select": ("tl.where({0} != zero, {1}, {2})", lambda a, b, c: np.where(a != 0, b, c)),
}
_COMMUTATIVE = {"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"}
DTYPES = ("int32", "int16", "int8", "uint8", "uint32", "int64")
# Unless told to do all, a dtype has every pair, and the triples of these.
_FUSED = ("neg", "abs", "sub", "min", "max", "lt")
_TRIPLES = {"int32": [x for x in PRIMITIVES if x not in ("div", "rem")]}

# Triton takes time quadratic in the number of stores.
_PER_KERNEL = 50
_INPUTS = 20
_LANES, _BLOCKS = 128, 16
_POINTS = _LANES * _BLOCKS


def _arity(name):
    return PRIMITIVES[name][1].__code__.co_argcount


@functools.cache
def shapes(count, names):
    """Trees of so many primitives, with None for each leaf. Mirror images count once."""
    if not count:
        return [None]
    found = {}
    for name in names:
        for split in itertools.product(range(count), repeat=_arity(name)):
            if sum(split) == count - 1:
                for operands in itertools.product(*(shapes(n, names) for n in split)):
                    key = sorted(operands, key=repr) if name in _COMMUTATIVE else operands
                    found.setdefault((name, *key), (name, *operands))
    return list(found.values())


def _names_in(tree):
    if not isinstance(tree, tuple | list):
        return []
    return [tree[0], *(name for operand in tree[1:] for name in _names_in(operand))]


def _risk(shape):
    """One composition at risk fences its whole kernel, which would hide a risk that was missed."""
    counts = collections.Counter(_names_in(shape))
    negates = counts["neg"] + counts["abs"] > 0
    return negates, negates and counts["abs"] + max(counts["min"], counts["max"]) > 1


def _with_leaves(shape, rng, taken):
    """Inputs that no other composition has combined so: a shared value would not be fused."""
    if shape is None:
        return rng.randrange(_INPUTS)
    for _ in range(20):
        operands = [_with_leaves(x, rng, set(taken)) for x in shape[1:]]
        key = shape[0], frozenset(operands)
        if key not in taken and len(set(operands)) == len(operands):
            break
    if shape[0] in _COMMUTATIVE:
        rng.shuffle(operands)
    tree = (shape[0], *operands)
    taken.update(_keys(tree))
    return tree


def _keys(tree):
    inner = [key for x in tree[1:] if isinstance(x, tuple) for key in _keys(x)]
    return [(tree[0], frozenset(tree[1:])), *inner]


def batches(dtype, triples, pairs=tuple(PRIMITIVES)):
    rng = random.Random(dtype)
    every = [*shapes(1, pairs), *shapes(2, pairs), *shapes(3, tuple(triples))]
    rng.shuffle(every)
    for _, group in itertools.groupby(sorted(every, key=_risk), _risk):
        group = list(group)
        for start in range(0, len(group), _PER_KERNEL):
            taken = set()
            yield [_with_leaves(x, rng, taken) for x in group[start : start + _PER_KERNEL]]


def _text(tree, dtype):
    if isinstance(tree, int):
        return f"x{tree}"
    operands = (_text(x, dtype) for x in tree[1:])
    return f"({PRIMITIVES[tree[0]][0].format(*operands, type=f'tl.{dtype}')})"


def _value(tree, inputs):
    if isinstance(tree, int):
        return inputs[tree]
    return PRIMITIVES[tree[0]][1](*(_value(x, inputs) for x in tree[1:]))


def source_of(trees, dtype):
    bits = np.iinfo(dtype).bits
    constants = {"zero": 0, "two": 2, "three": 3, "last_bit": bits - 1}
    # Results are widened, since a narrow store would hide a wrong sign.
    widening = ".to(tl.int32)" * (bits < 32)
    lines = [
        f"at = tl.program_id(0) * {_LANES} + tl.arange(0, {_LANES})",
        "loaded, stored = inputs + at, outputs + at",
        *(f"{name} = tl.full([{_LANES}], {n}, tl.{dtype})" for name, n in constants.items()),
        *(f"x{n} = tl.load(loaded + {n * _POINTS})" for n in range(_INPUTS)),
        *(
            f"tl.store(stored + {n * _POINTS}, {_text(tree, dtype)}{widening})"
            for n, tree in enumerate(trees)
        ),
    ]
    kinds = (f"*{dtype[0]}{bits}", f"*{dtype[0]}{bits}" if bits >= 32 else "*i32")
    parameters = ("inputs", kinds[0], 16), ("outputs", kinds[1], 16)
    return Source("", parameters, "\n".join(lines), _LANES // 32)


def _compile_one(file, trees, dtype, architecture):
    compiler = Compiler([PTX], Cache(default_cache_folder() / "cuda"))
    ptx = compiler.compile(source_of(trees, dtype)).images[PTX]
    images = {"the driver": ptx}
    for assembler in assemblers_for(architecture):
        flags = [f"--gpu-name={architecture}", "--fmad=false"]
        cubin, _, _ = assemble(ptx.decode().rstrip("\0"), assembler, flags)
        images["ptxas {}.{}".format(*assembler.version)] = cubin
    images = {name: image.decode("latin-1") for name, image in images.items()}
    kernel = {"dtype": dtype, "trees": trees, "images": images}
    file.write_bytes(lzma.compress(json.dumps(kernel).encode(), preset=1))
    return b"dynamic_smem_size" in ptx


def compile_into(folder, architecture, jobs=1, dtypes=DTYPES, triples=None, **pairs):
    folder.mkdir(parents=True, exist_ok=True)
    work = [
        (trees, dtype)
        for dtype in dtypes
        for trees in batches(dtype, triples or _TRIPLES.get(dtype, _FUSED), **pairs)
    ]
    tasks = [
        functools.partial(_compile_one, folder / f"{at:04}.json.xz", *x, architecture)
        for at, x in enumerate(work)
    ]
    fenced = sum(is_fenced for _, is_fenced in in_workers(tasks, jobs))
    count = sum(len(trees) for trees, _ in work)
    print(f"{count} compositions in {len(work)} kernels, of which {fenced} have fences")


@functools.cache
def _inputs(dtype):
    """Small numbers, which tie, the extremes, and numbers of any width."""
    rng, info, shape = np.random.default_rng(0), np.iinfo(dtype), (_INPUTS, _POINTS)
    extremes = np.array([info.min, info.min + 1, info.max - 1, info.max, 0, 1], dtype)
    kinds = [
        rng.integers(-2, 3, shape).astype(dtype),
        rng.integers(-40, 40, shape).astype(dtype),
        rng.choice(extremes, shape),
        rng.integers(info.min, info.max, shape, dtype, endpoint=True),
    ]
    is_mixed = np.arange(_POINTS) % 2
    return np.choose(np.where(is_mixed, rng.integers(4, size=shape), is_mixed.cumsum() % 4), kinds)


def _as_tensor(array):
    """Signed, which every version of torch can move."""
    return torch.from_numpy(array.view(f"i{array.itemsize}"))


def run_folder(folder, device, place="cuda", without=()):
    """Prints what is wrong, and gives the counts of right and wrong compositions, by assembler."""
    counts = collections.defaultdict(collections.Counter)
    for file in sorted(folder.glob("*.json.xz")):
        kernel = json.loads(lzma.decompress(file.read_bytes()))
        dtype, trees = kernel["dtype"], kernel["trees"]
        inputs = _inputs(dtype)
        with np.errstate(all="ignore"):
            expected = np.stack([_value(tree, inputs) for tree in trees])
        expected = expected.astype(np.int32) if expected.itemsize < 4 else expected
        given, plain = _as_tensor(inputs).to(place), source_of(trees, dtype)
        for assembler in sorted(kernel["images"].keys() - set(without)):
            # The device keeps one function for each source.
            source = dataclasses.replace(plain, functions=f"# {assembler}\n")
            image = kernel["images"][assembler].encode("latin-1")
            try:
                device.load(source, Compiled("kernel", _LANES, 0, False, {PTX: image}, {}))
            except RuntimeError as error:  # a driver that is older than the assembler
                counts[assembler][f"not run, since {error}"] += len(trees)
                continue
            outputs = _as_tensor(~expected).to(place)
            device.start(types.SimpleNamespace(source=source), (_BLOCKS, 1, 1), [given, outputs])
            found = outputs.cpu().numpy().view(expected.dtype)
            for tree, ours, right in zip(trees, found, expected, strict=True):
                wrong = np.flatnonzero(ours != right)
                counts[assembler]["wrong" if len(wrong) else "right"] += 1
                if len(wrong) and counts[assembler]["wrong"] <= 15:
                    at = wrong[0]
                    formula = _at_point(tree, inputs[:, at])
                    print(f"{assembler}, {dtype}: {formula} is {ours[at]}, not {right[at]}")
    return {assembler: dict(count) for assembler, count in counts.items()}


def _at_point(tree, values):
    if isinstance(tree, int):
        return str(values[tree])
    return f"{tree[0]}({', '.join(_at_point(x, values) for x in tree[1:])})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["compile", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--all", action="store_true", help="every triple, in every dtype")
    parser.add_argument("--triples", nargs="+", choices=PRIMITIVES, help="the triples of these")
    parser.add_argument("--no-fences", action="store_true", help="to see the test fail")
    parser.add_argument("--no-ptx", action="store_true", help="leave out the driver's assembler")
    given = parser.parse_args()
    if given.action == "run":
        counts = run_folder(given.folder, Device(PTX), without=["the driver"] * given.no_ptx)
        print(json.dumps(counts, indent=2))
        sys.exit(not counts or any("wrong" in count for count in counts.values()))
    if given.no_fences:
        mock.patch("aot.cuda.toolchain.compile.has_risky_negation", lambda _: False).start()
        mock.patch("aot.cuda.toolchain.compile._own_digest", lambda: "no fences").start()
    triples = tuple(PRIMITIVES) if given.all else given.triples
    compile_into(given.folder, given.architecture, given.jobs, given.dtypes, triples)


if __name__ == "__main__":
    main()
