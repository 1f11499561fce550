"""Records what the compiler does, for `tgd viz`: rewrites, the forms of kernels, and schedules.

A recording is plain data, with numbers for nodes. Holding the nodes themselves would keep tensors' memory alive and
change which updates run in place.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, ParamSpec, TypeVar, overload

from tgd.compiler.ir.ops import Opt
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.recording import Call, Form, Item, Node, Place, Recording, Rewrite, RuleInfo, Step
from tgd.runtime.buffer import Buffer
from tgd.runtime.items import ExecItem
from tgd.runtime.origins import user_line
from tgd.runtime.sources import kernel_source

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TEXT = 200


class RecordingBuilder:
    """Fills a recording, and gives equal nodes one number."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.kernels: set[str] = set()  # whose sources it has
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._numbers: dict[Node, int] = {}
        self._rules: dict[RuleInfo, int] = {}
        self._known: weakref.WeakKeyDictionary[UOp, int] = weakref.WeakKeyDictionary()

    def call(self, name: str, outer: Tracker | None) -> Tracker:
        with self._lock:
            self._counts[name] += 1
            parent = outer.number if outer and outer.builder is self else None
            self.recording.calls.append(Call(f"{name} {self._counts[name]}", user_line(), parent))
            return Tracker(self, len(self.recording.calls) - 1)

    def node(self, root: UOp) -> int:
        with self._lock:
            found: dict[UOp, int] = {}
            for node in toposort([root], lambda node: node not in self._known):
                if (number := self._known.get(node)) is None:
                    kind = f"{node.dtype}{list(node.shape) or ''}"
                    sources = tuple([found[source] for source in node.src])
                    copy = Node(node.op.name, kind, _describe(node.arg)[:_MAX_TEXT], sources)
                    number = _number(copy, self._numbers, self.recording.nodes)
                    self._known[node] = number
                found[node] = number
            return found[root]

    def rule(self, replace: Callable[..., object]) -> int:
        while isinstance(replace := inspect.unwrap(replace), functools.partial):
            replace = replace.func
        code = getattr(replace, "__code__", None)
        name = _name(replace)
        place = Place(code.co_filename, code.co_firstlineno, name) if code else Place("", 0, name)
        with self._lock:
            return _number(RuleInfo(place), self._rules, self.recording.rules)


class Tracker:
    """One running call of a tracked function."""

    def __init__(self, builder: RecordingBuilder, number: int) -> None:
        self.builder = builder
        self.number = number
        self.call = builder.recording.calls[number]

    def rewrite(
        self, root: UOp, done: dict[UOp, UOp], caller: FrameType, run: Callable[[Callable[..., None]], UOp]
    ) -> UOp:
        """Runs a rewrite, which reports each rule that fires to the function that it is given."""
        node, known, brought_in = self.builder.node, len(done), [root]
        place = _place(caller)
        name = f"{place.function} {len(self.call.rewrites) + 1}"
        record = Rewrite(name, place, _place(caller.f_back or caller), node(root))
        self.call.rewrites.append(record)

        def report(replace: Callable[..., object], before: UOp, after: UOp) -> None:
            record.steps.append(Step(self.builder.rule(replace), node(before), node(after)))
            brought_in.append(after)

        try:
            result = run(report)
            record.after = node(result)
            return result
        finally:
            if known:
                record.reused = [(node(old), node(done[old])) for old in _reused(brought_in, done, known)]


_RECORDING: ContextVar[RecordingBuilder | None] = ContextVar("recording", default=None)
_whole_program: list[RecordingBuilder] = []  # the one that TGD_VIZ asks for, which no thread may miss
TRACKER: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def is_recording() -> bool:
    return _open_recording() is not None


def _open_recording() -> RecordingBuilder | None:
    return _RECORDING.get() or next(iter(_whole_program), None)


@contextlib.contextmanager
def recording_into(builder: RecordingBuilder | None) -> Iterator[None]:
    """Tracked functions that the calling context runs in the block are recorded there."""
    outer = _RECORDING.get()
    try:
        _RECORDING.set(builder)
        yield
    finally:
        _RECORDING.set(outer)


def record_all_threads() -> Recording:
    """From now on, what no other recording takes goes into this one."""
    _whole_program[:] = [RecordingBuilder()]
    return _whole_program[0].recording


