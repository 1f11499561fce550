"""A recording of the compiler's work. As JSON, it is the file that `tgd viz` opens."""

from __future__ import annotations

from msgspec import Struct, field

VERSION = 1


class Node(Struct, frozen=True, array_like=True):
    """A UOp as it was. Everything else refers to it by its position in `Recording.nodes`."""

    op: str
    dtype: str  # with the shape, if it has one
    arg: str
    src: tuple[int, ...]


class Place(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str


class RuleInfo(Struct, frozen=True):
    place: Place
    source: str = ""


class Step(Struct, frozen=True, array_like=True):
    """A rule fired: the graph that it matched, and the one that it gave."""

    rule: int  # a position in `Recording.rules`
    before: int
    after: int


class Rewrite(Struct):
    """One call of `graph_rewrite`."""

    name: str
    place: Place
    caller: Place  # of the function at `place`
    before: int
    after: int | None = None  # None if it raised
    steps: list[Step] = field(default_factory=list)
    reused: list[tuple[int, int]] = field(default_factory=list)  # what an earlier call had rewritten, and to what


class Form(Struct, frozen=True):
    """The graph at a stage of compiling."""

    name: str
    roots: list[int]


class Item(Struct, frozen=True):
    """An ExecItem. Its costs are None where they depend on a variable."""

    kind: str
    name: str
    device: str
    origin: str
    operations: int | None
    bytes: int | None
    needs: list[int]  # the earlier items whose results it reads


class Call(Struct):
    """One call of a tracked function. The compiler's own make a schedule's `items`, or a `kernel`."""

    name: str
    origin: str
    parent: int | None  # the position of the call that it ran under
    error: str | None = None
    rewrites: list[Rewrite] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    items: list[Item] | None = None
    kernel: str | None = None
    options: list[str] = field(default_factory=list)
    source: str | None = None


class Recording(Struct):
    tgd_recording: int = VERSION
    calls: list[Call] = field(default_factory=list)
    rules: list[RuleInfo] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    cached: dict[str, str] = field(default_factory=dict)  # the sources of kernels that were compiled before it began
