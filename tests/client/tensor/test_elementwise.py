import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.reference import Case, agrees_with_torch, assert_same, floats, integers

from tgd import Tensor, dtypes

EDGES = np.array([0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, -3, 6, 100, -100, math.inf, -math.inf, math.nan], np.float32)
ORDINARY = floats(16, low=-3, high=3)
MIXED = np.concatenate([EDGES, ORDINARY])  # a multiple of the vector width, which halves the code to build
FINITE = np.concatenate([EDGES[:13], ORDINARY, ORDINARY[:3]])
LEFT, RIGHT = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))

MATH = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sqrt rsqrt
erf sigmoid floor ceil trunc round abs neg square reciprocal relu"""
ACTIVATIONS = "relu6 leaky_relu hardtanh hardsigmoid hardswish elu celu selu silu softplus logsigmoid mish softsign"

test_functions = agrees_with_torch(
    {name: Case([MIXED], operator.methodcaller(name)) for name in MATH.split()}
    | {name: Case([FINITE], operator.methodcaller(name), getattr(F, name)) for name in ACTIVATIONS.split()}
    | {
        "gelu": Case([FINITE], lambda x: x.gelu(), lambda x: F.gelu(x, approximate="tanh")),
        "exact gelu": Case([FINITE], lambda x: x.gelu("none"), F.gelu),
        "quick gelu": Case([FINITE], lambda x: x.quick_gelu(), lambda x: x * (1.702 * x).sigmoid()),
        "sign": Case([MIXED], lambda x: x.sign()),
        "tests": Case([MIXED], lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.logical_not()), has_gradient=False),
        "clamp": Case([FINITE], lambda x: x.clamp(min=-1, max=1.5)),
        "clamp keeps nan": Case([MIXED], lambda x: x.clamp(-1, 1.5), has_gradient=False),
        "of integers": Case([integers(16, low=1)], lambda x: (x.sqrt(), x.floor(), x / 2, x**3, 2**x, x.sign())),
        "float64": Case([floats(7, dtype=np.float64)], lambda x: (x * 0.1).exp().tanh(), rtol=1e-13, atol=0),
    }
)

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)

test_two_operands = agrees_with_torch(
    {name: Case([LEFT, RIGHT], getattr(operator, name)) for name in ("add", "sub", "mul")}
    | {
        "div": Case([LEFT, RIGHT], operator.truediv),
        "maximum": Case([LEFT, RIGHT], lambda a, b: a.maximum(b)),
        "minimum": Case([LEFT, RIGHT], lambda a, b: a.minimum(b)),
        "pow": Case([LEFT, RIGHT], operator.pow, has_gradient=False),
        "pow's gradient": Case([np.abs(FINITE[:11]), FINITE[:11]], operator.pow),
        "fixed powers": Case([MIXED], lambda x: (x**2, x**3, x**-1, x**0.5, x**0, x**1.7, 2**x)),
        "mod": Case([LEFT, RIGHT], lambda a, b: (a % b, a.fmod(b), a // b), has_gradient=False),
        "mod's gradient": Case([floats(16, low=-9, high=9), floats(16, low=1)], operator.mod),
        "floor division is exact": Case([np.float32([1, 6, -1])], lambda x: x // 0.1, has_gradient=False),
        "atan2": Case([floats(16), floats(16)], lambda a, b: a.atan2(b)),
        "clamp by tensors": Case(
            [LEFT, RIGHT], lambda a, b: (a.clamp(b), a.clamp(None, b), a.clamp(math.nan)), has_gradient=False
        ),
        "a negative power's gradient": Case([MIXED], lambda x: x**-2),
        "copysign": Case([floats(16), floats(16)], lambda a, b: a.copysign(b)),
        "logaddexp": Case([LEFT, RIGHT], lambda a, b: a.logaddexp(b), has_gradient=False),
        "logaddexp's gradient": Case([FINITE, FINITE[::-1].copy()], lambda a, b: a.logaddexp(b)),
        "comparisons": Case([LEFT, RIGHT], lambda a, b: [test(a, b) for test in COMPARISONS], has_gradient=False),
        "isclose": Case([LEFT, RIGHT], lambda a, b: a.isclose(b + 1e-9), has_gradient=False),
        "broadcasting": Case([floats(3, 1, 5), floats(4, 1), floats()], lambda a, b, c: a * b - c),
        "reflected": Case([MIXED], lambda x: (2 - x, 2 / x, 0 - x, 1 / x, x * 0)),
        "where": Case([floats(4, 5), floats(5)], lambda a, b: (a > 0).where(a, b), lambda a, b: a.where(a > 0, b)),
        "masked_fill": Case([floats(4, 5)], lambda x: x.masked_fill(x > 0, -math.inf)),
        "lerp": Case([floats(5), floats(5), floats(5)], lambda a, b, w: a.lerp(b, w)),
        "logic": Case(
            [LEFT > 0, RIGHT > 0],
            lambda a, b: (a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a.maximum(b), a + 1),
            int32=(8,),
        ),
        "empty": Case([floats(0, 3), floats(3)], operator.mul),
    }
)

INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_integer_extremes_behave_as_in_numpy(cluster, name):
    limits = np.iinfo(name)
    values = np.array([limits.min, limits.min + 1, 0, 1, 2, 7, limits.max - 1, limits.max], name)
    values = np.concatenate([values, np.array([-1, -7, 31]).astype(name)])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))  # 121: vectors, and a scalar tail

    def everything(a, b, library):
        arithmetic = [a + b, a - b, a * b, -a, a // b, a % b, a // 7, a % 7, abs(a)]
        return [*arithmetic, a & b, a | b, a ^ b, ~a, a << 3, a >> 3, a << b, a >> b, library.maximum(a, b)]

    with np.errstate(all="ignore"):
        expected = np.stack([*everything(a, b, np), (a < b).astype(name)])
    x, y = Tensor(a), Tensor(b)
    got = [*everything(x, y, Tensor), (x < y).cast(name)]
    # Four to a kernel.
    got = [Tensor.stack(*got[at : at + 4]) for at in range(0, len(got), 4)]
    assert_same(Tensor.cat(*got), expected)


def test_division_can_round_toward_zero(cluster):
    a, b = integers(40), integers(40, low=1) * np.resize([1, -1], 40).astype(np.int32)
    assert_same(Tensor(a).idiv(Tensor(b)), torch.tensor(a).div(torch.tensor(b), rounding_mode="trunc"))
    assert_same(Tensor(a).fmod(Tensor(b)), np.fmod(a, b))


def test_integer_powers_wrap(cluster):
    base, power = integers(16), integers(16, low=-2, high=40)
    assert_same(Tensor(base) ** Tensor(power), torch.tensor(base) ** torch.tensor(power))


TORCH_TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("first", TORCH_TYPES)
def test_types_mix_as_in_torch(cluster, first):
    def both(name, shape):
        return Tensor.ones(shape, dtype=name), torch.ones(shape, dtype=getattr(torch, name))

    ours, theirs = both(first, (2,))
    for second in TORCH_TYPES:
        for shape in ((2,), ()):
            other, reference = both(second, shape)
            assert f"torch.{(ours * other).dtype}" == str((theirs * reference).dtype)
    assert f"torch.{(ours * 2.5).dtype}" == str((theirs * 2.5).dtype)
    assert (ours * 2).dtype == ("int32" if first == "bool" else first)


def test_types_have_their_short_names(cluster):
    for name in ("half", "float", "double", "short", "int", "long"):
        assert f"torch.{getattr(dtypes, name)}" == str(getattr(torch, name))
    assert (dtypes.default_float, dtypes.default_int) == (Tensor(1.0).dtype, Tensor(1).dtype)
    with pytest.raises(AttributeError, match="always float32"):
        dtypes.default_float = dtypes.half
    x = Tensor([1.5])
    assert_same(x.astype(np.int8), np.float32([1.5]).astype(np.int8))
    assert x.astype(dtypes.float, copy=False) is x is not x.astype(dtypes.float)


def test_casts_agree_with_numpy(cluster):
    source = np.array([0, 1, 2.75, 100.5, -1.5, -100, 0.3, 127] * 2 + [3.5], np.float32)
    pairs = [("float32", name) for name in [*INTEGER_TYPES[:7], "bool", "float16", "bfloat16", "float64"]]
    pairs += [
        ("int8", "uint64"),
        ("int64", "uint8"),
        ("bool", "float16"),
        ("bfloat16", "int16"),
        ("float16", "bfloat16"),
    ]
    arrays = [source.astype(getattr(dtypes, old).dtype) for old, _ in pairs]
    got = [Tensor(array).cast(new) for array, (_, new) in zip(arrays, pairs)]
    Tensor.realize(*got)
    for tensor, array, (_, new) in zip(got, arrays, pairs):
        wide = array.astype(np.int64) if new.startswith("uint") else array
        assert tensor.numpy().tobytes() == wide.astype(getattr(dtypes, new).dtype).tobytes()


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_round_to_nearest_even(cluster, name):
    kind = getattr(torch, name)
    source = np.concatenate(
        [EDGES, floats(4096) * 1e3, floats(64) * 1e-6, np.float32([1 + 2**-8, 1 + 2**-11, 7e4, 3.4e38])]
    )
    ours, theirs = Tensor(source).cast(name), torch.tensor(source).to(kind)
    assert_same(ours, theirs, rtol=0, atol=0)
    assert_same(ours * ours + ours * 0.1, theirs * theirs + theirs * 0.1, rtol=0, atol=0)


def test_bitcast_changes_the_last_axis_between_sizes(cluster):
    array = floats(3, 4)
    for name in ("int32", "uint8", "float16", "int64"):
        assert Tensor(array).bitcast(name).numpy().tobytes() == array.tobytes()
        assert Tensor(array).bitcast(name).shape == array.view(name).shape


def test_comparison_with_a_number_outside_the_type(cluster):
    assert (Tensor(np.uint8([0, 255])) < 300).tolist() == [True, True]
    assert (Tensor(np.uint8([0, 255])) == -1).tolist() == [False, False]


def test_python_numbers_are_not_narrowed_unnoticed(cluster):
    small, wide = Tensor(np.uint8([200])), Tensor(np.zeros(2))
    wide[:] = [0.1, 0.2]
    got = [
        Tensor.full(1, 2**40),
        small.bool().where(2**40, 0),
        small.minimum(300),
        small % 256,
        Tensor(np.uint64([2**63])) > -1,
    ]
    assert [*(tensor.item() for tensor in got), *wide.tolist()] == [2**40, 2**40, 200, 200, True, 0.1, 0.2]
    assert f"{Tensor(1.0):.2f} {Tensor([1e8]).lerp(1, 1.0):.0f} {0.2 in wide}" == "1.00 1 True"


@pytest.mark.parametrize("number", [256, -256, 1e10, -math.inf, math.nan, np.int64(300)])
def test_a_number_that_is_stored_has_to_fit(cluster, number):
    x = Tensor(np.uint8([1, 2]))
    for store in (
        x.full_like,
        x.assign,
        lambda value: x.masked_fill(x > 1, value),
        lambda value: x.pad((1, 1), value=value),
        lambda value: x.scatter(0, x - 1, value),
        lambda value: x.__setitem__(0, value),
    ):
        with pytest.raises(ValueError, match="does not fit uint8"):
            store(number)
    assert x.masked_fill(x > 1, -1).tolist() == [1, 255]


def test_a_bound_has_to_fit_only_if_it_can_be_the_result(cluster):
    x = Tensor(np.uint8([1, 200]))
    assert x.clamp(-300, 256).tolist() == x.maximum(-1).minimum(2**70).tolist() == [1, 200]
    for beyond in (lambda: x.clamp(256), lambda: x.clamp(max=-1), lambda: x.maximum(256), lambda: x.minimum(-1)):
        with pytest.raises(ValueError, match="does not fit uint8"):
            beyond()


def test_integers_are_bounded_as_in_numpy(cluster):
    array = np.int8([-128, -3, 127])
    x = Tensor(array)
    assert_same(x.clamp(-2, 200), array.clip(-2, 200))
    assert_same(x.hardtanh(-200, 5), array.clip(-200, 5))
    assert_same(x.clamp(-0.5), array.astype(np.float32).clip(-0.5))
    unbounded = x.minimum(200)
    unbounded += 1
    assert_same(x, array)


def test_a_stored_number_may_round_to_infinity_lose_its_fraction_or_stand_for_all_bits(cluster):
    x = Tensor(np.float16([1, 2]))
    assert_same(x.masked_fill(x > 1, -1e9), np.float16([1, -np.inf]))
    for number in (-1, 255.5):
        assert_same(Tensor.full(2, number, dtype="uint8"), np.uint8([255, 255]))


def test_arrays_and_numpy_scalars_are_operands(cluster):
    array = floats(3)
    assert_same(array + Tensor(array) * np.float64(2), array * 3)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (ValueError, lambda x: x + Tensor.ones(4)),
        (TypeError, lambda x: x & x),
        (TypeError, lambda x: x + "1"),
        (TypeError, lambda x: x.cast("complex64")),
        (TypeError, lambda x: -x.bool()),
        (ValueError, lambda x: x.int() ** -1),
        (ValueError, lambda x: x.bitcast("int64")),
        (ValueError, lambda x: bool(x)),
    ],
)
def test_a_mistake_raises_at_its_line(cluster, error, mistake):
    with pytest.raises(error):
        mistake(Tensor.ones(2, 3))


def test_tensors_on_two_devices_do_not_mix(hosts):
    with pytest.raises(ValueError, match=r"\.to\(\)"):
        Tensor.ones(2, device=hosts[0]) + Tensor.ones(2, device=hosts[1])
