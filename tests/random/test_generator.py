"""Philox against the known answers that its authors publish with Random123."""

import pytest
import torch

from aot.ir.dtypes import DType
from aot.ir.expr import cast, load
from aot.ir.index import as_index
from aot.ir.philox import philox_2x32, philox_4x32
from aot.ir.tensor import Buffer, Interface, Program, Role, compute
from aot.reference.interpret import interpret
from aot.trace.random.eager import philox

# Counter, key and answer.
KNOWN = [
    ("0 0", "0", "ff1dae59 6cd10df2"),
    ("ffffffff ffffffff", "ffffffff", "2c3f628b ab4fd7ad"),
    ("243f6a88 85a308d3", "13198a2e", "dd7ce038 f62a4c12"),
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def _in_the_ir(counter, key):
    given = Buffer(DType.int64, (as_index(len(counter + key)),), "given", Role.ARGUMENT, None)
    words = [cast(load(given, (at,)), DType.uint64) for at in range(len(counter + key))]
    found = philox_2x32(words[:2], words[2]) if len(key) == 1 else philox_4x32(words[:4], words[4:])
    outputs = {
        Buffer(DType.int64, (), f"word{at}", Role.RESULT, None): compute((), lambda _, x=word: x)
        for at, word in enumerate(found)
    }
    program = Program(Interface((), (), (given, *outputs)), outputs)
    return [int(x) for x in interpret(program, {"given": torch.tensor(counter + key)}, {}).values()]


@pytest.mark.parametrize("generator", [_in_the_ir, philox])
@pytest.mark.parametrize("vector", KNOWN)
def test_known_answers(generator, vector):
    counter, key, answer = ([int(word, 16) for word in part.split()] for part in vector)
    assert generator(counter, key) == answer
