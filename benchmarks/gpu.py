"""This machine's first GPU, against PyTorch's eager mode on the same card.

The models have random weights, which cost what trained ones do, so that nothing has to be downloaded. The daemons
and the bare ZeroMQ that they are set against are not encrypted.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import pyopencl as cl
import torch
import transformers

import tgd
from benchmarks import replay
from benchmarks.harness import Result, at_least, at_most, by_turns, duration, peer, tcp_cluster
from benchmarks.kernels import STREAMS
from benchmarks.language import LONG, TOKENS, reference_tokens
from benchmarks.transport import copies, rate
from examples import resnet
from tgd import Tensor

RUN = 10  # calls before each wait for the device
PRODUCTS = [((4096,) * 3, "float32"), ((1024,) * 3, "float32"), ((1000, 777, 1031), "float32")]
PRODUCTS += [((4096,) * 3, "bfloat16")]
LLAMAS = {  # width, inner width, layers, heads and key heads
    "SmolLM2-135M": (576, 1536, 30, 9, 3),
    "SmolLM2-1.7B": (2048, 8192, 24, 32, 32),
}


class BareLaunches:
    """The very kernel that tgd runs, on the same driver, with its arguments set beforehand."""

    def __init__(self, item: tgd.ExecItem) -> None:
        assert item.program
        driver = item.program.device.info.driver
        devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
        context = cl.Context([next(device for device in devices if driver.endswith(device.driver_version))])
        self.queue, self.item, self.result = cl.CommandQueue(context), item, np.zeros(replay.COUNT, np.float32)
        self.buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self.result) for _ in range(2)]
        program = cl.Program(context, item.program.source).build()
        self.kernels = [cl.Kernel(program, item.name) for _ in range(2)]
        self.kernels[0].set_args(*self.buffers[::-1])
        self.kernels[1].set_args(*self.buffers)

    def __call__(self, count: int) -> np.ndarray:
        queue, grid, group = self.queue, self.item.global_size, self.item.local_size
        for kernel in (self.kernels * count)[:count]:
            cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
        cl.enqueue_copy(queue, self.result, self.buffers[count % 2])
        return self.result


def times(cluster: tgd.Cluster, ours: Callable[[], Tensor], theirs: Callable[[], torch.Tensor]) -> list[float]:
    expected = theirs().float().cpu().numpy()
    tolerance = 1e-2 if theirs().dtype == torch.bfloat16 else 1e-4
    assert np.linalg.norm(ours().float().numpy() - expected) <= tolerance * np.linalg.norm(expected)

    def run(work: Callable[[], object], wait: Callable[[], None]) -> None:
        for _ in range(RUN):
            work()
        wait()

    runs = partial(run, lambda: ours().realize(), cluster.synchronize), partial(run, theirs, torch.cuda.synchronize)
    return [seconds / RUN for seconds in by_turns(*runs, rounds=2, repeats=5)]


def latency(cluster: tgd.Cluster) -> Iterator[Result]:
    launches = BareLaunches((Tensor(np.zeros(replay.COUNT, np.float32)) + 1).schedule()[0])
    with peer("bare_zeromq") as bare:
        for name, (title, kernels) in replay.WORKS.items():
            contenders = replay.ours(cluster, name), partial(launches, kernels), bare("trip")
            time, launch, trip = by_turns(*contenders, rounds=2, repeats=200)
            floor = f"floor: {duration(launch)} + {duration(trip)}"
            yield at_most(title, duration(time), floor, time / (launch + trip), None)
        for name, work in copies(cluster).items():
            time, floor = by_turns(work, bare("bulk"), rounds=2, repeats=5)
            yield at_least(f"{name}, 64 MiB", rate(time), f"bare ZeroMQ: {rate(floor)}", floor / time, None)


def kernels(cluster: tgd.Cluster) -> Iterator[Result]:
    for (rows, inner, columns), dtype in PRODUCTS:
        arrays = [torch.randn(shape) for shape in ((rows, inner), (inner, columns))]
        ours = partial(Tensor.matmul, *(Tensor(array.numpy(), dtype=dtype) for array in arrays))
        theirs = partial(torch.matmul, *(array.to("cuda", getattr(torch, dtype)) for array in arrays))
        with tgd.opt_in(tensor_cores=dtype != "float32"):
            time, reference = times(cluster, ours, theirs)
        fast, best = (f"{2 * rows * inner * columns / seconds / 1e12:.1f} TFLOP/s" for seconds in (time, reference))
        yield at_least(f"{dtype} matmul, {rows}×{inner}×{columns}", fast, f"PyTorch: {best}", reference / time, None)
    values = torch.randn(1 << 16, 4096, device="cuda")
    x = Tensor(values.cpu().numpy())
    for name, (ours, theirs) in STREAMS.items():
        yield faster(f"{name}, 1 GiB", *times(cluster, partial(ours, x), partial(theirs, values)))


def faster(title: str, time: float, reference: float) -> Result:
    return at_least(f"{title}, speed", duration(time), f"PyTorch: {duration(reference)}", reference / time, None)


def classifier(cluster: tgd.Cluster) -> Iterator[Result]:
    reference = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).cuda().eval()
    with saved(reference) as folder, mock.patch.object(resnet, "hf_hub_download", lambda _, name: f"{folder}/{name}"):
        classify, image = tgd.jit(resnet.ResNet50(), precompute=True), torch.randn(1, 3, 224, 224, device="cuda")
        works = partial(classify, Tensor(image.cpu().numpy())), lambda: reference(image).logits
        yield faster("ResNet-50, one image", *times(cluster, *works))


@contextlib.contextmanager
def saved(model: transformers.PreTrainedModel) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        yield folder


def llama(name: str) -> transformers.PreTrainedModel:
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    config = transformers.LlamaConfig(vocab_size=49152, **dict(zip(keys, LLAMAS[name])))
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def language(cluster: tgd.Cluster, name: str) -> Iterator[Result]:
    reference, prompt = llama(name), list(range(LONG))
    with saved(reference) as folder:
        generator = tgd.models.Generator(tgd.models.load(folder, cluster.devices[:1]))
    # tgd computes in float32, so that is what its tokens are checked against.
    exact = reference_tokens(reference.float(), prompt)
    assert all(token == next(exact) for token in generator.generate(prompt, 8))
    reference.bfloat16()
    streams = generator.generate(prompt, 1000), reference_tokens(reference, prompt)
    # tgd works a token ahead, so the one that it made during the pause is not counted.
    runs = [lambda s=s, n=n: [next(s) for _ in range(n)] for s, n in zip(streams, (TOKENS + 1, TOKENS))]
    decoding = by_turns(*runs, rounds=3)
    runs = [lambda: next(generator.generate(prompt, 1)), lambda: next(reference_tokens(reference, prompt))]
    prefilling = by_turns(*runs, rounds=2, repeats=3)
    for work, count, (time, slow) in (("decode", TOKENS, decoding), (f"prefill of {LONG}", LONG, prefilling)):
        figures = f"{count / time:,.0f} tok/s", f"PyTorch: {count / slow:,.0f} tok/s"
        yield at_least(f"{name} {work}", *figures, slow / time, None)


PARTS = [latency, kernels, classifier, *(partial(language, name=name) for name in LLAMAS)]


def measure() -> Iterator[Result]:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU here")
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    with tcp_cluster(2, is_encrypted=False, kind="gpu") as cluster, torch.inference_mode():
        for part in PARTS:
            for result in part(cluster):
                yield result._replace(work=f"{cluster.devices[0].info.name}: {result.work}")
