"""Fine-tunes GPT-2 with data parallelism, on two hosts of two devices each. It takes several GB of memory.

Every device holds the whole model, a quarter of each batch, and a quarter of the optimizer's state.
"""

from collections.abc import Iterator, Sequence

import numpy as np

import tgd
from tgd import Tensor, nn

MODEL, RATE, BATCH, LENGTH = "openai-community/gpt2", 1e-4, 4, 16
TEXT = " ".join(f"Host {n} sends its gradients to host {n + 1}, and waits for host {n - 1}." for n in range(1, 60))


def batches(count: int) -> np.ndarray:
    """Each row has one token more than the model sees: the last one to predict."""
    tokens = tgd.models.load_tokenizer(MODEL).encode(TEXT)
    return np.resize(np.int32(tokens), (count, BATCH, LENGTH + 1))


def train(devices: Sequence[tgd.Device], steps: int) -> Iterator[float]:
    model = tgd.models.load(MODEL, devices[:1])
    parameters = nn.state.get_parameters(model)  # the tied embedding is among them once
    for parameter in parameters:
        parameter.shard_(devices)
    optimizer = nn.optim.AdamW(parameters, lr=RATE, shard_state=True)

    @tgd.jit
    def step(tokens: Tensor) -> Tensor:
        tokens = tokens.shard(devices, axis=0)
        optimizer.zero_grad()
        loss = model(tokens[:, :-1]).sparse_categorical_crossentropy(tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()  # so that the gradients need not outlast the step
        return loss

    for batch in batches(steps):
        yield step(Tensor(batch, devices[0])).item()


if __name__ == "__main__":
    with tgd.local(hosts=2, devices=2) as cluster:
        for number, loss in enumerate(train(cluster.devices, steps=8)):
            print(f"step {number}  loss {loss:.4f}", flush=True)
