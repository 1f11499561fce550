"""How a model writes its calls of tools, and how they are read back.

Each family has its own way. It is learned from the chat template, by letting that write out calls with known names. A
model whose template has no way, or none with arguments in JSON, is told of the tools in its system message.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tgd.api.grammars import Spelling, json_rule
from tgd.api.schema import Function
from tgd.runtime.errors import FormatError

Json: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Json], list[Json]], str]

_NAME, _ID, _ARGUMENTS = "probe_name", "probe0id0", {"probe_key": 1}
_ANY_ID = "[A-Za-z0-9]{9}"  # Mistral's templates insist on this
_BRANCHES = {"allOf", "anyOf", "oneOf", "$ref"}  # which can list further arguments
_INSTRUCTION = """You may call these functions, each given by its JSON schema:
{tools}

To call one, answer in exactly this form:
{example}"""


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class CallFormat(NamedTuple):
    """Calls read `opening name middle arguments (separator name middle arguments)* closing`."""

    opening: str
    middle: str
    separator: str | None  # None if the model makes one call at a time
    closing: str

    @property
    def marker(self) -> str:
        """The text by which the start of the calls is known."""
        return tag[0] if (tag := re.match(r"<[^<>\s]+>|\[[A-Z_]+\]", self.opening)) else self.opening

    def find(self, text: str) -> int | None:
        """Calls that are bare JSON count only at the start of an answer."""
        start = text.find(self.marker)
        return None if start < 0 or (self.marker[0] in "{[" and '"' in self.marker and text[:start].strip()) else start

    def rules(self, spelling: Spelling, functions: Sequence[Function], is_parallel: bool) -> str:
        """Lark rules, from `calls` down."""

        def terms(text: str) -> str:
            return f" /{_ANY_ID}/ ".join(map(spelling.literal, text.split(_ID)))

        more = f"({terms(self.separator)} call)*" if is_parallel and self.separator else ""
        rules = [f"calls: {terms(self.opening)} call {more} {terms(self.closing)}"]
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(functions))))
        for number, function in enumerate(functions):
            rules.append(f"call_{number}: {json.dumps(function.name)} {terms(self.middle)} arguments_{number}")
            rules.append(f"arguments_{number}: {json_rule(_closed(function.parameters), bool(function.strict))}")
        return "\n".join(rules)

    def read(self, text: str, names: Collection[str]) -> tuple[list[Call], str]:
        """The whole calls at the start of a text, and what follows them."""
        calls: list[Call] = []
        any_name, lead, end = "|".join(map(re.escape, names)), self.opening, 0
        while head := re.compile(f"{_pattern(lead)}({any_name}){_pattern(self.middle)}").match(text, end):
            try:
                end = json.JSONDecoder().raw_decode(text, head.end())[1]
            except (ValueError, RecursionError):
                break
            calls.append(Call(secrets.token_hex(5)[:9], head[1], text[head.end() : end]))
            lead = self.separator or self.opening
        closing = re.compile(_pattern(self.closing)).match(text, end) if calls else None
        return calls, text[closing.end() if closing else end :]

    def write(self, calls: Iterable[Json]) -> str:
        written = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(written) + self.closing


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
TAUGHT = CallFormat(_OPENING, '", "arguments": ', f"{_CLOSING}\n{_OPENING}", _CLOSING)


def learn_format(render: Render, endings: Collection[str]) -> CallFormat:
    """`endings` are the texts of the tokens that end an answer."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A number."}}}
    tools = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": schema}}]
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

    def written(**answer: object) -> str:
        try:
            return render([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", **answer}], tools)
        except FormatError:
            return ""

    plain, one, two = written(content="probe text"), written(tool_calls=[call]), written(tool_calls=[call, call])
    start = next((at for at, (a, b) in enumerate(zip(plain, one)) if a != b), len(one))
    arguments, end = re.escape(json.dumps(_ARGUMENTS)), "|".join(map(re.escape, endings))
    found = re.match(rf"(?s)\s*(.+?){_NAME}(.+?){arguments}(.*?)(?:{end})", one[start:])
    if not found or _NAME not in plain:
        return TAUGHT
    between = re.search(f"(?s){arguments}(.*?){_NAME}", two[start:])
    return CallFormat(found[1], found[2], between and between[1], found[3].rstrip())


def in_plain_words(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The conversation for a template that knows no tools, with the calls and their results as ordinary text."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages):
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            plain.append({"role": "assistant", "content": f"{message['content']}\n{TAUGHT.write(calls)}".lstrip()})
        elif message["role"] != "tool":
            plain.append(message)
        else:
            earlier = f"{plain.pop()['content']}\n" if before.get("role") == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            plain.append({"role": "user", "content": earlier + result})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = TAUGHT.write([{"name": "its_name", "arguments": {"its_parameter": "a value"}}])
    instruction = _INSTRUCTION.format(tools=listed, example=example)
    own = f"{plain.pop(0)['content']}\n\n" if plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": own + instruction}, *plain]


def _closed(parameters: Json | None) -> Json:
    """A function takes no arguments beyond those that it lists, unless it says so."""
    schema = parameters or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required")
    is_listed = isinstance(listed, dict) and not schema.keys() & _BRANCHES
    if is_listed and isinstance(required, list):
        is_listed = all(str(name) in schema["properties"] for name in required)
    return {"type": "object"} | ({"additionalProperties": False} if is_listed else {}) | schema


def _pattern(text: str) -> str:
    return re.escape(text).replace(_ID, _ANY_ID)
