"""`add_` and `add(out=)` are `add`, and then a write. This finds that functional form of an operator."""

from __future__ import annotations

import functools

from tgd.torch.operators.table import Operator, aten

_OF_THE_RESULT = ("dtype", "layout", "device", "pin_memory")  # an `out` tensor says all that


def takes_lists(op: Operator) -> bool:
    return str(op.name()).startswith("aten::_foreach")


def written_parameters(op: Operator) -> list[tuple[int, str]]:
    """The position and the name of each."""
    parameters = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in parameters if each.alias_info and each.alias_info.is_write]


@functools.cache
def functional_form(op: Operator) -> Operator | None:
    """The operator that returns what this one writes, given the same arguments but for those that it only writes."""
    if not op._schema.is_mutable:
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _inputs(op)
    for packet in filter(None, (getattr(aten, each, None) for each in (name, f"{name}_functional"))):
        for other in (getattr(packet, overload) for overload in packet.overloads()):
            schema, inputs = other._schema, _inputs(other)
            is_factory = [each for each in inputs if each[0] not in _OF_THE_RESULT] == wanted
            takes_the_same = inputs == wanted or (is_factory and "layout" in dict(inputs))
            if takes_the_same and not schema.is_mutable and len(schema.returns) == len(written_parameters(op)):
                return other
    return None


def _inputs(op: Operator) -> list[tuple[str, str]]:
    return [(each.name if each.kwarg_only else "", str(each.type)) for each in op._schema.arguments if not each.is_out]
