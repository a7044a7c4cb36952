"""The prover may fail to prove, but never proves what has a counterexample."""

import itertools
import random

from aot.ir.expr import at_least, same_index
from aot.ir.index import Size, Symbol, as_index, minimum
from aot.trace.sizes.conditions import is_met
from aot.trace.sizes.prover import implies, is_impossible, projected

M, N, K = Size("M"), Size("N"), Symbol("k")
POINTS = [
    dict(zip("MNk", x, strict=True)) for x in itertools.product(range(6), range(6), range(-4, 5))
]


def random_index(rng, depth=2):
    if not depth:
        return as_index(rng.choice([M, N, K, rng.randint(-3, 4)]))
    a, b = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    return rng.choice([a + b, a - b, a * b, a // rng.choice([2, 3, N + 1]), minimum(a, b)])


def test_proofs_and_projections_hold_at_every_point():
    rng, proofs = random.Random(0), 0
    for _ in range(150):
        relations = rng.choices([at_least, at_least, same_index], k=3)
        conditions = [each(random_index(rng), random_index(rng, 1)) for each in relations]
        witnesses = [x for x in POINTS if all(is_met(each, x) for each in conditions)]
        if is_impossible(*conditions):
            proofs += 1
            assert not witnesses
        shadow = projected(conditions, {K})
        assert K not in shadow.free
        assert all(is_met(shadow, x) for x in witnesses)
    assert proofs > 20


def test_it_knows_integers_and_products():
    assert is_impossible(same_index(2 * M, 2 * N + 1))
    assert implies([at_least(M * N, 1)], at_least(M, 1) & at_least(N, 1))
    assert implies([at_least(M, 1), at_least(N, 1)], at_least(M * N, 1))


def test_a_negated_conjunction_is_not_taken_for_itself():
    both = at_least(M, 4) & at_least(N, 4)
    assert not is_impossible(~both, at_least(3, M))
    assert is_impossible(~both, at_least(M, 4), at_least(N, 5))