@overload
def track_rewrites(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def track_rewrites(*, name: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def track_rewrites(function: Callable[P, R] | None = None, /, *, name: str | None = None) -> Callable[..., Any]:
    """Has a function record each `graph_rewrite` under it, within `tgd.record_rewrites` or with TGD_VIZ set."""
    if function is None:
        return functools.partial(track_rewrites, name=name)
    if not callable(function):
        raise TypeError(f"track_rewrites decorates a function, not {function!r}: a name is given as name=...")

    @functools.wraps(function)
    def tracked(*args: P.args, **kwargs: P.kwargs) -> R:
        if (builder := _open_recording()) is None:
            return function(*args, **kwargs)
        tracker = builder.call(name or _name(function), TRACKER.get())
        token = TRACKER.set(tracker)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            tracker.call.error = f"{type(error).__name__}: {error}"
            raise
        finally:
            TRACKER.reset(token)

    return tracked


def note_kernel(name: str, source: str, forms: Mapping[str, UOp], opts: Iterable[Opt]) -> None:
    """What the tracked function that is running has made."""
    if tracker := TRACKER.get():
        call = tracker.call
        call.kernel, call.source = name, source
        tracker.builder.kernels.add(name)
        call.options = [f"{opt.op.name}({opt.axis}, {opt.amount})" for opt in opts]
        call.forms = [Form(form, [tracker.builder.node(ast)]) for form, ast in forms.items()]


def note_schedule(roots: Iterable[UOp], items: Sequence[ExecItem]) -> None:
    if tracker := TRACKER.get():
        tracker.call.forms = [Form("tensors", [tracker.builder.node(root) for root in roots])]
        tracker.call.items = list(_items(items))
        builder = tracker.builder
        for item in items:
            if item.program and item.name not in builder.kernels:
                builder.kernels.add(item.name)
                builder.recording.cached[item.name] = kernel_source(item.program.source, item.name)


def _reused(roots: list[UOp], done: dict[UOp, UOp], known: int) -> list[UOp]:
    """The nodes that a rewrite changed with no rule, since they were among the first `known` entries of `done`."""
    new = set(itertools.islice(reversed(done), len(done) - known))
    met = toposort(roots, lambda node: node in new or node not in done)
    met |= {node.with_src(tuple([done.get(s, s) for s in node.src])): None for node in met if node in new}
    return [node for node in met if node not in new and done.get(node, node) is not node]


def _items(items: Sequence[ExecItem]) -> Iterator[Item]:
    writers: defaultdict[Buffer, dict[tuple[int, int], int]] = defaultdict(dict)  # the last, for each span of bytes
    for position, item in enumerate(items):
        needs = {
            writer
            for read in item.reads
            for (start, end), writer in writers[read.base or read].items()
            if start < read.offset + read.size and read.offset < end
        }
        for written in item.writes:
            spans, first, last = writers[written.base or written], written.offset, written.offset + written.size
            for covered in [span for span in spans if first <= span[0] and span[1] <= last]:
                del spans[covered]
            spans[first, last] = position
        owners = [item.program.device] if item.program else [buffer.device for buffer in (*item.reads, *item.writes)]
        operations, size = (
            n if isinstance(n, int) else None for n in (item.estimates.operations, item.estimates.bytes)
        )
        devices = " → ".join(map(str, dict.fromkeys(owners)))
        yield Item(item.kind, item.name, devices, item.origin, operations, size, sorted(needs))


def _number(value: R, numbers: dict[R, int], table: list[R]) -> int:
    if (number := numbers.setdefault(value, len(table))) == len(table):
        table.append(value)
    return number


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _place(frame: FrameType) -> Place:
    """A comprehension or a lambda goes by the function that it is in."""
    code = frame.f_code
    names = [code.co_name, *(name for name in code.co_qualname.split(".") if not name.startswith("<"))]
    return Place(code.co_filename, frame.f_lineno, names[-1])


def _describe(arg: Any) -> str:
    """A named tuple shows the fields that differ from their defaults."""
    if hasattr(arg, "_asdict"):
        shown = {name: value for name, value in arg._asdict().items() if value is not arg._field_defaults.get(name)}
        return ", ".join(f"{name}={_describe(value)}" for name, value in shown.items())
    return "" if arg is None else arg if isinstance(arg, str) else repr(arg)
