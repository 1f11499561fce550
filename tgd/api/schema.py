"""The bodies of requests. A field that is not listed here is refused by name, since it could change the answer."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tgd.api.errors import Refusal

MAX_CHOICES = 128
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Count = Annotated[int, Meta(ge=1)]
_Likeliest = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# These are about billing, storage or speed.
_HARMLESS = {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# These are not supported, but ask for nothing when they have this value.
_NEUTRAL = {"modalities": ["text"], "suffix": "", "best_of": 1, "verbosity": "medium", "functions": []}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Struct, kw_only=True):
    model: str = ""
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 turn it off
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class TextBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: _Likeliest | None = None


class Part(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as other servers name it
    # These are refused. The last two ask other servers to go on with the message.
    audio: Any = None
    function_call: Any = None
    prefix: bool | None = None
    partial: bool | None = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"\A[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class NamedChoice(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class JsonSchema(Struct):
    schema: dict[str, Any]


class TextFormat(Struct, tag="text", forbid_unknown_fields=True):
    pass


class ObjectFormat(Struct, tag="json_object", forbid_unknown_fields=True):
    pass


class SchemaFormat(Struct, tag="json_schema", forbid_unknown_fields=True):
    json_schema: JsonSchema


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: _Likeliest = 0
    response_format: TextFormat | ObjectFormat | SchemaFormat | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True


_Body = TypeVar("_Body", bound=Body)


def parse(data: bytes, kind: type[_Body]) -> _Body:
    """A field that is null counts as left out."""
    try:
        given = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not a JSON object: {error}") from None
    fields = {name: value for name, value in given.items() if value is not None and name not in _HARMLESS}
    for name, value in fields.items():
        if name not in kind.__struct_fields__ and value != _NEUTRAL.get(name):
            raise Refusal(f"the field {name!r:.80} is not supported", param=name[:80], code="unsupported_parameter")
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|required field `(\w+)`$", str(error))
        raise Refusal(str(error).replace("`$.", "`"), param=named and (named[1] or named[2])) from None
