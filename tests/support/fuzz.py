"""Random graphs, each with its value from NumPy in float64, and random options for their kernels."""

import math
import random

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support.devices import as_gpu

from tgd import KernelOptError, Opt, OptOps, Tensor, Variable
from tgd.compiler.heuristics import choose_opts
from tgd.compiler.kernel.analysis import KernelAnalysis
from tgd.compiler.kernel.options import APPLIES_TO, apply_opt
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.compiler.kernel.ranges import tidy_ranges

SIZES = [1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 24, 33, 40, 64]
AMOUNTS = [2, 2, 3, 4, 4, 4, 5, 8, 16, 32, 64]
MOST = 6000  # elements


class Graph:
    """Each step takes a tensor and its value to another pair. None jumps at a computed value, as rounding would."""

    def __init__(self, seed):
        self.pick, self.numbers, self.trace = random.Random(seed), np.random.default_rng(seed), []
        shape = [self.pick.choice(SIZES) for _ in range(self.pick.randint(1, 4))]
        while math.prod(shape) > MOST:
            shape.pop()
        self.tensor, self.value = self.data(*shape)
        self.earlier = []
        steps = [name for name in dir(self) if name.startswith("step_")] + ["step_matmul", "step_reduce"] * 2
        for name in [*self.pick.choices(steps, k=self.pick.randint(2, 6)), "last_step"]:
            self.earlier.append((self.tensor, self.value))
            result = getattr(self, name)(self.tensor, self.value, self.pick.randrange(self.value.ndim))
            if result and 0 < result[1].size <= 4 * MOST and 0 < result[1].ndim <= 5:
                self.tensor, self.value = result
                self.trace.append(f"{name} {self.value.shape}")

    def data(self, *shape):
        dtype = self.pick.choice(["float32"] * 6 + ["float16", "int8"])
        array = (self.numbers.uniform(-1, 1, shape) * (3 if dtype == "int8" else 1)).astype(dtype)
        if len(shape) == 2 and self.pick.random() < 0.4:
            return Tensor(array.T).T.float(), array.astype(np.float64)
        return Tensor(array).float(), array.astype(np.float64)

    def step_function(self, t, x, axis):
        return self.pick.choice([(t.relu(), x.clip(0)), (t.tanh(), np.tanh(x)), (t * 0.7 - 1, x * 0.7 - 1), (-t, -x)])

    def step_combine(self, t, x, axis):
        u, y = self.data(*(self.pick.choice([1, size, size]) for size in x.shape[axis:]))
        choices = [(t + u, x + y), (t * u, x * y), (t.maximum(u), np.maximum(x, y))]
        return self.pick.choice([*choices, ((u > 0).where(t, u), np.where(y > 0, x, y))])

    def step_reuse(self, t, x, axis):
        u, y = self.pick.choice([pair for pair in self.earlier if pair[1].shape == x.shape])
        return t.flip(axis) + u, np.flip(x, axis) + y

    def step_permute(self, t, x, axis):
        order = self.pick.sample(range(x.ndim), x.ndim)
        return t.permute(order), x.transpose(order)

    def step_reshape(self, t, x, axis):
        first = self.pick.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        return t.reshape(first, -1), x.reshape(first, -1)

    def step_slice(self, t, x, axis):
        part = slice(self.pick.randrange(x.shape[axis]), None, self.pick.choice([1, 1, 2, 3, -1]))
        return t[(slice(None),) * axis + (part,)], x[(slice(None),) * axis + (part,)]

    def step_pad(self, t, x, axis):
        pairs = [(self.pick.randrange(3), self.pick.randrange(4)) if at >= axis else (0, 0) for at in range(x.ndim)]
        return t.pad(pairs), np.pad(x, pairs)

    def step_expand(self, t, x, axis):
        shape = (*x.shape[:axis], self.pick.choice(SIZES[:7]), *x.shape[axis:])
        return t.unsqueeze(axis).expand(shape), np.broadcast_to(np.expand_dims(x, axis), shape)

    def step_cat(self, t, x, axis):
        return t.cat(t * 2, dim=axis), np.concatenate([x, x * 2], axis)

    def step_gather(self, t, x, axis):
        rows = self.numbers.integers(0, len(x), self.pick.choice(SIZES[:9]))
        return t[Tensor(rows)], x[rows]

    def step_update(self, t, x, axis):
        t, x, at = t.contiguous().clone(), x.copy(), self.pick.randrange(len(x))
        t[at:], x[at:] = t[at:] * 2 + 1, x[at:] * 2 + 1
        return t, x

    def step_scatter(self, t, x, axis):
        (u, y), x = self.data(*x.shape), x.copy()
        index, places = self.numbers.integers(0, x.shape[axis], x.shape), list(np.indices(x.shape))
        np.add.at(x, (*places[:axis], index, *places[axis + 1 :]), y)
        return t.scatter_reduce(axis, Tensor(index), u, "sum"), x

    def step_reduce(self, t, x, axis):
        axes, name = tuple({axis, self.pick.randrange(x.ndim)}), self.pick.choice(["mean", "mean", "max", "min"])
        keep = len(axes) == x.ndim or self.pick.random() < 0.5
        return getattr(t, name)(axes, keep), getattr(x, name)(axes, keepdims=keep)

    def step_product(self, t, x, axis):
        return (t.tanh() / 16 + 1).prod(axis, True), (np.tanh(x) / 16 + 1).prod(axis, keepdims=True)

    def step_some_rows(self, t, x, axis):
        count = self.pick.randint(1, len(x))
        return t[: Variable("n", 1, len(x)).bind(count)].sum(0, True) / count, x[:count].mean(0, keepdims=True)

    def step_softmax(self, t, x, axis):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return t.softmax(), powers / powers.sum(-1, keepdims=True)

    def step_layernorm(self, t, x, axis):
        return t.layernorm(eps=0.5), (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5)

    def step_matmul(self, t, x, axis):
        w, v = self.data(x.shape[-1], self.pick.choice(SIZES))
        return t @ w / len(v) ** 0.5, x @ v / len(v) ** 0.5

    def step_conv(self, t, x, axis):
        if x.ndim < 2 or x.size > MOST // 2:
            return None
        t, x, stride = t.reshape(1, -1, *x.shape[-2:]), x.reshape(1, -1, *x.shape[-2:]), self.pick.choice([1, 1, 2])
        w, v = self.data(self.pick.choice([1, 4, 6, 16]), x.shape[1], 3, 3)
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        result = np.einsum("nchwij,ocij->nohw", windows[:, :, ::stride, ::stride], v)
        return t.conv2d(w, stride=stride, padding=1) / v[0].size, result / v[0].size

    def last_step(self, t, x, axis):
        count = self.pick.randint(1, len(x))
        return (t[: Variable("m", 1, len(x)).bind(count)] + 1, x[:count] + 1) if self.pick.random() < 0.2 else None


