"""All that differs between the kinds of C that a kernel is printed in. The strings are formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tgd.compiler.kernel.passes.dots import PLAIN
from tgd.compiler.render.expressions import ExpressionPrinter
from tgd.compiler.rewrite import PatternMatcher


class Dialect(NamedTuple):
    format: str  # of the programs
    kernel: str  # of `group_size`
    function: str  # comes before a helper
    prelude: tuple[str, ...]
    float64: tuple[str, ...]  # more of it, for a kernel that has such values
    spaces: Mapping[str, str]  # qualifies a pointer
    local: str  # declares memory that a work-group shares
    restrict: str
    group_id: str  # of a dimension's number, and its letter
    local_id: str
    barrier: str  # empty if it has no work-groups
    prefetch: str  # defines PREFETCH(address)
    touch: str  # defines TOUCH_CONSTANTS(), if the dialect has need of it
    vector: str
    literal: str
    lanes: str
    bitcast: str
    convert: str  # these five are for vectors
    splat: str
    select: str
    load: str
    store: str
    widen: str  # the bodies of helpers from the bits `x` of float16 to float32, and back
    narrow: str
    widen_scalar: str  # a faster body for one number, if there is one
    computes_on_vectors: bool  # or else they are only loaded and stored, at multiples of their size
    int8: str = "char"
    wraps_shifts: bool = True  # whether it takes a shift's count modulo the width by itself
    shuffle: str = ""
    group_size: str = ""  # has a kernel built with few enough registers for its group
    expressions: type[ExpressionPrinter] = ExpressionPrinter  # a subclass spells what no format can
    rules: PatternMatcher = PLAIN  # rewrite what it cannot spell. Their context is the Target
