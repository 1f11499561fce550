"""`tgd api` through OpenAI's client, with transformers as the reference."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.api import running_api
from support.models import greedy

END = 1
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "unit": {"enum": ["°C", "°F"]}},
    "required": ["city", "unit"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of a city.", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def api(tiny):
    with running_api(tiny[0], "--slots", 4, "--local", 1) as api:
        yield api


def expected(tiny, content, count):
    """The prompt, and the tokens of its answer."""
    prompt = tiny[2].apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)[
        "input_ids"
    ]
    made = greedy(tiny[1], prompt, count)
    return prompt, made[: made.index(END) + 1] if END in made else made


def decoded(tiny, tokens):
    return tiny[2].decode(tokens, skip_special_tokens=True)


def streamed(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def test_answers_at_once_are_those_of_transformers_whole_or_streamed(tiny, api):
    def check(content):
        prompt, made = expected(tiny, content, 60)
        whole = ChatCompletion.model_validate(api.chat(content, max_tokens=60).to_dict())
        chunks = list(api.chat(content, max_completion_tokens=60, stream=True, stream_options={"include_usage": True}))
        chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks]
        assert whole.choices[0].message.content == streamed(chunks) == decoded(tiny, made)
        reasons = [chunk.choices[0].finish_reason for chunk in chunks[:-1]]
        assert list(filter(None, reasons)) == [reasons[-1]] == ["stop" if END in made else "length"]
        assert whole.choices[0].finish_reason == reasons[-1]
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices, len({c.id for c in chunks})) == (
            "assistant",
            [],
            1,
        )
        for usage in (whole.usage, chunks[-1].usage):
            assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(made))
            assert usage.total_tokens == len(prompt) + len(made)
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens == len(prompt) - 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, ["Hi", "Grüße aus 東京 🙂", "a" * 300, "b", "{{ 7 * 7 }}", "the end"]))


def test_plain_completions_take_texts_and_tokens(tiny, api):
    prompts = [tiny[2].encode(text) for text in ("one", "two")]
    texts = [decoded(tiny, greedy(tiny[1], prompt, 16)) for prompt in prompts]
    for given in (["one", "two"], prompts):
        reply = Completion.model_validate(api.text(given, n=2).to_dict())
        assert [choice.text for choice in reply.choices] == [texts[0], texts[0], texts[1], texts[1]]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 64)
    assert "".join(chunk.choices[0].text for chunk in api.text(prompts[0], echo=True, stream=True)) == "one" + texts[0]
    rated = api.text("one", logprobs=2, max_tokens=3).choices[0].logprobs
    assert [max(top.values()) for top in rated.top_logprobs] == rated.token_logprobs and len(rated.tokens) == 3


def test_content_may_come_in_parts_and_null_counts_as_left_out(api):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}]}]
    other = api.chat(parts, max_tokens=9, stop=None, n=None, user="someone", extra_body={"top_k": None})
    assert other.choices[0].message == api.chat("Hi there", max_tokens=9).choices[0].message


def test_a_stop_string_never_shows(api):
    text = api.chat(max_tokens=80).choices[0].message.content
    for stop in (text[20:23], text[40:49], text[:1]):
        assert api.chat(max_tokens=80, stop=stop).choices[0].message.content == text.partition(stop)[0]
        chunks = list(api.chat(max_tokens=80, stop=[text[5:8] + "never", stop], stream=True))
        assert (streamed(chunks), chunks[-1].choices[0].finish_reason) == (text.partition(stop)[0], "stop")


def test_sampling_settings_take_effect(tiny, api):
    def texts(**fields):
        return [
            choice.message.content for choice in api.chat(**{"max_tokens": 24, "temperature": 1.5} | fields).choices
        ]

    best, drawn = texts(temperature=0), texts(seed=5, n=3)
    assert texts(seed=5, n=3) == drawn != texts(seed=6, n=3) and len({*drawn, *best, *texts(), *texts()}) == 6
    chunks = list(api.chat(max_tokens=24, temperature=1.5, seed=5, n=3, stream=True))
    assert [streamed(chunks, index) for index in range(3)] == drawn
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}):
        assert texts(extra_body=narrow) == best
    assert texts(logit_bias={tiny[2].encode("x")[0]: 100}) == ["x" * 24]
    for penalty in ({"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.2}):
        assert texts(temperature=0, extra_body=penalty) != best


def test_logprobs_are_the_models_own(tiny, api):
    prompt, made = expected(tiny, "Hi", 12)
    rows = (
        tiny[1](torch.tensor([prompt + made])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(4).values.tolist()
    )
    choice = api.chat(max_tokens=12, logprobs=True, top_logprobs=4).choices[0]
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        assert [each.logprob for each in (entry, *entry.top_logprobs)] == pytest.approx(row[:1] + row, abs=1e-3)
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert data.decode(errors="replace") == choice.message.content
    chunks = list(api.chat(max_tokens=12, logprobs=True, stream=True))[1:]
    assert bytes(byte for c in chunks for entry in c.choices[0].logprobs.content for byte in entry.bytes) == data


def test_a_schema_is_enforced_on_a_model_that_knows_nothing(api):
    schema = {"type": "array", "items": PLACE | {"additionalProperties": False}, "minItems": 1, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "places", "schema": schema}}
    for choice in api.chat(response_format=wanted, temperature=1, seed=1, n=6).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
        assert choice.finish_reason == "stop"
    assert api.chat(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


def test_tool_choice_is_enforced(api):
    fields = {"tools": TOOLS, "temperature": 2, "seed": 2, "parallel_tool_calls": False}
    choices = api.chat(tool_choice="required", n=12, **fields).choices
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    assert {call.function.name for choice in choices for call in choice.message.tool_calls} == {"weather", "time"}
    chunks = list(api.chat(tool_choice={"type": "function", "function": {"name": "weather"}}, stream=True, **fields))
    [call] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (call.index, call.function.name, streamed(chunks)) == (0, "weather", "")
    jsonschema.validate(json.loads(call.function.arguments), PLACE)
    result = {"role": "tool", "tool_call_id": choices[0].message.tool_calls[0].id, "content": "It rains."}
    for mode in ("none", "auto"):
        history = [{"role": "user", "content": "Hi"}, choices[0].message, result]
        [choice] = api.chat(history, tool_choice=mode, max_tokens=5, **fields).choices
        assert choice.message.content and choice.message.tool_calls is None


def test_models_and_health(api):
    assert [model.id for model in api.client.models.list()] == [api.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        api.chat(model="gpt-4o")
    assert api.http.get("/health").json() == {"status": "ok"}
    assert api.http.get("/v1/embeddings").json()["error"]["type"] == "invalid_request_error"
    before = api.metric("tgd_api_generated_tokens_total")
    api.chat(max_tokens=7)
    assert api.metric("tgd_api_generated_tokens_total") == before + 7


def test_an_answer_ends_with_the_context(api):
    reply = api.text([5] * 1020, max_tokens=100, logit_bias={END: -100})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"mirostat": 2}, "mirostat"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "king"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "assistant", "content": "Well,", "prefix": True}]}, "prefix"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 1024}]}, "context holds 1024"),
        ({"messages": [{"role": "user", "content": "x" * 9_000_000}]}, "context holds 1024"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "colour"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"const": 1}}}}}, "not"),
    ],
)
def test_a_bad_request_is_refused_by_name(api, fields, word):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True} | fields
    response = api.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and word in response.json()["error"]["message"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": [-1]}', b'{"a":' * 99999],
    ids=lambda body: str(body[:20]),
)
def test_a_damaged_body_is_refused(api, body):
    assert api.http.post("/v1/completions", content=body).status_code == 400


def test_a_body_has_a_limit_whether_or_not_it_states_its_length(api):
    for content in (bytes(17 << 20), iter([bytes(1 << 20)] * 17)):
        assert api.http.post("/v1/completions", content=content).status_code == 413


def test_pages_of_other_origins_and_rebound_names_are_refused(api):
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}):
        response = api.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
