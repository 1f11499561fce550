"""SmolLM2-135M behind `tgd api`, with 8 slots, on encrypted TCP daemons.

Streams are greedy. Each has a prompt of 16 tokens that no server has seen, and the time includes reading it.
llama-server has the same weights and slots, and runs with flash attention on and off. The faster is reported.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

import tgd
from benchmarks.support.harness import SPARE_SECONDS, Result, at_least, at_most, by_turns, daemons, duration
from benchmarks.support.llama_cpp import smollm2
from benchmarks.support.streams import LLAMA_SERVER, SLOTS, complete, llama_server, tgd_api
from benchmarks.support.workloads import FORMATS, MODEL, prose
from tgd.models.placement import held_by

PROMPT, ANSWER, ROUNDS = 16, 96, 5
TEXT = prose(2048)


class Crowd:
    """So many streams at once. Its times are for one token, since an answer may end early."""

    def __init__(self, ask: Callable[[list[int]], int], streams: int, start: int = 0) -> None:
        self._ask, self._streams = ask, streams
        self._prompts = (TEXT[at : at + PROMPT] for at in itertools.count(start, PROMPT + 1))

    def times(self, repeats: int) -> list[float]:
        return [self._time() for _ in range(repeats)]

    def _time(self) -> float:
        with ThreadPoolExecutor(self._streams) as pool:
            start = time.perf_counter()
            tokens = sum(pool.map(self._ask, itertools.islice(self._prompts, self._streams)))
        return (time.perf_counter() - start) / tokens


def over_http(port: int, streams: int) -> Crowd:
    return Crowd(lambda prompt: complete(port, prompt, ANSWER).tokens, streams, 0 if streams == 1 else 1000)


def faster(work: str, ours: float, reference: str, theirs: float, target: float | None) -> Result:
    return at_least(work, f"{1 / ours:.1f} tok/s", f"{reference}: {1 / theirs:.1f} tok/s", theirs / ours, target)


def shorter(work: str, samples: list[tuple[float, float]], reference: str, target: float) -> Result:
    ours, theirs = map(statistics.median, zip(*samples))
    return at_most(work, duration(ours), f"{reference}: {duration(theirs)}", ours / theirs, target)


def throughput(title: str, format: str, port: int) -> Iterator[Result]:
    generator = tgd.models.Generator(tgd.models.load(MODEL, quantize=FORMATS[format]))
    tokenizer = tgd.models.load_tokenizer(MODEL)
    stop, sample = tokenizer.stop_tokens(), TEXT[-PROMPT:]
    assert complete(port, sample, 32).text == "".join(tokenizer.stream(sample, generator.generate(sample, 32, stop)))
    alone = Crowd(lambda prompt: len(list(generator.generate(prompt, ANSWER, stop))), 1)
    with contextlib.ExitStack() as stack:
        flashes = (False, True) if LLAMA_SERVER.exists() else ()
        ports = [port, *(stack.enter_context(llama_server(smollm2(format).gguf, flash)) for flash in flashes)]
        crowds = [over_http(each, streams) for each in ports for streams in (1, SLOTS)]
        direct, one, many, *theirs = by_turns(alone, *crowds, rounds=ROUNDS)
    yield faster(f"{title}, one stream", one, "`Generator`", direct, 0.95)
    yield faster(f"{title}, {SLOTS} streams", many, "one stream", one, 2.5 if format == "bf16" else None)
    if theirs:
        yield faster(f"{title}, one stream", one, "llama-server", min(theirs[::2]), None)
        yield faster(f"{title}, {SLOTS} streams", many, "llama-server", min(theirs[1::2]), 1.1)


def two_turns(port: int, start: int) -> tuple[float, float]:
    """The time to the second turn's first token, and to the first turn's."""
    first = complete(port, prompt := TEXT[start : start + 1500], 16)
    second = complete(port, prompt + tgd.models.load_tokenizer(MODEL).encode(first.text) + TEXT[:PROMPT], 1)
    return second.times[1] - second.times[0], first.times[1] - first.times[0]


def interruption(port: int, start: int) -> tuple[float, float]:
    """The longest gap in a stream while a long prompt is read, and the time that such a prompt takes alone."""
    alone, has_begun = complete(port, TEXT[start : start + 1800], 1), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(complete, port, TEXT[:PROMPT], 64, lambda pieces: pieces > 2 and has_begun.set())
        assert has_begun.wait(60)
        long, times = complete(port, TEXT[start + 50 : start + 1850], 1), running.result().times
    assert times[-1] > long.times[1], "the stream ended before the prompt was read"
    return max(after - before for before, after in itertools.pairwise(times[1:])), alone.times[1] - alone.times[0]


def on_single_cores(title: str, format: str) -> Result:
    with daemons(2, is_pinned=True) as started:
        hosts = list(started)
        with tgd_api(MODEL, FORMATS[format], hosts) as both, tgd_api(MODEL, FORMATS[format], hosts[:1]) as first:
            two, one = by_turns(over_http(both, SLOTS), over_http(first, SLOTS), rounds=ROUNDS)
    return faster(f"{title}, {SLOTS} streams, 2 hosts of a core each", two, "1 such host", one, 1.6)


def failover(format: str) -> tuple[float, float]:
    """The pause in a stream of 1,500 tokens, and what a new client takes to load those layers and read those tokens."""
    prompt = TEXT[:1500]
    with daemons(2) as started:
        (first, _), (_, doomed) = started.items()
        with tgd_api(MODEL, FORMATS[format], list(started)) as port:
            expected = complete(port, prompt, 24).text
            stream = complete(port, prompt, 24, lambda pieces: pieces == 4 and psutil.Process(doomed).kill())
        assert stream.text == expected
        time.sleep(SPARE_SECONDS)
        with tgd.connect(f"{first}#0") as cluster:
            start = time.perf_counter()
            model = tgd.models.load(MODEL, quantize=FORMATS[format])
            cluster.synchronize()
            loaded = time.perf_counter()
            next(tgd.models.Generator(model).generate(prompt, 1))
            reading, total = time.perf_counter() - loaded, held_by(model).total()
    share = (1 - bytes_of(model.embedding) / total) / 2
    return max(after - before for before, after in itertools.pairwise(stream.times[1:])), share * (
        loaded - start
    ) + reading


def bytes_of(matrix: object) -> int:
    return sum(tensor.nbytes() for tensor in tgd.nn.state.get_parameters(matrix))


def measure(*formats: str) -> Iterator[Result]:
    for format in formats or ("bf16", "q4_0"):
        title = f"SmolLM2-135M, {format}, `tgd api`"
        with daemons(1) as started, tgd_api(MODEL, FORMATS[format], list(started)) as port:
            with tgd.connect(*(f"{address}#0" for address in started)):
                yield from throughput(title, format, port)
            turns = [two_turns(port, start) for start in (201, 202, 203)]
            yield shorter(f"{title}, first token of a second turn", turns, "of the first, 1,500 tokens", 0.1)
            gaps = [interruption(port, start) for start in (101, 102, 103)]
            yield shorter(f"{title}, longest gap while 1,800 tokens arrive", gaps, "that prompt alone", 0.2)
        yield on_single_cores(title, format)
        pauses = [failover(format) for _ in range(3)]
        yield shorter(f"{title}, pause after a killed host", pauses, "loading its layers and reading the text", 1.5)
