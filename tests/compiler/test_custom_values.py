"""Arithmetic on the values of a custom kernel, against Python's own."""

import numpy as np
import pytest

from tgd import AxisType, KernelInfo, Opt, OptOps, Tensor, UOp

BYTES = [0, 5, 200, 255]


def where(condition, then, otherwise):
    return condition.where(then, otherwise) if isinstance(condition, UOp) else then if condition else otherwise


EXPRESSIONS = [  # of a byte and its index
    lambda v, i: (v > 5) * 2,
    lambda v, i: (v > 5) + 1,
    lambda v, i: 1 - (v > 5) * 3,
    lambda v, i: v < 300,
    lambda v, i: v > -1,
    lambda v, i: v / 256,
    lambda v, i: v * np.float32(0.5),
    lambda v, i: abs(v),
    lambda v, i: where(v > 5, v, 0.5),
    lambda v, i: where(v > 5, -1, v),
    lambda v, i: where(v > 5, i, 0.5),
    lambda v, i: where(v > 5, 1, 2**40),
    lambda v, i: where(v > 5, i < 3, 7),
    lambda v, i: (i ^ 1) + (i >> 1) * (1 & i) + ~i,
    lambda v, i: (1 << i) + (i << 40) + (64 >> i),
    lambda v, i: i // -2 + i % -3,
]


def test_numbers_keep_their_values_and_indices_are_integers(cluster):
    def kernel(out, a):
        i = UOp.range(len(BYTES), 0)
        stores = (out[n, i].store(f(a[i], i)) for n, f in enumerate(EXPRESSIONS))
        return UOp.group(*stores).end(i).sink(KernelInfo(opts=[Opt(OptOps.UPCAST, 0, 2)]))

    out = Tensor.empty(len(EXPRESSIONS), len(BYTES), dtype="float64")
    result, _ = out.custom_kernel(Tensor(BYTES, dtype="uint8"), fxn=kernel)
    assert result.tolist() == [[f(v, i) for i, v in enumerate(BYTES)] for f in EXPRESSIONS]


def test_work_items_exchange_by_the_bits_of_their_numbers(cluster):
    def butterfly(out, a):
        item, step = UOp.range(8, 0, AxisType.LOCAL), UOp.range(3, 1, AxisType.LOOP)
        shared = UOp.placeholder((8,), a.dtype)[item].set(a[item]).after(step)
        shared = shared[item].set(shared[item] + shared[item ^ (1 << step)], end=step)
        return out[item].store(shared[item].floor()).end(item).sink()

    terms = Tensor([2**24, 1, 2, 3, 4, 5, 6, 8])
    assert Tensor.empty(8, dtype="int32").custom_kernel(terms, fxn=butterfly)[0].tolist() == [2**24 + 29] * 8


@pytest.mark.parametrize(
    ("store", "words"),
    [
        (lambda p, i: p[i].store(p[i] // 2), "IDIV takes integers"),
        (lambda p, i: p[i].store(p[i] << 1), "SHL takes integers"),
        (lambda p, i: p[i].store((p[i] > 0) - (p[i] < 0)), "SUB takes numbers"),
        (lambda p, i: p[i].store((p[i] > 0).reduce(i)), "ADD takes numbers"),
        (lambda p, i: p[i].store(p), "take an element"),
        (lambda p, i: p[i].store(p + 1), "take an element"),
        (lambda p, i: p[i].store(1, where=True), "where is a value"),
        (lambda p, i: p[i].store(p[i].bitcast("int16")), "of one size"),
        (lambda p, i: p[i].store(1).end([i]), "one by one"),
        (lambda p, i: UOp.group([p[i].store(1)]), "one by one"),
        (lambda p, i: UOp.sink(p[0].store(1), p[1].store(1)), "UOp.group"),
    ],
)
def test_what_has_no_meaning_is_refused(cluster, store, words):
    i = UOp.range(4, 0)
    with pytest.raises(TypeError, match=words):
        Tensor.empty(4).custom_kernel(fxn=lambda p: store(p, i).end(i).sink())


def test_a_division_by_zero_that_is_never_used_does_no_harm(cluster):
    def kernel(out):
        i = UOp.range(4, 0)
        return out[i].store(i // 0 + i % 0, where=out[i] > 9).end(i).sink()

    assert Tensor([1, 2, 3, 4]).custom_kernel(fxn=kernel)[0].tolist() == [1, 2, 3, 4]


def test_a_range_of_negative_extent_has_no_turns_when_it_is_split(cluster):
    def kernel(out, counts):
        i = UOp.range(4, 0)
        k = UOp.range(counts[i], 1)
        return out[i].store((k + 10).reduce(k)).end(i).sink(KernelInfo(opts=(Opt(OptOps.UNROLL, 1, 4),)))

    assert Tensor.empty(4).custom_kernel(Tensor([-5, -1, 0, 6]), fxn=kernel)[0].tolist() == [0, 0, 0, 75]
