"""PyTorch's own samples of its operators, in float32, on the tgd device against the CPU.

In tests/, `python -m support.opinfo > ../docs/pytorch-operators.md` runs them all, and prints the table.
"""

import itertools
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import tgd.torch

ENTRIES = {entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}
RTOL, ATOL = 1e-4, 1e-5  # the second is a share of the results' largest finite element, or of 1
_TOGETHER = 48  # samples, whose kernels are built as one program
_STAYS_ON_CPU = {"tensor_split": 1}  # an argument that PyTorch wants there

_HEADING = """# PyTorch's operators

PyTorch {version} describes its operators in {total} *OpInfo* entries that take float32, each with sample inputs. On
[the `tgd` device](pytorch.md), {passing} of them pass on all of their samples, with their gradients. None gives a wrong
value. The others raise an error that names what tgd lacks, for some or all of their samples.

A result passes if it differs from the CPU's by at most 1e-4 of that, plus 1e-5 of the largest element among the
sample's results (or of 1). Failing that, it is compared with the CPU's result in float64, and is also allowed twice the
error that the CPU has in float32. For {random} of the passing entries, some samples are random or not set, and only
their shapes and types are compared.

`make test-slow` checks this table. To generate it, run `python -m support.opinfo > ../docs/pytorch-operators.md` in
`tests/`.

| Entry | Result | Gradient |
|---|---|---|
"""


class Verdict(NamedTuple):
    samples: int
    lacks: str | None  # the operator that a refusal has named
    gradient_lacks: str | None
    has_gradient: bool
    is_random: bool  # then only shapes and types are compared


class _Draws(TorchDispatchMode):
    """Notices whether the CPU draws random numbers."""

    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs or {})
        self.has_drawn |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def _copied(value, device, widens):
    """With its strides, and all of its storage."""
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    if value.layout is not torch.strided or value.is_complex():
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    whole = whole.double() if widens and whole.is_floating_point() else whole
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def _forward(entry, sample, device, widens=False):
    def is_leaf(value):
        return isinstance(value, torch.Size)

    args, kwargs = tree_map(
        lambda x: _copied(x, device, widens), ([sample.input, *sample.args], sample.kwargs), is_leaf=is_leaf
    )
    if (at := _STAYS_ON_CPU.get(entry.name)) and isinstance(args[at], torch.Tensor):
        args[at] = sample.args[at - 1]
    leaves = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    return leaves, entry(*args, **kwargs)


def _gradients(sample, leaves, result):
    outputs = tree_leaves(sample.output_process_fn_grad(result))
    outputs = [leaf for leaf in outputs if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not outputs or not leaves:
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator).to(x.dtype).to(x.device) for x in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)


def _real(x):
    is_complex = isinstance(x, torch.Tensor) and x.is_complex()
    return torch.view_as_real(x.detach().cpu().resolve_conj()) if is_complex else x


def _compare(found, expected, checks_values):
    found, expected = ([*map(_real, tree_leaves(tree))] for tree in (found, expected))
    floats = [x.detach() for x in expected if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
    scale = max([1, *(x.nan_to_num(0, 0, 0).abs().max().item() for x in floats)])
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = ours.detach().cpu(), theirs.detach()
        if checks_values and theirs.is_floating_point() and theirs.numel():
            torch.testing.assert_close(ours, theirs, rtol=RTOL, atol=ATOL * scale, equal_nan=True)
        elif checks_values:
            assert torch.equal(ours, theirs), f"{ours} is not {theirs}"


def _is_as_exact(entry, sample, part, found, expected):
    """Whether the CPU's own float32 is at least half as far from its float64 as tgd's is. Then it is no reference."""
    try:
        leaves, exact = _forward(entry, sample, "cpu", widens=True)
        exact = _gradients(sample, leaves, exact) if part == "gradient" else exact
    except RuntimeError:
        return False
    for ours, theirs, true in zip(*map(tree_leaves, (found, expected, exact))):
        if not isinstance(true, torch.Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        ours = ours.detach().cpu().double()
        slack = 2 * (theirs.double() - true).nan_to_num(0, 0, 0).abs().max().item() if true.numel() else 0
        if not torch.allclose(ours, true.double(), RTOL, ATOL + slack * true.is_floating_point(), equal_nan=True):
            return False
    return True


def _named(refusal):
    names = re.findall(r"\w+::\w+", str(refusal))
    assert names, f"a refusal names no operator: {refusal}"
    return names[0]


def verdict(name):
    """Raises AssertionError at a wrong value."""
    entry, lacks, gradient_lacks, has_gradient, is_random = ENTRIES[name], None, None, False, False
    with warnings.catch_warnings(action="ignore"):
        samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd))
        if name.startswith("jiterator"):
            return Verdict(len(samples), "CUDA", None, False, False)  # it does not run on the CPU either
        remaining = iter(samples)
        while batch := list(itertools.islice(remaining, _TOGETHER)):
            pending = []
            for sample in batch:
                with _Draws() as draws:
                    leaves, expected = _forward(entry, sample, "cpu")
                is_random |= (has_drawn := draws.has_drawn or entry.has_nondeterministic_output)
                try:
                    our_leaves, found = _forward(entry, sample, "tgd")
                except NotImplementedError as refusal:
                    lacks = lacks or _named(refusal)
                    continue
                pending.append((sample, "result", found, expected, not has_drawn))
                if gradients := _gradients(sample, leaves, expected):
                    has_gradient = True
                    try:
                        ours = _gradients(sample, our_leaves, found)
                        pending.append((sample, "gradient", ours, gradients, not has_drawn))
                    except NotImplementedError as refusal:
                        gradient_lacks = gradient_lacks or _named(refusal)
            for sample, part, ours, theirs, checks_values in pending:
                try:
                    _compare(ours, theirs, checks_values)
                except AssertionError as error:
                    if not (checks_values and _is_as_exact(entry, sample, part, ours, theirs)):
                        raise AssertionError(f"{name} has a wrong {part} for {sample.summary()}: {error}") from error
    return Verdict(len(samples), lacks, gradient_lacks, has_gradient, is_random)


def row(name):
    found = verdict(name)
    result = f"lacks `{found.lacks}`" if found.lacks else "shape and type" if found.is_random else "yes"
    if found.lacks == "CUDA":
        result = "CUDA only"
    gradient = f"lacks `{found.gradient_lacks}`" if found.gradient_lacks else result * found.has_gradient
    return f"| `{name}` | {result} | {'' if found.lacks else gradient} |"


def _start_worker():
    torch.set_num_threads(1)
    tgd.local()


def page():
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), initializer=_start_worker) as pool:
        rows = list(pool.map(row, sorted(ENTRIES)))
    passing = [line for line in rows if "lacks" not in line and "CUDA only" not in line]
    heading = _HEADING.format(
        version=torch.__version__.partition("+")[0],
        total=len(rows),
        passing=len(passing),
        random=sum("shape and type" in line for line in passing),
    )
    return heading + "\n".join(rows)


if __name__ == "__main__":
    print(page())
