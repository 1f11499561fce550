"""The C for each instruction set gives the right results, natively where this CPU has the set, and else emulated."""

import platform
import shutil

import gguf
import numpy as np
import pytest
from support.blocks import random_matrix
from support.models import attention_by_torch
from support.other_cpus import Harness, pretending
from support.reference import assert_same, in_8_bits

import tgd
from tgd import Tensor
from tgd.models.attention import Cache, attend
from tgd.models.matrices import Packed, Rows, pack
from tgd.runtime.backends.cpu import pool, toolchain

# As Intel's manual defines it: unsigned bytes times signed ones, added to each lane in fours.
VNNI_IN_PLAIN_C = """#define __builtin_ia32_vpdpbusd%d(sum, a, b) ({ __auto_type s = sum; Bytes l = a, r = b; \\
  for (int n = 0; n < sizeof l; n++) s[n / 4] += (unsigned char)l[n] * (signed char)r[n]; s; })
"""
X86, ARM = "--target=x86_64-linux", "--target=aarch64-linux-musl"


@pytest.fixture(scope="module")
def device():
    with tgd.local(backend="cpu") as cluster:
        yield cluster.devices[0]


def cases():
    """Each is a tensor, what it has to be, and the relative and absolute tolerances."""
    random = np.random.default_rng(0)
    weights, x = random.standard_normal((48, 96), np.float32), random.standard_normal((19, 96), np.float32)
    weights[0], weights[1], x[0], x[1] = 1, -1, 3, -3
    for format in ("q8_0", "q4_0"):
        kind = gguf.GGMLQuantizationType[format.upper()]
        matrix, exact = Packed(*map(Tensor, pack(weights, format))), gguf.dequantize(gguf.quantize(weights, kind), kind)
        matrix.repack()
        yield Rows(Tensor(x)).times(matrix), in_8_bits(x) @ exact.T, 1e-5, 1e-4
    for name in ("Q5_0", "Q6_K", "IQ4_NL"):  # each width of codes, and a table
        (matrix, exact), x = random_matrix(name, 16, 256), random.standard_normal((1, 256), np.float32)
        x[:, :32] = 3
        yield Rows(Tensor(x)).times(matrix), in_8_bits(x) @ exact.T, 1e-5, 2e-4

    q, k, v = (random.standard_normal((1, 140, heads, 16), np.float32) for heads in (6, 2, 2))
    cache, expected = Cache(Tensor.empty(1, 2, 140, 16), Tensor.empty(1, 2, 140, 16)), attention_by_torch(q, k, v)
    for part in (slice(0, 139), slice(139, 140)):
        yield attend(*(Tensor(each[:, part]) for each in (q, k, v)), part.start, cache), expected[:, part], 1e-5, 1e-5

    a, b = random.standard_normal((2, 150, 101), np.float32)
    yield Tensor(a) @ Tensor(b).T, a @ b.T, 1e-5, 1e-4
    with np.errstate(all="ignore"):
        wide = np.float32([*random.uniform(-80, 80, 200), 0, np.nan, np.inf, -np.inf, 1e-42, -1e-42, 1e7])
        for name in ("exp", "log", "sin", "tanh"):
            yield getattr(Tensor(wide), name)(), getattr(np, name)(np.float64(wide)).astype(np.float32), 4e-7, 0
        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        yield Tensor(halves).float(), np.float32(halves), 0, 0
        between = np.float32(halves[1:]) / 2 + np.float32(halves[:-1]) / 2
        between = np.concatenate(
            [between, np.nextafter(between, 0), np.nextafter(between, np.inf), [65520, 1e9]], dtype="f"
        )
        yield Tensor(between).half(), np.float16(between), 0, 0
        m, n = (np.int32(each).ravel() for each in np.meshgrid(*[[0, 1, -1, 7, -7, 2**31 - 1, -(2**31)]] * 2))
        yield Tensor(m) // Tensor(n) + Tensor(m) % Tensor(n), m // n + m % n, 0, 0


def check(device, machine, folder, built_for=None, prologue="", emulator=None):
    with pretending(device, machine) as target:
        table = list(cases())
        harness = Harness(Tensor.schedule(*(case[0] for case in table)), prologue)
    harness.run(built_for or machine, folder, emulator)
    tensors = [case[0] for case in table]
    assert not Tensor.schedule(*tensors)  # so these are the harness's results
    for number, case in enumerate(table):
        assert_same(*case, label=f"case {number}")
    return target, harness.sources["kernels.c"]


def has(device, feature):
    return platform.machine() == "x86_64" and feature in ("", *device.info.target.features)


@pytest.mark.parametrize(
    ("cpu", "needs", "lanes", "instruction"),
    [
        ("x86_64", "", 4, ">> "),
        ("haswell", "avx2", 8, "pmaddubsw256"),
        ("skylake_avx512", "avx512", 16, "pmaddubsw512"),
    ],
)
def test_x86(device, tmp_path, cpu, needs, lanes, instruction):
    if not has(device, needs):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    target, source = check(device, (X86, f"-mcpu={cpu}"), tmp_path)
    assert target.lanes == lanes and instruction in source and ("ia32" in source) == bool(needs)


@pytest.mark.parametrize(
    ("cpu", "needs", "feature", "bits"),
    [("cascadelake", "avx512", "avx512vnni", 512), ("alderlake", "avx2", "avxvnni", 256)],
)
def test_vnni(device, tmp_path, cpu, needs, feature, bits):
    if not has(device, needs):
        pytest.skip(f"this CPU cannot run the rest of the code for {cpu}")
    machine = X86, f"-mcpu={cpu}"
    prologue = "" if has(device, feature) else "".join(VNNI_IN_PLAIN_C % each for each in (128, 256, 512))
    _, source = check(device, machine, tmp_path, toolchain.THIS_MACHINE, prologue)
    real = source.removeprefix(prologue)
    assert f"vpdpbusd{bits}(sum, " in real
    assert toolchain.Toolchain(cpu, machine).build(real).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.timeout(900)  # it builds a C library for the emulator
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs QEMU: apt install qemu-user")
@pytest.mark.parametrize(("cpu", "has_dots"), [("cortex-a76", True), ("cortex-a53", False)])
def test_arm(device, tmp_path, cpu, has_dots):
    machine = ARM, f"-mcpu={cpu.replace('-', '_')}"
    target, source = check(device, machine, tmp_path, emulator=["qemu-aarch64", "-cpu", cpu])
    assert (target.architecture, target.lanes, "vdotq_s32" in source) == ("aarch64", 4, has_dots)


@pytest.mark.slow
def test_it_builds_for_macos_on_arm(device):
    machine = "--target=aarch64-macos", "-mcpu=apple_m1"
    with pretending(device, machine):
        programs = {item.program for item in Tensor.schedule(*(case[0] for case in cases())) if item.program}
    for source in (pool.SOURCE, *(program.source for program in programs)):
        assert toolchain.Toolchain("m1", machine).build(source).startswith(bytes.fromhex("cffaedfe0c000001"))