class RandomOptions:
    """A policy that compiles each kernel with options of chance, after those of the heuristics or alone."""

    def __init__(self, seed):
        self.pick, self.compiled = random.Random(seed), {}

    def __call__(self, ast, info):
        pick = self.pick
        rows = info.max_image_rows if pick.random() < 0.2 else 0
        info = msgspec.structs.replace(as_gpu(info) if pick.random() < 0.7 else info, max_image_rows=rows)
        draft = tidy_ranges(ast)
        opts = choose_opts(draft, info) if pick.random() < 0.3 else []
        least = len(opts)
        for opt in opts:
            draft = apply_opt(draft, opt, info)
        for _ in range(pick.randint(0, 3) if opts else pick.randint(2, 12)):
            if not (axes := KernelAnalysis(draft).axes):
                break
            axis = pick.choice(axes)
            op = pick.choice([op for op in OptOps if axis.arg.type in APPLIES_TO[op]] or list(OptOps))
            amount = pick.choice(axes).arg.number if op is OptOps.SWAP else pick.choice(AMOUNTS)
            try:
                draft = apply_opt(draft, opt := Opt(op, axis.arg.number, amount), info)
                opts.append(opt)
            except KernelOptError:
                continue
        while True:
            try:
                kernel = compile_kernel(ast, info, opts)
                if len(kernel.function.source) < 15_000 or len(opts) <= least:
                    self.compiled[kernel.function.name] = kernel
                    return kernel
            except KernelOptError:
                assert len(opts) > least, "the heuristics' own options were refused"
            opts.pop()
