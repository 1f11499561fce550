"""Teaches SmolLM2 the answers in a chat file, with LoRA, across two hosts.

    python examples/finetune_chat.py run --steps 20
    python examples/finetune_chat.py run --steps 60    # goes on from step 20

Each line of the chat file is a conversation, as JSON. Each host holds half of the model's layers, and trains their
adapters. The folder `run` gets a checkpoint, and at the end the adapter, in PEFT's format.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tgd
from tgd import Tensor, nn

MODEL, CHATS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).with_name("chats.jsonl")
RATE, BATCH, CHECKPOINT_EVERY = 1e-3, 2, 10
IGNORED = -1  # a label that has no part in the loss


def answers(tokenizer: tgd.models.Tokenizer, chats: Path) -> Iterator[tuple[list[int], list[int]]]:
    """For each message of the assistant: the tokens that lead up to it, and its own, with the one that ends it."""
    stop = tokenizer.stop_tokens()
    for line in filter(str.strip, chats.read_text(encoding="utf-8-sig").split("\n")):
        messages = json.loads(line)["messages"]
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt, whole = tokenizer.encode(messages[:at]), tokenizer.encode(messages[: at + 1])
                # The answer's first characters can share a token with the prompt's last.
                start = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole))))
                end = next((n + 1 for n in range(start, len(whole)) if whole[n] in stop), len(whole))
                yield whole[:start], whole[start:end]


def as_rows(pairs: list[tuple[list[int], list[int]]]) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, and as their labels the next tokens of the answers. Rows of one length need only one graph."""
    shape = len(pairs), max(len(prompt) + len(answer) for prompt, answer in pairs)
    tokens, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
    for row, (prompt, answer) in enumerate(pairs):
        tokens[row, : len(prompt) + len(answer)] = prompt + answer
        labels[row, len(prompt) : len(prompt) + len(answer)] = answer
    return tokens[:, :-1], labels[:, 1:]


def train(model: tgd.models.Decoder, tokens: np.ndarray, labels: np.ndarray, folder: Path, steps: int) -> None:
    Tensor.manual_seed(0)
    parameters = tgd.models.add_lora(model, rank=8, alpha=16)
    optimizer = nn.optim.AdamW(parameters, lr=RATE, weight_decay=0)
    checkpoint = folder / "checkpoint.safetensors"
    done = nn.load_checkpoint(checkpoint, parameters, optimizer) if checkpoint.exists() else 0

    @tgd.jit
    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        loss = model(tokens).sparse_categorical_crossentropy(labels, ignore_index=IGNORED).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for number in range(done + 1, steps + 1):
        # A batch depends on its step's number alone, so a resumed run takes the same ones as an unbroken run.
        rows = np.arange((number - 1) * BATCH, number * BATCH) % len(tokens)
        loss = step(Tensor(tokens[rows], model.device), Tensor(labels[rows], model.device))
        print(f"step {number}  loss {loss.item():.4f}", flush=True)
        if number % CHECKPOINT_EVERY == 0 or number == steps:
            nn.save_checkpoint(checkpoint, parameters, optimizer, number)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the adapter")
    parser.add_argument("--steps", type=int, default=60, help="in all, with those of earlier runs")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=Path, default=CHATS)
    parser.add_argument("--hosts", help="running daemons, as A,B. By default, two are started on this machine")
    parser.add_argument("--prompt", default="Who are you?", help="what to ask the result")
    options = parser.parse_args(arguments)
    tokenizer = tgd.models.load_tokenizer(options.model)
    if not (pairs := list(answers(tokenizer, options.chats))):
        parser.error(f"{options.chats} has no message of the assistant")
    options.folder.mkdir(parents=True, exist_ok=True)

    with tgd.connect(*options.hosts.split(",")) if options.hosts else tgd.local(hosts=2) as cluster:
        model = tgd.models.load(options.model, cluster.devices)
        train(model, *as_rows(pairs), options.folder, options.steps)
        tgd.models.save_adapter(model, options.folder / "adapter")

        prompt = tokenizer.encode(options.prompt, as_chat=True)
        answer = tgd.models.Generator(model).generate(prompt, max_tokens=32, stop=tokenizer.stop_tokens())
        print(options.prompt, "".join(tokenizer.stream(prompt, answer)), sep="\n")


if __name__ == "__main__":
    main()
