"""Random bits, and values that fail the call."""

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Fault, bitcast, checked, index_value
from aot.ir.index import ravel
from aot.ir.philox import random_bits, stream_words
from aot.trace.primitives import NAMESPACE
from aot.trace.rules.build import broadcast
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.view import View, generate


def _scalar(word: Expr) -> View:
    return generate((), lambda _: bitcast(word, DType.int64))


@rule(f"{NAMESPACE}::random_bits")
def _random_bits(_: Step, like: View, seed: View, number: int) -> View:
    # Tensors of their own, so that fusion does not count their cost for each element.
    scalars = map(_scalar, stream_words(seed.load(()), number))
    stream = [bitcast(word.load(()), DType.uint64) for word in scalars]
    return generate(like.shape, lambda i: random_bits(stream, index_value(ravel(i, like.shape))))


@rule(f"{NAMESPACE}::checked")
def _checked(step: Step, values: View, ok: View) -> View:
    ok = broadcast(step.path, ok, values.shape)
    return generate(
        values.shape, lambda i: checked(values.load(i), ok.load(i), Fault.VALUE_OUT_OF_DOMAIN)
    ).typed(values.dtype)
