"""`tgd chat`, from a pipe and in a terminal."""

import os
import re
from unittest.mock import Mock

import pexpect
import pytest
from support.daemons import TGD, assert_refused, run_tgd
from support.models import greedy, save_chat_model, save_tiny_model

from tgd.models.text.conversation import Conversation
from tgd.models.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """It writes only letters and digits, so its answers read back as the tokens that it made, and never end."""
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = save_chat_model(folder, max_position_embeddings=32768, tie_word_embeddings=False)
    others = [n for n in range(272) if not re.fullmatch("[A-Z0-9]", tokenizer.decode([n]))]
    model.lm_head.weight.data[others] = 0
    model.save_pretrained(folder)
    return folder, model, tokenizer


def test_each_turn_sees_the_conversation_and_computes_only_what_is_new(tiny):
    folder, model, tokenizer = tiny
    lines = "\ufeffHello\r\n\nAnd then?\n/clear\nHello\n/exit\nUnread\n"
    result = run_tgd("chat", folder, "--system", "Be brief.", "--max-tokens", 12, "--context", 512, input=lines)
    messages, lengths = [{"role": "system", "content": "Be brief."}], []
    for question in ("Hello", "And then?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        messages.append({"role": "assistant", "content": tokenizer.decode(greedy(model, prompt, 12))})
        lengths.append(len(prompt))
    assert result.stdout.splitlines() == [messages[at]["content"] for at in (2, 4, 2)]
    assert f"prompt {lengths[1] - lengths[0] - 11} new tokens, {lengths[0] + 11} cached" in result.stderr


def test_a_full_context_says_what_it_drops(tiny):
    lines = "".join(f"Question {number}\n" for number in range(8)) + "x" * 600
    result = run_tgd("chat", tiny[0], "--max-tokens", 50, "--context", 512, input=lines)
    assert [len(line) for line in result.stdout.splitlines()] == [50] * 8
    assert re.search("512 tokens is full.*'Question 0', 'Question 1'", result.stderr)
    assert result.returncode == 1 and "context holds 512" in result.stderr.splitlines()[-1]


def test_in_a_terminal_ctrl_c_stops_an_answer_and_keeps_the_conversation(tiny):
    environment = os.environ | {"PROMPT_TOOLKIT_NO_CPR": "1", "TERM": "xterm"}
    with pexpect.spawn(
        TGD[0], [*TGD[1:], "chat", str(tiny[0])], env=environment, encoding="utf-8", timeout=120
    ) as chat:
        for keys in ("ello\x01H\r", "\x1b[A\r"):  # with the start of the line, and then from the history
            chat.expect(">>>")
            chat.send(keys)
            chat.expect("[A-Z0-9]{30}")
            chat.sendintr()
            chat.expect_exact("[stopped]")
        chat.expect(">>>")
        chat.send("/help\r")
        chat.expect("forgets the conversation")
        chat.expect(">>>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
    with open(f"{os.environ['TGD_HOME']}/chat-history-1") as history:
        assert "+Hello\n" in history.read()


def test_a_model_with_no_template_is_refused_before_it_loads(tmp_path):
    save_tiny_model(tmp_path)
    assert_refused(run_tgd("chat", tmp_path, input=""), "no chat template")


def test_without_a_seed_a_question_that_is_asked_again_gets_new_draws(tiny):
    flags = "--temperature", 2, "--max-tokens", 30, "--context", 512
    answers = run_tgd("chat", tiny[0], *flags, input="Hi\n/clear\n" * 4).stdout
    assert answers != answers[: len(answers) // 4] * 4


def test_dropping_many_messages_reads_the_conversation_only_a_few_times(tiny):
    conversation = Conversation(tokenizer := Mock(wraps=Tokenizer(tiny[0])), None)
    conversation.exchanges = [("a", "b")] * 400
    tokens, dropped = conversation.prompt("c", 8000, 1000)
    assert 3450 < len(tokens) <= 3510 and len(dropped) + len(conversation.exchanges) == 400
    assert tokenizer.encode.call_count < 15
