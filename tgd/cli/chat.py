"""`tgd chat`."""

from __future__ import annotations

import queue
import secrets
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tgd.cli import model_options as options
from tgd.cli.clusters import Hosts, Local, Timeout
from tgd.cli.serving import start_service
from tgd.runtime import settings
from tgd.runtime.errors import Error

if TYPE_CHECKING:
    from tgd.models.serving.requests import Request, Token
    from tgd.models.serving.service import Service
    from tgd.models.text.conversation import Conversation
    from tgd.models.text.tokenizer import Tokenizer

_HELP = "Alt-Enter starts a new line. Ctrl-C stops an answer. /clear forgets the conversation. Ctrl-D or /exit leaves."
_ANSWER_ROOM = 1024  # tokens that are kept free for an answer, or a quarter of a small context
_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def chat(
    model: options.Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", min=1, help="The most tokens of an answer.")] = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    context: options.Context = None,
    no_generation_config: options.NoGenerationConfig = False,
    split: options.ServingSplit = None,
    layers: options.Layers = None,
    quantize: options.Quantize = None,
    dtype: options.Dtype = None,
    adapter: options.Adapter = None,
    hosts: Hosts = None,
    local: Local = None,
    timeout: Timeout = 10.0,
) -> None:
    """Talk with a language model in the terminal. From a pipe or a file, each line is a message."""
    from tgd.models.loading import Loader
    from tgd.models.sampling import Sampling
    from tgd.models.serving.deployment import Limits
    from tgd.models.serving.requests import Request
    from tgd.models.text.conversation import Conversation
    from tgd.models.text.tokenizer import Tokenizer

    (sampling := Sampling(temperature, top_k, top_p)).check()
    loader = Loader(model, dtype, adapter, options.serving_split(split, layers), options.layer_counts(layers), quantize)
    tokenizer = Tokenizer(loader.source)
    conversation = Conversation(tokenizer, system)
    conversation.prompt("Hi", context or loader.config.context, 1)  # the template may refuse, which is best known now
    request = Request([], max_tokens or sys.maxsize, tokenizer.stop_tokens(), sampling)
    with start_service(loader, Limits(1, context), no_generation_config, hosts, local, timeout) as service:
        is_typed = sys.stdin.isatty()
        for message in _typed() if is_typed else (line.lstrip("\N{BOM}").rstrip("\r\n") for line in sys.stdin):
            if (command := message.strip()) in ("/exit", "/quit", "/bye"):
                break
            if command == "/clear":
                conversation.exchanges.clear()
                _tell("the conversation is forgotten")
            elif command in ("/help", "/?"):
                _tell(_HELP)
            elif command:
                request = replace(request, seed=secrets.randbits(64) if seed is None else seed)
                try:
                    _turn(service, tokenizer, conversation, request, message)
                except (Error, ValueError) as error:
                    if not is_typed:
                        raise
                    print(f"tgd: {error}", file=sys.stderr)
                except KeyboardInterrupt:
                    if not is_typed:
                        raise
                    _tell("stopped")


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    (history := settings.home() / "chat-history-1").touch(0o600)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str](">>> ", history=FileHistory(history), key_bindings=keys, output=output)
    _tell(_HELP)
    while True:
        try:
            yield session.prompt(prompt_continuation="... ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _turn(service: Service, tokenizer: Tokenizer, conversation: Conversation, request: Request, question: str) -> None:
    """An answer that is cut short stays in the conversation, as far as it was shown."""
    context = service.context
    prompt, dropped = conversation.prompt(question, context, min(request.max_tokens, _ANSWER_ROOM, context // 4))
    if dropped:
        named = ", ".join(repr(textwrap.shorten(asked, 40, placeholder="...")) for asked, _ in dropped)
        _tell(f"the context of {context} tokens is full: dropping the oldest messages with their answers: {named}")
    heard: queue.SimpleQueue[Token | Exception] = queue.SimpleQueue()
    times: list[float] = []
    shown: list[str] = []
    ending = None

    def tokens() -> Iterator[int]:
        nonlocal ending
        while not ending:
            if isinstance(token := heard.get(), Exception):
                raise token
            times.append(time.perf_counter())
            if (ending := token.ending) != "stop":
                yield token.id

    job = service.submit(replace(request, prompt=prompt), heard.put)
    try:
        for piece in tokenizer.stream([], tokens()):
            shown.append(piece)
            print(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        job.cancel()
        if shown or ending:
            conversation.exchanges.append((question, "".join(shown)))
        print(flush=True)
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tok/s" if len(times) > 1 else ""
    limit = "--max-tokens" if len(times) == request.max_tokens else "the end of the context"
    read = f"prompt {len(prompt) - job.cached_tokens} new tokens, {job.cached_tokens} cached"
    _tell(f"{read} | answer {len(times)} tokens{speed}" + f" | cut off at {limit}" * (ending == "length"))


def _tell(note: str) -> None:
    print(f"[{note}]", file=sys.stderr)
