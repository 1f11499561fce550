"""Prints docs/operators.md, from the table of operators."""

import typing
from collections.abc import Iterator

import onnx

from tgd.onnx.operators import NEWEST, OLDEST, OPERATORS, Where

_INTRODUCTION = f"""# ONNX operators

This page lists the operators that [`tgd.onnx`](onnx.md) runs, for opsets {OLDEST} to {NEWEST}. The command
`python -m tgd.onnx.operators > docs/operators.md` generates it.

The column "Runs" says how. Most operators run on the *device* directly. A *function* runs there too, but as the simpler
operators by which the standard defines it. An operator that runs on the *client*, which is your program, has a result
whose [shape depends on the values](onnx.md#shapes) of its inputs.

| Operator | From opset | Runs | Supported values, and refused forms |
|---|---|---|---|"""
_RUNS = {Where.DEVICE: "device", Where.FUNCTION: "function", Where.CLIENT: "client"}


def _notes(name: str, schemas: list[onnx.defs.OpSchema]) -> Iterator[str]:
    operator = OPERATORS[name]
    for attribute, (_, kind) in operator.parameters.items():
        if typing.get_origin(kind) is typing.Literal:
            yield f"`{attribute}`: {', '.join(map(str, typing.get_args(kind)))}"
    declared = sorted({attribute for schema in schemas for attribute in schema.attributes})
    if refused := [f"`{attribute}`" for attribute in declared if not operator.takes(attribute)]:
        yield f"not with {', '.join(refused)}"
    if operator.limit:
        yield f"not with {operator.limit.form}"


def table() -> Iterator[str]:
    yield _INTRODUCTION
    missing = []
    for name in sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}):
        opsets = [opset for opset in range(OLDEST, NEWEST + 1) if onnx.defs.has(name, opset)]
        schemas = [onnx.defs.get_schema(name, opset) for opset in opsets]
        if name == "Constant":
            yield f"| {name} | {opsets[0]} | at load | not sparse, and not strings |"
        elif name in OPERATORS:
            yield f"| {name} | {opsets[0]} | {_RUNS[OPERATORS[name].where]} | {'; '.join(_notes(name, schemas))} |"
        elif schemas and not schemas[-1].deprecated:
            missing.append(name)
    yield f"\n## Refused\n\ntgd refuses all operators of other domains, and these: {', '.join(missing)}."


if __name__ == "__main__":
    print("\n".join(table()))
