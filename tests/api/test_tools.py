"""Each way of writing calls, from the chat template to the calls that are read back. No model is needed for that."""

import json

import numpy as np
import pytest
from support.models import CHATML, save_chat_model

from tgd.api.answers import Answer, Toolbox, joined
from tgd.api.grammars import GrammarGuide, Spelling, json_rule
from tgd.api.schema import Function
from tgd.api.tools import TAUGHT, CallFormat, in_plain_words, learn_format
from tgd.models.serving.requests import Token
from tgd.models.text.tokenizer import Detokenizer, Tokenizer

END = 1
CALL = '{"name": "{{ call.function.name }}", "ARGUMENTS": {{ call.function.arguments | tojson }}'
# Each has the template's part for calls, what a model would write for two calls, and its special tokens.
WAYS = {
    "tags": (
        "{% for call in message.tool_calls %}<tool_call>\n"
        + CALL
        + "}\n</tool_call>{{ '' if loop.last else '\n' }}{% endfor %}",
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {"a": 22}}\n</tool_call>',
        ["<tool_call>", "</tool_call>"],
    ),
    "a list with ids": (
        "[TOOL_CALLS] [{% for call in message.tool_calls %}" + CALL + ', "id": "{{ call.id }}"}'
        "{{ ']' if loop.last else ', ' }}{% endfor %}",
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}, "id": "abcdefgh1"}, '
        '{"name": "add", "arguments": {"a": 22}, "id": "abcdefgh2"}]',
        ["[TOOL_CALLS]"],
    ),
    "bare JSON": (
        "{{ raise_exception('one only') if message.tool_calls[1:] else '' }}{% set call = message.tool_calls[0] %}"
        + CALL.replace("ARGUMENTS", "parameters")
        + "}",
        '{"name": "add", "parameters": {"a": 1}}',
        [],
    ),
    "none": (None, TAUGHT.write([{"name": "add", "arguments": {"a": a}} for a in (1, 22)]), []),
}
ADD = Function("add", parameters={"properties": {"a": {"type": "integer"}}, "required": ["a"]})


@pytest.mark.parametrize("way", WAYS)
def test_calls_are_guided_and_read_as_the_template_writes_them(tmp_path, way):
    part, written, tags = WAYS[way]
    calls = f"{{% if message.tool_calls %}}{part}{{% endif %}}<|im_end|>".replace("ARGUMENTS", "arguments")
    save_chat_model(tmp_path, "{{ tools | tojson }}" + CHATML.replace("<|im_end|>", calls) if part else CHATML, tags)
    tokenizer = Tokenizer(tmp_path)
    spelling, format = Spelling(tokenizer._vocabulary, 272, {END}), learn_format(tokenizer.render, ["<|im_end|>"])
    assert (format is TAUGHT) == (way == "none")
    matcher = spelling.matcher("start: calls\n" + format.rules(spelling, [ADD], True))
    lead = "" if way == "bare JSON" else "Let me see <b>. "

    def is_allowed(text):
        guide = GrammarGuide(spelling, matcher, format.find)
        for token in [*tokenizer.encode(text), END]:
            if (mask := guide.allowed()) is not None and not np.unpackbits(mask.view(np.uint8), bitorder="little")[
                token
            ]:
                return False
            guide.accept(token)
        return True

    assert is_allowed(lead + written) and is_allowed('Any {"name": "text"}')
    assert not any(is_allowed(lead + written.replace(*change)) for change in [("add", "sub"), ("1}", '"1"}')])

    answer = Answer(Detokenizer(tokenizer._vocabulary), [], Toolbox(format, ["add"], spelling.tags_in(written)))
    tokens = [Token(id, None) for id in tokenizer.encode(lead + written)]
    whole = joined([answer.add(token) for token in [*tokens, Token(END, "stop")]])
    assert (whole.text, whole.finish_reason) == (lead, "tool_calls")
    made = [(call.name, json.loads(call.arguments)) for call in whole.calls]
    assert made == [("add", {"a": 1}), ("add", {"a": 22})][: written.count("add")]


def test_a_call_that_is_cut_off_comes_back_as_text():
    assert TAUGHT.read(text := '<tool_call>\n{"name": "add", "arguments": {"a"', ["add"]) == ([], text)


def test_a_template_without_tools_gets_them_as_text():
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    results = [{"role": "tool", "content": text} for text in ("first", "second")]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    system, assistant, user = in_plain_words(messages + results, [{"function": {"name": "add"}}])
    assert system["content"].startswith("Be brief.") and '{"name": "add"}' in system["content"]
    assert assistant["content"] == '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert user["role"] == "user" and "first" in user["content"] and "second" in user["content"]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Its last token is the special one `<image>`."""
    folder = tmp_path_factory.mktemp("tagged")
    save_chat_model(folder, tags=["<image>"])
    return Tokenizer(folder)


def test_a_tokenizer_may_have_tokens_that_the_model_lacks(tagged):
    [last] = tagged.encode("<image>")
    assert Spelling(tagged._vocabulary, last, {END}).text_of(END) == "<|im_end|>"


@pytest.mark.parametrize("value", ["a<|im_end|>b", "<image> é"])
def test_a_schema_may_hold_the_text_of_a_special_token(tagged, value):
    spelling, made = Spelling(tagged._vocabulary, 272, {END}), []
    guide = GrammarGuide(spelling, spelling.matcher(f"start: {json_rule({'const': value})}"))
    while (token := int(np.unpackbits(guide.allowed().view(np.uint8), bitorder="little").argmax())) != END:
        guide.accept(token)
        made.append(token)
    assert json.loads(tagged._vocabulary.decode(made)) == value


AHEAD = {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}, "pattern": {"type": "string", "pattern": "^b$"}}}


@pytest.mark.parametrize(
    ("parameters", "right", "wrong"),
    [
        (AHEAD, {"a": "y", "pattern": "b"}, {"pattern": "c"}),
        ({"properties": {}, "required": ["a"]}, {"a": 1}, {}),
        ({"properties": {"b": {}}, "allOf": [ADD.parameters]}, {"a": 1}, {"a": "1"}),
        (ADD.parameters, {"a": 1}, {"a": 1, "b": 2}),
        (None, {}, {"a": 1}),
    ],
)
def test_arguments_follow_as_much_of_their_schema_as_can_be_enforced(tagged, parameters, right, wrong):
    spelling = Spelling(tagged._vocabulary, 272, {END})
    matcher = spelling.matcher("start: calls\n" + TAUGHT.rules(spelling, [Function("f", parameters=parameters)], False))
    texts = [TAUGHT.write([{"name": "f", "arguments": arguments}]) for arguments in (right, wrong)]
    assert [matcher.deep_copy().consume_tokens(tagged.encode(text)) for text in texts] == [True, False]


def test_a_pattern_that_has_to_be_enforced_is_refused_with_the_reason(tagged):
    with pytest.raises(ValueError, match=r"enforced: regex parse error: \^\(\?!x\) error: look-around.*supported$"):
        Spelling(tagged._vocabulary, 272, {END}).matcher(f"start: {json_rule(AHEAD)}")


def test_a_bare_call_is_guided_after_a_special_token_that_the_answer_hides(tagged):
    spelling, format = Spelling(tagged._vocabulary, 272, {END}), CallFormat('{"name": "', '", "with": ', None, "}")
    guide = GrammarGuide(
        spelling, spelling.matcher("start: calls\n" + format.rules(spelling, [ADD], False)), format.find
    )
    for token in tagged.encode('<image>{"name": "'):
        guide.accept(token)
    assert guide.allowed() is not None
